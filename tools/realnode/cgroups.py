"""Give the node its own cgroups: below the caller's with v1, and beside it with v2."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from .failure import Failure, say
from .syscalls import mount, unshare_cgroups

_TOP = "/sys/fs/cgroup"
_NEEDED = "+cpu +cpuset +memory +pids"


class Hierarchy(NamedTuple):
    mount_point: str
    kind: str  # "cgroup" or "cgroup2"
    controllers: str


def discover() -> dict[Hierarchy, Path]:
    """Map each mounted hierarchy to this process's directory in it, or to one above that."""
    own: dict[str, str] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        own[controllers] = path
    found: dict[Hierarchy, Path] = {}
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        fields = line.split()
        root, point, kind, options = fields[3], fields[4], fields[-3], fields[-1].split(",")
        if kind not in ("cgroup", "cgroup2") or not point.startswith(_TOP):
            continue
        if kind == "cgroup2":
            controllers = ""
        else:
            controllers = next(c for c in own if c and set(c.split(",")) <= set(options))
        directory = Path(point, Path(own[controllers]).relative_to(root))
        found[Hierarchy(point, kind, controllers)] = (
            _delegating(directory) if point == _TOP else directory
        )
    if not found:
        raise Failure(f"no cgroups are mounted at {_TOP}")
    return found


def _delegating(own: Path) -> Path:
    """In cgroup v2 a group with processes, such as the caller's, can hand no controller down."""
    for group in (own, *own.parents):
        if group.is_relative_to(_TOP):
            with contextlib.suppress(OSError):
                (group / "cgroup.subtree_control").write_text(_NEEDED)
                return group
    raise Failure(
        f"no cgroup can hand down {_NEEDED}; in a container, move its processes out of {_TOP} "
        "into a group below"
    )


def create(group: Path) -> None:
    group.mkdir()
    for setting in ("cpuset.cpus", "cpuset.mems"):  # a new v1 cpuset starts empty
        if (group / "tasks").exists() and (group / setting).exists():
            (group / setting).write_text((group.parent / setting).read_text())


def enter(groups: Mapping[Hierarchy, Path]) -> None:
    """Make the groups the root of this process's cgroup namespace."""
    for group in groups.values():
        (group / "cgroup.procs").write_text("0")
    unshare_cgroups()
    for hierarchy, group in groups.items():
        if hierarchy.mount_point == _TOP:  # only v2: step aside, so that pods get the controllers
            (group / "daemons").mkdir()
            (group / "daemons/cgroup.procs").write_text("0")
            controllers = (group / "cgroup.controllers").read_text().split()
            (group / "cgroup.subtree_control").write_text(
                " ".join(f"+{one}" for one in controllers)
            )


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


def mount_all(hierarchies: Collection[Hierarchy]) -> None:
    """Mount each hierarchy afresh, so that its top is the cgroup namespace's root."""
    if not any(hierarchy.mount_point == _TOP for hierarchy in hierarchies):
        mount("tmpfs", _TOP, "tmpfs", options="mode=755")
    for point, kind, controllers in hierarchies:
        os.makedirs(point, exist_ok=True)
        options = f"none,{controllers}" if controllers.startswith("name=") else controllers
        mount(kind, point, kind, options=options)
