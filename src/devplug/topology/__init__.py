"""The kubelet's NUMA decisions: the same answers, without its cross product. Pure.

Devices and the static CPU policy are modelled. The memory manager is not.
"""

from devplug.topology.admission import Placement, Verdict, admit, hints
from devplug.topology.budget import TooComplex
from devplug.topology.merging import merge
from devplug.topology.values import Container, Hint, Node, Unit

__all__ = [
    "Container",
    "Hint",
    "Node",
    "Placement",
    "TooComplex",
    "Unit",
    "Verdict",
    "admit",
    "hints",
    "merge",
]
