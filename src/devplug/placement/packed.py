"""The "packed" policy: as few parents as possible, and of those the tightest fit."""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate

from devplug.model.devices import Device
from devplug.placement.addresses import in_address_order
from devplug.placement.choice import Choice


def packed(choice: Choice) -> list[Device]:
    groups: dict[str | None, list[Device]] = defaultdict(list)
    for device in choice.candidates:
        groups[device.parent].append(device)

    # Parents that the request already has cost nothing. Small ones go first, to spare the large.
    begun = {device.parent for device in choice.chosen}
    taken: list[list[Device]] = []
    wanted = choice.wanted
    for group in sorted([groups.pop(each) for each in list(groups) if each in begun], key=len):
        if wanted > 0:
            taken.append(group)
            wanted -= len(group)
    if wanted > 0:
        taken += _fewest(sorted(groups.values(), key=len, reverse=True), wanted)

    # Only the last group is split.
    whole = [device for group in taken[:-1] for device in group]
    return (in_address_order(whole) + in_address_order(taken[-1]))[: choice.wanted]


def _fewest(groups: list[list[Device]], wanted: int) -> list[list[Device]]:
    """Pick from `groups`, which run from large to small."""
    sizes = list(map(len, groups))
    totals = list(accumulate(sizes))
    needed = bisect_left(totals, wanted) + 1
    slack = totals[needed - 1] - wanted
    if not slack:
        return groups[:needed]
    # Among groups of one size, those earliest in the pool are used.
    by_size: dict[int, list[list[Device]]] = defaultdict(list)
    for group in reversed(groups):
        by_size[len(group)].append(group)
    return [by_size[size].pop() for size in _tighten(sizes, needed, slack)]


def _tighten(sizes: list[int], needed: int, slack: int) -> list[int]:
    """Swap some of the first `needed` sizes for later ones, to shed as much `slack` as possible.

    This is a subset sum. The reachable states are the bits of one integer, so that a shift
    advances them all: the row counts groups brought in less groups dropped, and the column is
    the slack shed, each group being measured against the smallest of the first `needed`.
    """
    width = 2 * (slack + 1)  # twice the valid columns, so that overshooting never wraps a row
    row = (1 << (slack + 1)) - 1
    valid = sum(row << (width * swaps) for swaps in range(min(needed, slack) + 1))
    pivot = sizes[needed - 1]

    steps: list[int | None] = [None] * len(sizes)
    reachable = [1] * (len(sizes) + 1)  # by moving only the groups from this index on
    states = 1
    for index in reversed(range(len(sizes))):
        if (shed := abs(sizes[index] - pivot)) <= slack:
            if index < needed:
                steps[index] = shed - width
                states |= (states >> (width - shed)) & valid
            else:
                steps[index] = shed + width
                states |= (states << (width + shed)) & valid
        reachable[index] = states

    # Retrace the best balanced state, doing without each large group wherever that is possible.
    state = (states & row).bit_length() - 1
    kept = []
    for index, step in enumerate(steps):
        later = reachable[index + 1]
        if index < needed:
            if step is not None and (later >> (state - step)) & 1:
                state -= step
            else:
                kept.append(sizes[index])
        elif step is not None and not (later >> state) & 1:
            state -= step
            kept.append(sizes[index])
    return kept
