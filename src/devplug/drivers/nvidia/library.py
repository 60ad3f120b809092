"""Opens NVML, or says why it cannot. nvidia-ml-py is an extra, so it is imported only here."""

import contextlib
import ctypes
import os
from pathlib import Path
from typing import Any

from devplug import Refusal
from devplug.drivers.nvidia.schema import Flags

Nvml = Any  # the module pynvml, which has no types

_DIRECTORIES = ("usr/lib64", "usr/lib/*-linux-gnu", "lib64", "lib/*-linux-gnu")


def open_nvml(flags: Flags, root: Path) -> Nvml:
    """Each call needs its `nvmlShutdown`."""
    try:
        import pynvml
    except ImportError:
        raise Refusal(
            "the NVIDIA driver needs the extra 'nvidia'; in devplug's source, run: "
            "pip install '.[nvidia]'"
        ) from None
    _preload(flags)
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if os.path.exists(root / "etc/nv_tegra_release"):
            raise Refusal("this is a Tegra system, and Tegra is not supported") from None
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            raise Refusal(
                "cannot load libnvidia-ml.so.1; install the NVIDIA driver, and in a pod use the "
                "NVIDIA container runtime or mount the driver's root at "
                f"{flags.plugin.container_driver_root}"
            ) from None
        raise Refusal(f"NVML does not start: {error}; check nvidia-smi on the host") from None
    return pynvml


def _preload(flags: Flags) -> None:
    """The loader then finds it by name. A driver that lives in a container has its own root."""
    for top in {flags.plugin.container_driver_root, flags.nvidia_driver_root} - {"/", ""}:
        for directory in _DIRECTORIES:
            for path in Path(top).glob(f"{directory}/libnvidia-ml.so.1"):
                with contextlib.suppress(OSError):
                    ctypes.CDLL(str(path))
                    return
