"""Notices that another devplug, which served the same resource, has gone.

The kubelet keeps one client for each resource. When a newer instance registers and then ends,
the resource drops to zero while the older instance's stream stays open and hears nothing.
"""

import contextlib
import time
from pathlib import Path

from devplug.linux.sockets import sweep

POLL = 0.25


class Siblings:
    def __init__(self, own: Path, prefix: str) -> None:
        self._own, self._prefix = own, prefix
        self._last_seen: dict[str, float] = {}

    def __bool__(self) -> bool:
        """Whether any needs watching: a process that is killed leaves its socket in place."""
        return bool(self._last_seen)

    def one_has_gone(self) -> bool:
        """A live instance renews its socket at times, so a short absence does not count."""
        now = time.monotonic()
        with contextlib.suppress(OSError):
            for path in self._own.parent.iterdir():
                if path.name.startswith(self._prefix) and path != self._own and sweep(path):
                    self._last_seen[path.name] = now
        return any(now - seen > 2 * POLL for seen in self._last_seen.values())
