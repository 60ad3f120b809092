"""NVIDIA GPUs, MIG slices and time-slicing. Replaces NVIDIA's device plugin."""

from devplug.drivers.nvidia.driver import Nvidia

__all__ = ["Nvidia"]
