"""What the DRA target keeps with each allocation in the ledger."""

from typing import Self

import msgspec

from devplug.engine.leases import Record
from devplug.targets.dra.names import device_name


class Notes(msgspec.Struct, frozen=True):
    request: str
    requests: int  # how many allocations the claim has of this resource
    pods: list[str]  # the UID of every pod for which the claim was seen to be reserved
    unprepared: bool = False

    @classmethod
    def of(cls, record: Record) -> Self:
        return msgspec.convert(record.notes, cls)


def device_names(record: Record) -> list[str]:
    return list(map(device_name, record.allocation.ids))
