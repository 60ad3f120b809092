"""What the DRA target keeps with each allocation in the ledger."""

from typing import Any, Self

import msgspec

from devplug.engine.core import Holding
from devplug.ledger.records import Record
from devplug.targets.dra.names import device_name


class Notes(msgspec.Struct, frozen=True):
    request: str
    requests: int  # how many allocations the claim has of this resource
    pods: list[str]  # the UID of every pod for which the claim was seen to be reserved
    edits: Any = None  # stored once `allocate` has returned
    unprepared: bool = False

    @classmethod
    def of(cls, record: Record) -> Self:
        return msgspec.convert(record.notes, cls)


def amend(holding: Holding, **changes: Any) -> None:
    notes = holding.record.notes
    if any(notes.get(name) != value for name, value in changes.items()):
        holding.allocator.ledger.update(holding.record, notes={**notes, **changes})


def device_names(record: Record) -> list[str]:
    return list(map(device_name, record.allocation.ids))
