"""The machine: sysfs, netlink, file events, cgroups, and files that other programs read.

What `__all__` names here, and in the modules that it names, is public. Each is imported on first
use, so that a daemon pays only for what its plugins read.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["HardwareEvents", "Watcher", "numa", "pci", "publish", "sysfs", "usb"]

_HOMES = {"HardwareEvents": "netlink", "Watcher": "watch", "publish": "files"}

if TYPE_CHECKING:
    from devplug.linux import numa, pci, sysfs, usb
    from devplug.linux.files import publish
    from devplug.linux.netlink import HardwareEvents
    from devplug.linux.watch import Watcher
else:  # a type checker that saw this would accept any name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(f"{__name__}.{_HOMES.get(name, name)}")
        return getattr(module, name) if name in _HOMES else module
