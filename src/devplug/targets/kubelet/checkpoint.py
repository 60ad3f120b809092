"""Reads the kubelet's checkpoint: the one place that ties devices to pod UIDs."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from devplug.engine.problems import Problems
from devplug.linux.sockets import identity


class Entry(NamedTuple):
    pod: str
    container: str
    resource: str
    ids: frozenset[str]


class _Entry(msgspec.Struct):
    PodUID: str
    ContainerName: str
    ResourceName: str
    DeviceIDs: dict[str, list[str] | None] | None  # by NUMA node


class _Data(msgspec.Struct):
    PodDeviceEntries: list[_Entry] | None


class _File(msgspec.Struct):
    Data: _Data


class Checkpoint:
    """None stands for a checkpoint that cannot be had, which proves nothing about any pod."""

    def __init__(self, path: Path, resend: Callable[[], bool], problems: Problems) -> None:
        self.path = path
        self._resend, self._problems = resend, problems
        self._version: object = None
        self._entries: list[Entry] | None = None

    def read(self) -> list[Entry] | None:
        """As last written. It may still list pods that the kubelet has let go."""
        if (version := identity(self.path)) != self._version or self._entries is None:
            self._version = version
            try:
                stored = msgspec.json.decode(self.path.read_bytes(), type=_File)
                self._entries = [_entry(one) for one in stored.Data.PodDeviceEntries or ()]
                self._problems.clear(self)
            except (OSError, msgspec.MsgspecError):
                self._entries = None
        return self._entries

    async def fresh(self, timeout: float) -> list[Entry] | None:
        """As the kubelet has it now. It writes the file for every device list that it receives."""
        if self.read() is None:
            cure = "mount its directory into devplug's pod, or set --kubelet-dir"
            self._problems.report(
                self, f"cannot read {self.path}, so releases wait; {cure}", "nothing"
            )
            return None
        # File times tick coarsely and inodes are reused: let the next write look different.
        await asyncio.sleep(0.01)
        before, deadline = identity(self.path), time.monotonic() + timeout
        if self._resend():
            while time.monotonic() < deadline:
                await asyncio.sleep(0.005)
                if identity(self.path) != before:
                    return self.read()
        return None


def _entry(stored: _Entry) -> Entry:
    ids = frozenset(key for keys in (stored.DeviceIDs or {}).values() for key in keys or ())
    return Entry(stored.PodUID, stored.ContainerName, stored.ResourceName, ids)
