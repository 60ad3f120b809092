"""The smallest plugin. Run it with: devplug serve --plugin cameras:Cameras"""

from collections.abc import Iterator

from devplug import Device, DeviceNode, Edits, Plugin, Pool


class Cameras(Plugin):
    def discover(self) -> Iterator[Pool]:
        names = [path.name for path in self.context.root.glob("dev/video*")]
        cameras = [Device(name, edits=Edits(nodes=[DeviceNode(f"/dev/{name}")])) for name in names]
        yield Pool("example.com/camera", cameras)
