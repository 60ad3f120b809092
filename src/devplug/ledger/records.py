"""An allocation, with what devplug itself knows of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from devplug.model.allocations import Allocation
from devplug.model.edits import Edits
from devplug.model.footprint import Footprint
from devplug.model.frozen import nothing

State = Literal["preparing", "held", "lapsed", "releasing", "released"]


@dataclass(eq=False, slots=True)
class Record:
    allocation: Allocation
    plugin: str
    state: State
    created: float  # Unix time, only ever shown
    order: int = 0  # later records have higher ones
    lease: str = ""
    durable: bool = True  # it has a row in the ledger's file, and its plugin is told of its end
    announced: bool = False  # `assigned` has succeeded
    notes: Mapping[str, Any] = field(default_factory=nothing)  # the target's own JSON
    edits: Edits | None = None  # what its owner was given, if that is known
    footprint: Footprint | None = None  # None until derived, in a row of the first release
    boot: str = ""  # in which the footprint's paths were resolved
    # Not stored:
    trouble: str = ""  # why its devices are held back
    moved: str = ""  # why its owner must not start again
