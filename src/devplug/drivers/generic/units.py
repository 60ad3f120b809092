"""A unit is what one container gets. Its IDs are those that generic-device-plugin computes."""

import posixpath
from collections.abc import Iterable
from hashlib import sha1
from typing import NamedTuple, TypeVar

from devplug import Device, DeviceNode, Edits, Mount

Placed = TypeVar("Placed", DeviceNode, Mount)


class Unit(NamedTuple):
    identity: str  # what is hashed into its IDs
    edits: Edits
    attributes: tuple[tuple[str, str], ...] = ()

    def device(self, count: int) -> Device:
        name = self.identity.encode()
        ids = [sha1(b"%d%b" % (n, name), usedforsecurity=False).hexdigest() for n in range(count)]
        return Device(
            ids[0],
            replica_ids=ids if count > 1 else (),
            edits=self.edits,
            attributes=dict(self.attributes),
        )


class Miss(NamedTuple):
    what: str
    why: str


def container_path(mount_path: str, host_path: str) -> str:
    if mount_path.endswith("/"):
        return mount_path + posixpath.basename(host_path)
    return mount_path or host_path


def first_wins(items: Iterable[Placed]) -> tuple[Placed, ...]:
    """The kubelet, too, keeps the first that it sees for a path in the container."""
    kept: dict[str, Placed] = {}
    for item in items:
        kept.setdefault(item.container_path, item)
    return tuple(kept.values())
