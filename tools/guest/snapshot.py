"""In the guest: copy the parts of /sys and /dev that describe devices into an archive."""

import errno
import glob
import io
import os
import re
import stat
import tarfile
from pathlib import Path

BUSES = ["pci", "usb", "usb-serial", "vdpa", "virtio"]
CLASSES = [
    *("net", "tty", "infiniband", "infiniband_verbs", "infiniband_mad", "vfio", "vfio-dev", "uio"),
    *("misc", "sound", "nvme", "block", "iommu", "input", "hidraw", "pci_bus"),
]
TREES = [
    *("/dev", "/proc/net/route", "/sys/devices/pci*", "/sys/devices/vdpa*", "/sys/devices/pnp0"),
    *("/sys/devices/platform/serial8250", "/sys/devices/system/node", "/sys/module/vfio*"),
    *("/sys/kernel/iommu_groups", "/sys/dev"),
    *(f"/sys/bus/{name}" for name in BUSES),
    *(f"/sys/{top}/{name}" for top in ("class", "devices/virtual") for name in CLASSES),
]
BULK = re.compile(
    r"/sys/.*/(power|queues|statistics|msi_irqs|mq|trace|sections|notes|gid_attrs|gids"
    r"|hw_counters|ata\d+|memory\d+|hugepages-\w+/demote\w*)$|/dev/(char|block|fd|std\w+|core)$"
)
NEVER_READ = re.compile(r"^/dev/|/(resource\d\w*|rom|vpd)$")  # reading would touch the device


def write(target: Path) -> dict[str, str]:
    """Return the attributes that could not be read, each with the name of its errno."""
    buffer = io.BytesIO()  # small writes to the host are slow
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as archive:
        copier = _Copier(archive)
        for pattern in TREES:
            for path in sorted(glob.glob(pattern)):
                copier.copy(path)
        for path in copier.link_targets:  # those outside TREES would leave links dangling
            copier.put(path, tarfile.DIRTYPE)
    target.write_bytes(buffer.getvalue())
    return copier.unreadable


class _Copier:
    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive = archive
        self._seen = {"/"}
        self.link_targets: list[str] = []
        self.unreadable: dict[str, str] = {}

    def copy(self, path: str) -> None:
        if BULK.match(path):
            return
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            self.put(path, tarfile.SYMTYPE, link=os.readlink(path))
            self.link_targets.append(os.path.realpath(path))
        elif stat.S_ISDIR(mode):
            self.put(path, tarfile.DIRTYPE)
            for name in sorted(os.listdir(path)):
                self.copy(f"{path}/{name}")
        elif not mode & 0o444 or NEVER_READ.search(path):
            self.put(path, tarfile.REGTYPE)
        else:
            try:
                self.put(path, tarfile.REGTYPE, Path(path).read_bytes())
            except OSError as error:  # left out, so that reading it fails in the copy too
                self.unreadable[path] = errno.errorcode[error.errno or errno.EIO]

    def put(self, path: str, kind: bytes, data: bytes = b"", link: str = "") -> None:
        if path in self._seen:
            return
        self.put(os.path.dirname(path), tarfile.DIRTYPE)
        self._seen.add(path)
        info = tarfile.TarInfo(path[1:])
        info.type, info.size, info.linkname = kind, len(data), link
        info.mode = 0o644 if kind == tarfile.REGTYPE else 0o755
        self._archive.addfile(info, io.BytesIO(data))
