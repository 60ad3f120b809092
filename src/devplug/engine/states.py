"""The life of an allocation. An event that the table lacks for a state changes nothing."""

from typing import Literal

from devplug.ledger.records import State

Event = Literal["allocated", "withdrawn", "ended", "lapsed", "returned", "released"]

TRANSITIONS: dict[tuple[State, Event], State] = {
    ("preparing", "allocated"): "held",  # every `allocate` of its lease has returned
    ("preparing", "withdrawn"): "released",  # its lease failed before its own `allocate` began
    ("preparing", "ended"): "releasing",  # its lease failed later, or the daemon died
    ("held", "ended"): "releasing",  # its owner is gone
    ("held", "lapsed"): "lapsed",  # its pod is gone, but the kubelet still lists it (no ledger)
    ("lapsed", "returned"): "held",  # the kubelet has started that pod, as after a reboot
    ("lapsed", "ended"): "releasing",
    ("releasing", "released"): "released",  # `release` has succeeded
}
