"""Tells one process from any other that has had, or will have, its PID."""

import functools

from devplug.linux import sysfs


def fingerprint(pid: int) -> str:
    """Empty once it has ended. It stays the same through an exec.

    These are the daemon's own clients, so /proc is not read below --root.
    """
    fields = sysfs.read(f"/proc/{pid}/stat").rpartition(")")[2].split()
    if not fields or (fields[0] in "ZX" and fields[17] == "1"):  # a zombie with no other thread
        return ""
    return f"{_boot()}/{fields[19]}"


@functools.cache
def _boot() -> str:
    return sysfs.read("/proc/sys/kernel/random/boot_id")
