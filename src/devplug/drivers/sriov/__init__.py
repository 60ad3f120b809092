"""VFs, subfunctions and other PCI devices. Replaces the SR-IOV network device plugin."""

from devplug.drivers.sriov.driver import Sriov

__all__ = ["Sriov"]
