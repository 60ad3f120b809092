"""An allocation as the ledger holds it, and its stored form."""

import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from devplug.model.allocations import Allocation, Owner
from devplug.model.devices import Device
from devplug.model.edits import DeviceNode, Edits, Mount, Volume

State = Literal["preparing", "held", "releasing"]


@dataclass(eq=False)
class Record:
    allocation: Allocation
    state: State
    created: float  # Unix time
    announced: bool = False  # `assigned` has succeeded
    notes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # the target's own JSON
    trouble: str = ""  # why its devices are held back; not stored


def to_json(value: object) -> Any:
    """The `default` for json.dumps."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, frozenset):
        return sorted(value)
    raise TypeError(f"{value!r} cannot be stored as JSON")


def allocation_from_json(stored: dict[str, Any]) -> Allocation:
    built: dict[str, Any] = {
        "devices": [
            Device(**one | {"edits": edits_from_json(one["edits"])}) for one in stored["devices"]
        ],
        "pool_edits": edits_from_json(stored["pool_edits"]),
        "owner": stored["owner"] and Owner(**stored["owner"]),
    }
    return Allocation(**stored | built)


def edits_to_json(edits: Edits) -> Any:
    return json.loads(json.dumps(edits, default=to_json))


def edits_from_json(stored: dict[str, Any]) -> Edits:
    built: dict[str, Any] = {
        "nodes": [DeviceNode(**node) for node in stored["nodes"]],
        "mounts": [Mount(**mount) for mount in stored["mounts"]],
        "volumes": [Volume(**volume) for volume in stored["volumes"]],
    }
    return Edits(**stored | built)
