"""Facts about unix sockets."""

import contextlib
import os
import socket
import struct
import time
import zlib
from pathlib import Path

from devplug.model.errors import BadInput

MAX_PATH = 107
_NEWBORN = 1.0  # seconds; between bind and listen, a live process's socket refuses too


def socket_name(resource: str, instance: str) -> str:
    """Of one length for any resource, and never the name that another instance uses."""
    return f"devplug-{zlib.crc32(resource.encode()):08x}-{instance}.sock"


def check_room(directory: Path) -> None:
    path = directory.absolute() / socket_name("", "000000")
    if (excess := len(os.fsencode(path)) - MAX_PATH) > 0:
        raise BadInput(
            f"{directory} is {excess} bytes too long to hold sockets, whose paths have "
            f"{MAX_PATH} bytes at most; give --kubelet-dir a shorter path or a symlink"
        )


def identity(path: Path) -> tuple[int, int] | None:
    """Differs once the file is made anew, even under a reused inode number."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


def peer(connection: socket.socket) -> tuple[int, int]:
    """The PID and UID at the other end, as the kernel vouches for them."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, uid, _ = struct.unpack("iII", credentials)
    return pid, uid


def sweep(path: Path) -> bool:
    """Whether someone listens at `path`, or is about to. What a dead process left is removed."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(os.fspath(path))
        except BlockingIOError:  # its queue is full
            return True
        except ConnectionRefusedError:
            with contextlib.suppress(OSError):
                if abs(time.time() - path.stat().st_mtime) < _NEWBORN:
                    return True
                path.unlink()
            return False
        except OSError:
            return False
    return True
