"""Keeps a resource on one target at a time, across all daemons of a machine.

A daemon holds a lock on a file named for the resource and its target. The file is not empty
while that target has allocations, which outlive the daemon. The kubelet's are in its checkpoint.
"""

import asyncio
import contextlib
import fcntl
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from devplug.daemon import defaults
from devplug.daemon.settings import TARGETS, Settings
from devplug.engine.core import Engine
from devplug.linux.cgroups import PodCgroup

_RETRY = 0.5


class Exclusion:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self._engine, self._settings = engine, settings
        self._locks: dict[str, list[int]] = {}
        self._marked: dict[str, bool] = {}
        self._retry: asyncio.TimerHandle | None = None
        engine.exclude = self._update

    def close(self) -> None:
        self._engine.exclude = lambda: None
        if self._retry:
            self._retry.cancel()
        for resource in list(self._locks):
            self._unlock(resource)

    def _update(self) -> None:
        engine, services = self._engine, self._engine.services
        held = engine.in_use(False) if services.keeps_every_allocation else {}
        for resource in (*services.excluded, *engine.resources.keys() - self._locks.keys()):
            if resource in engine.resources and (why := self._lock(resource)):
                services.excluded[resource] = why
                services.problems.report((self, resource), f"{resource} is not offered: {why}")
            elif services.excluded.pop(resource, None):
                services.problems.clear((self, resource))
        for resource, descriptors in list(self._locks.items()):
            if self._marked.get(resource) != (resource in held):
                self._marked[resource] = resource in held
                for descriptor in descriptors:
                    with contextlib.suppress(OSError):
                        os.ftruncate(descriptor, resource in held)
            if resource not in engine.resources:
                self._unlock(resource)
        if services.excluded and not self._retry:
            self._retry = asyncio.get_running_loop().call_later(_RETRY, self._look_again)

    def _look_again(self) -> None:
        self._retry = None
        self._engine.changed()

    def _lock(self, resource: str) -> str:
        """Why not, or ""."""
        if resource in self._locks:
            return ""
        own, stem = self._settings.target, f"{zlib.crc32(resource.encode()):08x}"
        directories, why = list(self._directories()), ""
        # Only the kubelet keeps count for two daemons at once.
        mode = fcntl.LOCK_SH if own == "kubelet" else fcntl.LOCK_EX | fcntl.LOCK_NB
        descriptors = self._locks[resource] = []
        for directory in directories:  # first its own, so that of two rivals one sees the other
            try:
                descriptors.append(
                    os.open(directory / f"{stem}.{own}", os.O_RDWR | os.O_CREAT, 0o600)
                )
                fcntl.flock(descriptors[-1], mode)
            except BlockingIOError:
                why = "another devplug offers it with another --state-dir; stop one, or share that"
            except OSError:
                continue
        rivals = (
            one / f"{stem}.{other}" for one in directories for other in TARGETS if other != own
        )
        if why := why or next(filter(None, map(_rival_in, rivals)), "") or self._pods(resource):
            self._unlock(resource)
        return why

    def _unlock(self, resource: str) -> None:
        self._marked.pop(resource, None)
        for descriptor in self._locks.pop(resource):
            os.close(descriptor)

    def _directories(self) -> Iterator[Path]:
        """Those that other daemons may share. A plugin without a ledger gets no state directory."""
        shared, state = defaults.status_dirs(
            self._settings.kubelet.plugin_dir, self._settings.state_dir
        )
        with contextlib.suppress(OSError):
            shared.mkdir(mode=0o700, exist_ok=True)
        yield from {one.resolve() for one in (shared, state) if os.path.isdir(one)}

    def _pods(self, resource: str) -> str:
        if self._settings.target == "kubelet":
            return ""
        from devplug.kubelet.checkpoint import read_entries

        for entry in read_entries(self._settings.kubelet.checkpoint) or ():
            if entry.resource != resource:
                continue
            cgroup = PodCgroup(self._settings.root, entry.pod)
            if cgroup.exists() or not cgroup.in_sight():
                cure = "" if cgroup.in_sight() else ", and mount /sys/fs/cgroup to let that be seen"
                return f"the pod {entry.pod} has it from a device plugin; end that pod{cure}"
        return ""


def _rival_in(path: Path) -> str:
    target = path.suffix[1:]
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not file.read(1):
                return ""
    except BlockingIOError:
        return f"another devplug offers it on the {target} target; stop that one"
    except OSError:
        return ""
    return (
        f"the {target} target still has allocations of it; serve it there until they have ended, "
        f"or, if they have, delete {path}"
    )
