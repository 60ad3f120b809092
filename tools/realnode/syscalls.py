"""The Linux system calls that the standard library lacks."""

import ctypes
import os
import signal
from pathlib import Path

from .failure import Failure

MS_RDONLY = 1
MS_REMOUNT = 1 << 5
MS_BIND = 1 << 12
MS_REC = 1 << 14
MS_SHARED = 1 << 20
_MNT_DETACH = 2
_PR_SET_PDEATHSIG = 1
_CLONE_NEWCGROUP = 0x02000000

_libc = ctypes.CDLL(None, use_errno=True)


def mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    encode = os.fsencode
    if _libc.mount(
        encode(source), encode(target), encode(kind), ctypes.c_ulong(flags), encode(options)
    ):
        raise Failure(f"mount on {target}: {os.strerror(ctypes.get_errno())}")


def detach(target: str | Path) -> None:
    """Unmount `target` and everything below it, busy or not."""
    _libc.umount2(os.fsencode(target), _MNT_DETACH)


def unshare_cgroups() -> None:
    if _libc.unshare(_CLONE_NEWCGROUP):
        raise Failure(f"a cgroup namespace: {os.strerror(ctypes.get_errno())}")


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
