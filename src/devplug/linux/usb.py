"""USB devices and their device nodes, from sysfs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from devplug.linux import sysfs

__all__ = ["UsbDevice", "attached"]


class UsbDevice(NamedTuple):
    bus: int
    number: int  # new at each plug
    port: str  # such as 1-4.1
    vendor: str
    product: str
    serial: str
    directory: Path

    @property
    def node(self) -> str:
        return f"/dev/bus/usb/{self.bus:03}/{self.number:03}"

    def nodes(self) -> dict[str, list[str]]:
        """By kernel subsystem, in an order that a replug keeps. A hub's devices are not its own."""
        found: dict[str, list[str]] = {}
        for directory in _walk(self.directory):
            name = re.search(r"^DEVNAME=(.+)$", sysfs.read(directory / "uevent"), re.MULTILINE)
            if name and (subsystem := sysfs.link_name(directory / "subsystem")):
                found.setdefault(subsystem, []).append(f"/dev/{name[1]}")
        return found


def attached(root: sysfs.PathLike) -> list[UsbDevice]:
    found = []
    top = Path(root, "sys/bus/usb/devices")
    for directory in map(top.joinpath, sysfs.names(top)):
        if ":" in directory.name:  # an interface
            continue
        bus, number, vendor, product, serial = (
            sysfs.read(directory / name)
            for name in ("busnum", "devnum", "idVendor", "idProduct", "serial")
        )
        if bus.isdecimal() and number.isdecimal() and vendor and product:  # else just unplugged
            ids = vendor.lower(), product.lower()
            found.append(UsbDevice(int(bus), int(number), directory.name, *ids, serial, directory))
    return sorted(found)


def _walk(directory: Path) -> Iterator[Path]:
    yield directory
    try:
        with os.scandir(directory) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return
    for name in sorted(names, key=_numeric_order):
        if not os.path.exists(directory / name / "idVendor"):
            yield from _walk(directory / name)


def _numeric_order(name: str) -> str:
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(10), name)
