"""Where the unpacked packages live."""

import os
from pathlib import Path

from ..realnode.install import CACHE

TOP = Path(os.environ.get("GUEST_TOOLS") or CACHE / "devplug-guest").resolve()
TOOLS = TOP / "tools"  # QEMU, and programs that the guest lays over the host's root
KERNEL = TOP / "kernel"


def kernel_version() -> str:
    return next((KERNEL / "lib/modules").iterdir()).name
