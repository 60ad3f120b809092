"""Hand a machine's hardware to containers. Subclass `Plugin`, then `serve` it."""

from devplug.model.allocations import Allocation, Owner, Request
from devplug.model.devices import Device, Pool, Skipped
from devplug.model.edits import DeviceNode, Edits, Mount, Volume

__version__ = "0.1.0"
