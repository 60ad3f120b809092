"""PCI functions, from sysfs."""

import os
import re
from functools import cached_property

from devplug.linux import sysfs

__all__ = ["PCIE_ROOT", "PciDevice", "attached"]

PCIE_ROOT = "resource.kubernetes.io/pcieRoot"  # the attribute that DRA drivers share

_MODALIAS = re.compile(r"pci:v0000(\w{4})d0000(\w{4})sv\w{8}sd\w{8}bc(\w\w)sc(\w\w)")


class PciDevice:
    """Each fact is read when first asked for, and then kept. Make a new one to see changes."""

    address: str
    directory: str

    def __init__(self, root: sysfs.PathLike, address: str) -> None:
        self.address = address
        self.directory = f"{os.fspath(root).rstrip('/')}/sys/bus/pci/devices/{address}"

    @cached_property
    def _identity(self) -> tuple[str, ...]:
        found = _MODALIAS.match(sysfs.read(f"{self.directory}/modalias").lower())
        return found.groups() if found else ("",) * 4

    @property
    def vendor(self) -> str:
        return self._identity[0]

    @property
    def device(self) -> str:
        return self._identity[1]

    @property
    def pci_class(self) -> str:
        """Base class and subclass, such as 0200."""
        return "".join(self._identity[2:])

    @cached_property
    def driver(self) -> str:
        return sysfs.link_name(f"{self.directory}/driver")

    @cached_property
    def numa(self) -> int | None:
        node = sysfs.number(f"{self.directory}/numa_node")
        return None if node == -1 else node

    @cached_property
    def pcie_root(self) -> str:
        """Such as pci0000:00, or "" if unknown."""
        try:
            place = os.readlink(self.directory)
        except OSError:
            return ""
        found = re.search(r"/(pci[0-9a-f]{4,}:[0-9a-f]{2})/", place)
        return found[1] if found else ""

    @cached_property
    def pf_address(self) -> str:
        """Empty unless it is a VF."""
        return sysfs.link_name(f"{self.directory}/physfn")

    @cached_property
    def vf_count(self) -> int:
        return sysfs.number(f"{self.directory}/sriov_numvfs") or 0

    @cached_property
    def netdevs(self) -> list[str]:
        return sysfs.names(f"{self.directory}/net")

    def vfio_nodes(self) -> tuple[str, str] | None:
        """Its group's node on the host, and the path at which programs expect it."""
        if not (group := sysfs.link_name(f"{self.directory}/iommu_group")):
            return None
        unsafe = sysfs.read(f"{self.directory}/iommu_group/name") == "vfio-noiommu"
        return f"/dev/vfio/{'noiommu-' * unsafe}{group}", f"/dev/vfio/{group}"


def attached(root: sysfs.PathLike) -> list[PciDevice]:
    return [PciDevice(root, one) for one in sysfs.names(f"{root}/sys/bus/pci/devices")]
