"""A vendor's plugin as a package of its own: PTP hardware clocks."""

from collections.abc import Iterator

from devplug import Device, DeviceNode, Edits, Plugin, Pool


class Clocks(Plugin):
    def discover(self) -> Iterator[Pool]:
        names = (path.name for path in self.context.root.glob("dev/ptp[0-9]*"))
        devices = [Device(name, edits=Edits(nodes=[DeviceNode(f"/dev/{name}")])) for name in names]
        yield Pool("example.com/clock", devices)
