"""Learn at once that a directory changed.

asyncinotify would cost 28 ms at start, most of it to run ldconfig, for three system calls.
"""

import asyncio
import ctypes
import errno
import logging
import os
import struct
import threading
from collections.abc import Callable

log = logging.getLogger("devplug")

_CLOSE_WRITE, _MOVED, _CREATE, _DELETE, _SELF_GONE, _IS_DIR = 8, 0xC0, 0x100, 0x200, 0xC00, 1 << 30
_EVENT = struct.Struct("iIII")  # watch, mask, cookie, length of the name
_POLL = 1.0

_libc = ctypes.CDLL(None, use_errno=True)


class Watcher:
    """Calls `on_change` on the loop when an entry of a watched directory comes or goes.

    Call `add` each time before looking at a directory: a watch ends with its directory.
    Where the kernel has no watch to spare, `on_change` is called every second instead.
    """

    def __init__(
        self, on_change: Callable[[], object], *, writes: bool = False, suffix: str = ""
    ) -> None:
        self._on_change, self._suffix = on_change, os.fsencode(suffix)
        self._mask = _MOVED | _CREATE | _DELETE | _SELF_GONE | (_CLOSE_WRITE if writes else 0)
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._polling = self._closed = False
        self._fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            self._fall_back(ctypes.get_errno())
        else:
            self._loop.add_reader(self._fd, self._read)

    def add(self, directory: str | os.PathLike[str]) -> None:
        """Watch the directory or, while it is missing, the nearest one above it. Any thread."""
        path = os.path.realpath(directory)
        if not self._try(path) and path != (parent := os.path.dirname(path)):
            self.add(parent)
            self._try(path)  # it may have appeared before the parent was watched

    def close(self) -> None:
        with self._lock:
            if self._fd >= 0 and not self._closed:
                self._loop.remove_reader(self._fd)
                os.close(self._fd)
            self._closed = True

    def _try(self, path: str) -> bool:
        with self._lock:
            if self._closed or self._fd < 0:
                return True
            if _libc.inotify_add_watch(self._fd, os.fsencode(path), self._mask) >= 0:
                return True
            if (code := ctypes.get_errno()) in (errno.ENOSPC, errno.ENOMEM):
                self._fall_back(code)
            return False

    def _read(self) -> None:
        data, at, matters = os.read(self._fd, 65536), 0, False
        while at < len(data) and not matters:
            _, mask, _, length = _EVENT.unpack_from(data, at)
            at += _EVENT.size + length
            name = data[at - length : at].rstrip(b"\0")
            matters = not name or bool(mask & _IS_DIR) or name.endswith(self._suffix)
        if matters:
            self._on_change()

    def _fall_back(self, code: int) -> None:
        if not self._polling:
            self._polling = True
            log.warning(
                "cannot watch for file events (%s), so changes take up to a second; raise "
                "fs.inotify.max_user_instances and fs.inotify.max_user_watches",
                os.strerror(code),
            )
            self._loop.call_soon_threadsafe(self._poll)

    def _poll(self) -> None:
        if not self._closed:
            self._on_change()
            self._loop.call_later(_POLL, self._poll)
