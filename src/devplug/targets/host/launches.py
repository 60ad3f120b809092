"""A lease is what one launch holds: an allocation of each resource that it asked for.

Its facts are the ledger's notes on those allocations, so there is no second record to disagree.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from devplug.engine.core import Engine, Holding
from devplug.ledger.records import edits_from_json, edits_to_json
from devplug.linux.processes import fingerprint
from devplug.model.allocations import Owner
from devplug.model.edits import Edits

Route = Literal["run", "process", "runtime"]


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


@dataclasses.dataclass
class Lease:
    parts: list[Holding]

    def __post_init__(self) -> None:
        notes = self.parts[0].record.notes
        self.terms = msgspec.convert(notes["terms"], LaunchRequest)
        self.caller = msgspec.convert(notes["caller"], Caller)

    @property
    def owner(self) -> Owner | None:
        return next(filter(None, (record.allocation.owner for _, record in self.parts)), None)

    @property
    def container(self) -> str:
        owner = self.owner
        return owner.id if owner and owner.kind == "container" else ""

    @property
    def edits(self) -> Edits | None:
        """None if the daemon died before all its parts were made."""
        stored = next(filter(None, (record.notes.get("edits") for _, record in self.parts)), None)
        return edits_from_json(stored) if stored else None

    def seal(self, edits: Edits) -> None:
        stored = edits_to_json(edits)
        for allocator, record in self.parts:
            allocator.ledger.update(record, notes={**record.notes, "edits": stored})

    def assign(self, owner: Owner) -> None:
        for allocator, record in self.parts:
            if record.allocation.owner != owner:
                allocator.ledger.amend(record, owner=owner)
            allocator.announce(record)

    def end(self) -> None:
        for allocator, record in self.parts:
            allocator.end(record)


def notes(terms: LaunchRequest, caller: Caller) -> Mapping[str, Any]:
    return {"terms": msgspec.to_builtins(terms), "caller": msgspec.to_builtins(caller)}


def held(engine: Engine) -> dict[str, Lease]:
    grouped: dict[str, list[Holding]] = {}
    for part in engine.holdings():
        if part.record.state == "held":
            grouped.setdefault(part.record.notes["terms"]["id"], []).append(part)
    return {key: Lease(parts) for key, parts in grouped.items()}
