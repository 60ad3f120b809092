"""Huawei Ascend NPUs. Replaces the vendor's device plugin."""

from devplug.drivers.ascend.driver import Ascend

__all__ = ["Ascend"]
