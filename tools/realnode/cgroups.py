"""Give the node its own cgroups below the caller's, so that the caller's limits still hold."""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .failure import Failure, say
from .syscalls import mount


class Hierarchy(NamedTuple):
    mount_point: str
    kind: str  # "cgroup" or "cgroup2"
    controllers: str


def discover() -> dict[Hierarchy, Path]:
    """Map each mounted hierarchy to this process's directory in it."""
    own: dict[str, str] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own[controllers] = path
    found: dict[Hierarchy, Path] = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, point, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind not in ("cgroup", "cgroup2") or not point.startswith("/sys/fs/cgroup"):
            continue
        if kind == "cgroup2":
            controllers = ""
        else:
            controllers = next(c for c in own if c and set(c.split(",")) <= set(options))
        directory = Path(point, Path(own[controllers]).relative_to(root))
        found[Hierarchy(point, kind, controllers)] = directory
    if not any(hierarchy.kind == "cgroup" for hierarchy in found):
        raise Failure("a host with only cgroup v2 is not supported yet")
    return found


def create(group: Path) -> None:
    group.mkdir()
    for setting in ("cpuset.cpus", "cpuset.mems"):  # a new v1 cpuset starts empty
        if (group / setting).exists():
            (group / setting).write_text((group.parent / setting).read_text())


def enter(group: Path) -> None:
    (group / "cgroup.procs").write_text("0")


def remove(group: Path) -> None:
    deadline = time.monotonic() + 10
    while group.exists():
        try:
            for directory, _, _ in os.walk(group, topdown=False):
                os.rmdir(directory)
        except OSError as error:  # busy until the last process has been reaped
            if time.monotonic() > deadline:
                say(f"could not remove {group}: {error}")
                return
            time.sleep(0.05)


def mount_all(hierarchies: Iterable[Hierarchy]) -> None:
    """Mount each hierarchy afresh, so that its top is the cgroup namespace's root."""
    mount("tmpfs", "/sys/fs/cgroup", "tmpfs", options="mode=755")
    for point, kind, controllers in hierarchies:
        os.mkdir(point)
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        mount(kind, point, kind, options=options)
