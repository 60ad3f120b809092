"""Why hints do not agree, in a sentence."""

from collections.abc import Iterable, Sequence
from itertools import islice

from devplug.topology.demand import Demand
from devplug.topology.masks import bits, nodes_of
from devplug.topology.values import Node


def misalignment(node: Node, demands: Sequence[Demand]) -> str:
    for demand in demands:
        if cause := _alone(node, demand):
            return cause
    parts = [f"{_ask(one)} on {_choices(one.preferred())}{_pinned(one)}" for one in demands]
    if len({one.width for one in demands}) > 1:
        widths = _join([f"{_ask(one)} {_take(one)} {_nodes(one.width)}" for one in demands], "but")
        return (
            f"{widths}, and the policy wants the same nodes for each; an idle node would refuse too"
        )
    return f"there is room for {_join(parts, 'and for')}, and no choice suits them all"


def _alone(node: Node, demand: Demand) -> str:
    """Why this resource has no acceptable hint, whatever the others say."""
    ask, s = _ask(demand), "s" * (demand.count == 1)
    if demand.shortage:
        return demand.shortage
    if (placed := demand.holds(demand.usable, demand.universe)) < demand.count:
        return f"{ask} requested, and only {placed} of those available report a known NUMA node"
    if not demand.possible:
        return f"an init container's {demand.resource} is on no known NUMA node"
    if node.policy == "single-numa-node" and demand.width > 1:
        most = max(demand.holds(demand.known, one) for one in bits(demand.carriers))
        return f"{ask} need {_nodes(demand.width)}, since no node has more than {most}"
    if any(demand.preferred()):
        return ""
    idle = list(islice(demand.idle_masks(demand.width), 5))
    free = [demand.holds(demand.usable, mask) for mask in idle]
    if max(free) >= demand.count:
        inherited = _choices(sorted(demand.reusable), "and")
        return f"{ask} must take over an init container's on {inherited}, and cannot all stay there"
    one = len(idle) == demand.width == 1
    return (
        f"{ask} fit{s} on {_nodes(demand.width)} only on {_choices(idle)}, which "
        f"{'has' if one else 'have'} {_join([*map(str, free[:4])], 'and')} free"
    )


def _pinned(demand: Demand) -> str:
    return " (where an init container had some)" * bool(demand.reusable)


def _ask(demand: Demand) -> str:
    if not demand.count:
        return f"0 of {demand.resource} (a limit of 0 counts too)"
    return f"{demand.count} of {demand.resource}"


def _take(demand: Demand) -> str:
    return "takes" if demand.count == 1 else "take"


def _nodes(count: int) -> str:
    return "one node" if count == 1 else f"{count} nodes"


def _choices(masks: Iterable[int], word: str = "or") -> str:
    first = list(islice(masks, 5))
    names = ["+".join(map(str, nodes_of(mask))) for mask in first[:4]] + ["others"] * (
        len(first) > 4
    )
    return f"node{'s' * (first[0].bit_count() > 1)} {_join(names, word)}"


def _join(parts: list[str], word: str) -> str:
    return f"{', '.join(parts[:-1])} {word} {parts[-1]}" if parts[1:] else parts[0]
