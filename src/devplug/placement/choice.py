"""The question that a policy answers."""

from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from devplug.model.devices import Device, Pool


class Choice(NamedTuple):
    """Pick `wanted` (1 or more) of the `candidates`, to join the devices already `chosen`.

    Candidates are in pool order, and none is among the chosen. `available` has every ID that no
    other request holds.
    """

    pool: Pool
    available: Set[str]
    chosen: Sequence[Device]
    candidates: Sequence[Device]
    wanted: int


Policy = Callable[[Choice], Sequence[Device]]


def in_pool_order(choice: Choice) -> Sequence[Device]:
    return choice.candidates[: choice.wanted]
