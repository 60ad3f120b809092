"""The machine's NUMA nodes, from sysfs."""

import re
from pathlib import Path
from typing import NamedTuple

from devplug.linux import sysfs

__all__ = ["NumaNode", "layout"]


class NumaNode(NamedTuple):
    id: int
    cpus: list[int]
    socket: int
    distances: list[int]


def layout(root: sysfs.PathLike) -> list[NumaNode]:
    top, found = Path(root, "sys/devices/system"), []
    for name in sysfs.names(top / "node"):
        if re.fullmatch(r"node\d+", name):
            cpus = cpu_list(sysfs.read(top / "node" / name / "cpulist"))
            package = top / f"cpu/cpu{min(cpus, default=0)}/topology/physical_package_id"
            distances = list(map(int, sysfs.read(top / "node" / name / "distance").split()))
            found.append(NumaNode(int(name[4:]), cpus, sysfs.number(package) or 0, distances))
    return sorted(found)


def cpu_list(text: str) -> list[int]:
    """Such as 0-3,8."""
    spans = re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", text)
    return [cpu for low, high in spans for cpu in range(int(low), int(high or low) + 1)]
