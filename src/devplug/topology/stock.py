"""The names by which `testing/admission.py` imports `resource_state`."""

from devplug.topology.resource_state import Choice
from devplug.topology.resource_state import ResourceState as Stock

__all__ = ["Choice", "Stock"]
