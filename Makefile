PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
E2E ?= tests/e2e

.PHONY: demo test lint e2e e2e-vm bench bench-placement bench-topology bench-docker bench-dra proto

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
	$(BIN)/python -m tools.realnode --numa 2 --docker -- $(BIN)/pytest $(E2E) --timeout 240 $(ARGS)

# Takes some minutes: see docs/emulated-host.md.
e2e-vm: $(READY)
	$(BIN)/python -m tools.guest run --vdpa -- \
		$(BIN)/pytest tests/vm -p no:cacheprovider --timeout 400 $(ARGS)

bench-placement: $(READY)
	$(BIN)/python -m tools.bench.placement $(if $(PEER),"$(PEER)")

bench-topology: $(READY)
	$(BIN)/python -m tools.realnode --numa 8 --policy best-effort -- $(BIN)/python -m tools.bench.topology

bench-docker: $(READY)
	$(BIN)/python -m tools.realnode --docker-only -- $(BIN)/python -m tools.bench.docker

bench-dra: $(READY)
	$(BIN)/python -m tools.realnode -- $(BIN)/python -m tools.bench.dra

bench: $(READY)
	$(if $(PEER),,$(error give the program to compare with: make bench PEER=path/to/generic-device-plugin))
	$(BIN)/python -m tools.bench "$(PEER)" $(ARGS)

proto: $(READY)
	$(BIN)/python -m grpc_tools.protoc -Isrc --python_out=src --pyi_out=src src/devplug/wire/*.proto

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
