"""What the runtime does for a container with devices, before runc takes over."""

import json
import marshal
import os

from devplug_runtime import NOTES, Call, bundle, client

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def patch_exec(
    call: Call, env: dict[str, str], before: dict[str, str | None], groups: list[int]
) -> None:
    """Docker builds this process from its own record, which lacks what was injected."""
    if path := call.flag("--process", "-p"):
        process = _load(path)
        given = bundle.variables(process)
        bundle.set_variables(
            process, {one: env[one] for one in env if given.get(one) == before[one]}
        )
        bundle.join_groups(process, groups)
        _save(path, process)


def create(call: Call) -> None:
    """Never waits in the queue, and never asks Docker: it holds this container's lock."""
    directory = os.path.abspath(call.flag("--bundle", "-b"))
    config = _load(f"{directory}/config.json")
    before = bundle.variables(config.get("process") or {})
    annotated = (config.get("annotations") or {}).get("devplug.request")
    if not (requests := client.parse_requests([annotated or before.get("DEVPLUG_REQUEST", "")])):
        return
    container = call.arguments[-1]
    question: dict[str, object] = {
        "do": "allocate",
        "route": "runtime",
        "id": os.urandom(6).hex(),
        "requests": requests,
    }
    question |= {"container": container, "bundle": directory, "from_env": not annotated}
    # At boot, Docker may restart its containers a moment before the daemon listens.
    answer = client.ask(call.socket, question, timeout=None, patience=10)
    env = answer["edits"]["env"]
    bundle.apply(config, answer["edits"])
    groups = answer.get("groups", [])  # an older daemon sends none
    bundle.join_groups(config["process"], groups)
    _save(f"{directory}/config.json", config)
    call.runtime = answer["runtime"] or call.runtime
    with open(f"{directory}/{NOTES}", "wb") as file:
        marshal.dump((container, call.runtime, env, {one: before.get(one) for one in env}), file)
        marshal.dump(groups, file)  # apart, so that an older runtime can still read the first


def _load(path: str) -> "dict[str, Any]":
    with open(path, "rb") as file:
        loaded: dict[str, Any] = json.load(file)
    return loaded


def _save(path: str, content: "dict[str, Any]") -> None:
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(json.dumps(content))
    os.replace(f"{path}.new", path)
