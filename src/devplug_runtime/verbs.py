"""What the runtime does for a container with devices, before runc takes over."""

import contextlib
import json
import os
import sys

from devplug_runtime import Call, bundle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def handle(call: Call) -> None:
    if call.verb in ("create", "run"):
        _create(call)
        return
    notes = _load(f"{call.notes_dir}/{call.container}")
    call.runtime = notes["runtime"] or call.runtime
    if call.verb == "exec" and (path := call.flag("--process", "-p")):
        # Docker builds this process from its own record, which lacks what was injected.
        process = _load(path)
        given = bundle.variables(process)
        untouched = (name for name in notes["env"] if given.get(name) == notes["before"].get(name))
        bundle.set_variables(process, {name: notes["env"][name] for name in untouched})
        _save(path, process)
    elif call.verb == "delete":
        _delete(call, notes["allocation"])


def _create(call: Call) -> None:
    """Never waits in the queue, and never asks Docker: it holds this container's lock."""
    from devplug_runtime import client

    directory = os.path.abspath(call.flag("--bundle", "-b"))
    config = _load(f"{directory}/config.json")
    before = bundle.variables(config.get("process") or {})
    annotated = (config.get("annotations") or {}).get("devplug.request")
    if not (requests := client.parse_requests([annotated or before.get("DEVPLUG_REQUEST", "")])):
        return
    if not call.container.isalnum():
        raise ValueError(f"the container ID {call.container!r} must be letters and digits")
    question: dict[str, object] = {
        "do": "allocate",
        "route": "runtime",
        "id": os.urandom(6).hex(),
        "requests": requests,
    }
    question |= {"container": call.container, "bundle": directory, "from_env": not annotated}
    # At boot, Docker may restart its containers a moment before the daemon listens.
    answer = client.ask(call.socket, question, timeout=None, patience=10)
    env = answer["edits"]["env"]
    bundle.apply(config, answer["edits"])
    _save(f"{directory}/config.json", config)
    os.makedirs(call.notes_dir, mode=0o700, exist_ok=True)
    notes = {"allocation": question["id"], "runtime": answer["runtime"], "env": env}
    _save(
        f"{call.notes_dir}/{call.container}",
        notes | {"before": {one: before.get(one) for one in env}},
    )
    call.runtime = answer["runtime"] or call.runtime


def _delete(call: Call, allocation: str) -> None:
    """Comes twice at each stop. If the daemon is away, it will find the bundle gone."""
    from devplug_runtime import client

    child = os.posix_spawnp(call.runtime[0], [*call.runtime, *call.arguments], os.environ)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) == 0:
        with contextlib.suppress(OSError, client.Refused):
            os.unlink(f"{call.notes_dir}/{call.container}")
            client.ask(call.socket, {"do": "release", "id": allocation, "force": True}, timeout=1)
    sys.exit(status)


def _load(path: str) -> "dict[str, Any]":
    with open(path, "rb") as file:
        loaded: dict[str, Any] = json.load(file)
    return loaded


def _save(path: str, content: "dict[str, Any]") -> None:
    with open(os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(json.dumps(content))
    os.replace(f"{path}.new", path)
