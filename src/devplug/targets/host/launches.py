"""A launch is one `devplug run`, or one start of a container, with the lease that it holds.

Its facts are the notes on that lease, so there is no second record to disagree.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from devplug.engine.core import Engine
from devplug.engine.leases import Lease, Record
from devplug.linux.processes import fingerprint
from devplug.model.allocations import Owner
from devplug.model.edits import Edits

Route = Literal["run", "process", "runtime"]

_EVERYTHING = frozenset({"nodes", "mounts", "env", "annotations", "cdi", "volumes", "runtime"})
ACCEPTS = {
    "run": _EVERYTHING,
    "runtime": _EVERYTHING - {"cdi", "volumes"},  # Docker has dealt with both before it calls
    "process": frozenset({"env"}),
}


class Caller(msgspec.Struct, frozen=True):
    """From the socket's peer credentials."""

    uid: int
    user: str
    pid: int
    fingerprint: str

    @property
    def alive(self) -> bool:
        return fingerprint(self.pid) == self.fingerprint


class LaunchRequest(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a client asks for. Only root may name a container and a bundle."""

    id: str
    route: Route
    requests: dict[str, int]
    wait: bool = False
    dry_run: bool = False
    container: str = ""
    bundle: str = ""
    from_env: bool = False


class Launch:
    def __init__(self, lease: Lease) -> None:
        self.lease, notes = lease, lease[0].notes
        self.request = msgspec.convert(notes["terms"], LaunchRequest)
        self.caller = msgspec.convert(notes["caller"], Caller)
        self.docker: str = notes.get("docker", "")  # the Docker engine that has its container

    @property
    def owner(self) -> Owner | None:
        return next(filter(None, (record.allocation.owner for record in self.lease)), None)

    @property
    def container(self) -> str:
        owner = self.owner
        return owner.id if owner and owner.kind == "container" else ""

    @property
    def edits(self) -> Edits | None:
        """Each allocation has those of the whole launch. An adopted one has none."""
        return next(filter(None, (record.edits for record in self.lease)), None)

    def is_for(self, container: str, label: str) -> bool:
        """The label counts only until the container is known: `docker commit` copies labels."""
        return self.container == container if self.container else self.request.id == label


def notes(request: LaunchRequest, caller: Caller, docker: str) -> Mapping[str, Any]:
    return dict(msgspec.to_builtins({"terms": request, "caller": caller, "docker": docker}))


def ids_variable(resource: str) -> str:
    return f"DEVPLUG_IDS_{re.sub('[^A-Z0-9]', '_', resource.upper())}"


def held(engine: Engine) -> dict[str, Launch]:
    grouped: dict[str, list[Record]] = {}
    for lease in engine.leases.held():  # one that was adopted has a lease for each resource
        grouped.setdefault(lease[0].notes["terms"]["id"], []).extend(lease)
    return {key: Launch(lease) for key, lease in grouped.items()}
