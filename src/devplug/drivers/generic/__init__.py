"""Device files and USB devices, chosen in a config file. Replaces generic-device-plugin."""

from devplug.drivers.generic.driver import Generic

__all__ = ["Generic"]
