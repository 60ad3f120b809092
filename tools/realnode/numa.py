"""Made-up NUMA nodes in sysfs. The kubelet believes them; the kernel's own are unchanged."""

import os
from pathlib import Path

from .state import STATE, write
from .syscalls import MS_BIND, mount

CPUS = Path("/sys/devices/system/cpu")


def fake(count: int) -> None:
    """Deal the real CPUs and memory out to `count` nodes."""
    top = STATE / "numa"
    cpus = sorted(int(path.name.removeprefix("cpu")) for path in CPUS.glob("cpu[0-9]*"))
    kilobytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 1024 // count
    for name in ("online", "possible", "has_memory"):
        write(top / name, f"0-{count - 1}\n" if count > 1 else "0\n")
    for index in range(count):
        node = top / f"node{index}"
        own_cpus = cpus[index::count]  # may be none, which only draws a warning
        write(node / "distance", " ".join(str(_distance(index, n)) for n in range(count)) + "\n")
        write(node / "meminfo", f"Node {index} MemTotal: {kilobytes} kB\n")
        write(node / "cpulist", ",".join(map(str, own_cpus)) + "\n")
        (node / "hugepages").mkdir()
        for cpu in own_cpus:
            (node / f"cpu{cpu}").symlink_to(CPUS / f"cpu{cpu}")
    mount(top, "/sys/devices/system/node", flags=MS_BIND)


def _distance(a: int, b: int) -> int:
    """Pairs (0-1, 2-3...) are close, like two halves of one socket."""
    if a == b:
        return 10
    return 12 if a // 2 == b // 2 else 32
