PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test lint e2e bench proto

demo: $(READY)
	$(BIN)/devplug demo

test: $(READY)
	$(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Needs root: see docs/real-node.md.
e2e: $(READY)
	$(BIN)/python -m tools.realnode -- $(BIN)/pytest tests/e2e --timeout 240 $(ARGS)

bench: $(READY)
	$(if $(PEER),,$(error give the program to compare with: make bench PEER=path/to/generic-device-plugin))
	$(BIN)/python -m tools.bench "$(PEER)" $(ARGS)

proto: $(READY)
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src src/devplug/wire/*.proto

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
