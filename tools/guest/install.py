"""Unpack QEMU, a kernel and some programs into the cache, leaving the system as it is."""

import fcntl
import shutil
import tempfile
from pathlib import Path

from ..realnode.process import run
from . import vdpa
from .apt import BACKPORTS, Apt
from .cache import KERNEL, TOOLS, TOP, kernel_version
from .report import say

QEMU = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"]
PACKAGES = [
    *(f"{name}/{BACKPORTS}" for name in QEMU),  # bookworm's own QEMU has no igb
    *("busybox-static", "kmod", "pciutils", "usbutils", "ethtool", "udev", "systemd", "e2fsprogs"),
]


def install(with_vdpa: bool) -> None:
    """Install whatever is missing or out of date."""
    TOP.mkdir(parents=True, exist_ok=True)
    with open(TOP / "lock", "w") as lock, tempfile.TemporaryDirectory() as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel runs share the cache
        stamp, wanted = TOP / ".installed", " ".join(PACKAGES)
        if not stamp.exists() or stamp.read_text() != wanted:
            say(f"fetching QEMU and a kernel into {TOP}")
            stamp.unlink(missing_ok=True)
            apt = Apt(Path(scratch, "apt"))
            _install_tools(apt)
            _install_kernel(apt)
            stamp.write_text(wanted)
        stamp = KERNEL / ".vdpa"  # goes when the kernel is replaced
        if with_vdpa and not stamp.exists():
            say("compiling the vDPA drivers")
            vdpa.build(Path(scratch, "vdpa"))
            stamp.touch()


def _install_tools(apt: Apt) -> None:
    shutil.rmtree(TOOLS, ignore_errors=True)
    for name in ("bin", "sbin", "lib"):  # a merged /usr, so that the tree can overlay the host's
        (TOOLS / "usr" / name).mkdir(parents=True)
        (TOOLS / name).symlink_to(f"usr/{name}")
    apt.unpack(PACKAGES, TOOLS, with_libraries=True)
    for name in ("depmod", "modprobe"):  # shipped as absolute links
        (TOOLS / "sbin" / name).unlink()
        (TOOLS / "sbin" / name).symlink_to("../bin/kmod")


def _install_kernel(apt: Apt) -> None:
    shutil.rmtree(KERNEL, ignore_errors=True)
    apt.unpack(apt.dependencies(f"linux-image-amd64/{BACKPORTS}"), KERNEL)
    run(TOOLS / "sbin/depmod", "-b", KERNEL, kernel_version())
