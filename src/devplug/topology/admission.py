"""A pod's way through the kubelet: hints, merge and picking, container by container."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from devplug.topology.budget import Budget, TooComplex
from devplug.topology.causes import misalignment
from devplug.topology.demand import Demand
from devplug.topology.masks import mask_of, nodes_of, subsets
from devplug.topology.merging import NO_AFFINITY, kubelet_steps, merge_demands
from devplug.topology.resource_state import Choice, ResourceState, Unavailable
from devplug.topology.values import CPU, Container, Hint, Node, pod_request

MISALIGNED, UNAVAILABLE = "TopologyAffinityError", "UnexpectedAdmissionError"
MAX_PARTS = 400  # each is a level of recursion

States = Mapping[str, ResourceState]
Picker = Callable[[Container, ResourceState, Choice], Iterator[list[str]]]


@dataclass(frozen=True)
class Placement:
    """A container's merged hint, and IDs that it could get; the kubelet picks among like ones."""

    name: str
    numa: Sequence[int] | None
    preferred: bool
    ids: Mapping[str, Sequence[str]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """`reason` is the kubelet's, and `cause` says why. `containers` ends with the one that failed.

    With `may_vary`, the kubelet's random picks decide (or there were too many to rule that out).
    `kubelet_steps` is how many masks and combinations the real kubelet visits.
    """

    admit: bool
    containers: Sequence[Placement]
    reason: str | None = None
    cause: str = ""
    may_vary: bool = False
    kubelet_steps: int = 0


def hints(node: Node, containers: Sequence[Container]) -> dict[str, list[Hint] | None]:
    """Each resource's hints for a pod of these containers, or for just one. None is no preference,
    and an empty list is impossible. Listing takes 2^n steps, which `admit` never needs."""
    budget = Budget()
    demands = _demands(_states(node, containers), containers, budget)
    return {resource: _listed(one) if one else None for resource, one in demands.items()}


def admit(node: Node, containers: Sequence[Container]) -> Verdict:
    """What the kubelet does with a pod. Init containers and sidecars come first, in their order.

    A resource that the node lacks is passed over, as in the kubelet. Raises TooComplex.
    """
    return judge(node, containers, Budget())


def judge(node: Node, containers: Sequence[Container], budget: Budget) -> Verdict:
    verdicts = walk(node, containers, _every_pick(node, containers), budget)
    first = next(verdicts)
    try:
        other = next((one for one in verdicts if one.admit != first.admit), None)
    except TooComplex:
        other = first
    if other is None:
        return first
    return dataclasses.replace(other if first.admit else first, may_vary=True)


def walk(
    node: Node, containers: Sequence[Container], picker: Picker, budget: Budget | None = None
) -> Iterator[Verdict]:
    """One verdict for each way in which `picker` lets the picks fall."""
    if sum(1 + len(one.limits) for one in containers) > MAX_PARTS:
        raise TooComplex(f"the pod has more than {MAX_PARTS} containers and limits in all")
    ordered = sorted(containers, key=lambda container: container.kind == "app")
    return _Walk(node, ordered, picker, budget or Budget()).verdicts()


class _Walk:
    def __init__(
        self, node: Node, containers: Sequence[Container], picker: Picker, budget: Budget
    ) -> None:
        self._node, self._containers, self._picker = node, containers, picker
        self._budget = budget
        self._pod_hint: Hint | None = None
        self._varied = False  # the first way through is free, however many devices there are

    def verdicts(self) -> Iterator[Verdict]:
        states, steps = _states(self._node, self._containers), 0
        if self._node.scope == "pod":
            self._pod_hint, cause, steps = self._merge(states, self._containers)
            if cause:
                placed = [_placement(one, self._pod_hint) for one in self._containers]
                yield _refusal(placed, MISALIGNED, f"for the whole pod, {cause}", steps)
                return
        yield from self._from(states, [], steps)

    def _from(self, states: States, placed: list[Placement], steps: int) -> Iterator[Verdict]:
        if len(placed) == len(self._containers):
            yield Verdict(admit=True, containers=tuple(placed), kubelet_steps=steps)
            return
        container = self._containers[len(placed)]
        self._budget.spend(
            200 + 10 * sum(len(state.units) for state in states.values()) * self._varied
        )
        hint, cause, more = (
            (self._pod_hint, "", 0) if self._pod_hint else self._merge(states, [container])
        )
        steps, reason = steps + more, MISALIGNED
        if not cause:
            try:
                for after, ids in self._picks(states, container, hint, list(container.limits)):
                    yield from self._from(after, [*placed, _placement(container, hint, ids)], steps)
                    self._varied = True
                return
            except Unavailable as error:
                cause, reason = str(error), UNAVAILABLE
        where = f"for container {container.name}, " * (len(self._containers) > 1)
        yield _refusal([*placed, _placement(container, hint)], reason, where + cause, steps)

    def _picks(
        self, states: States, container: Container, hint: Hint, resources: list[str]
    ) -> Iterator[tuple[States, dict[str, list[str]]]]:
        if not (resources := [one for one in resources if one in states]):
            yield states, {}
            return
        resource, affinity = resources[0], None if hint.numa is None else mask_of(hint.numa)
        state, held = states[resource], set(container.held.get(resource, ()))
        choice = state.choose(container.limits[resource], held, affinity)
        for ids in self._picker(container, state, choice):
            changed = {**states, resource: state.after(container, ids)}
            for after, more in self._picks(changed, container, hint, resources[1:]):
                yield after, {resource: ids} | more

    def _merge(self, states: States, containers: Sequence[Container]) -> tuple[Hint, str, int]:
        """The best hint, why the policy refuses it, and the real kubelet's work."""
        node = self._node
        if node.policy == "none":
            return NO_AFFINITY, "", 0
        demands = [one for one in _demands(states, containers, self._budget).values() if one]
        hint = merge_demands(node, demands, self._budget)
        accepted = hint.preferred or node.policy == "best-effort"
        return hint, "" if accepted else misalignment(node, demands), kubelet_steps(node, demands)


def _every_pick(node: Node, containers: Sequence[Container]) -> Picker:
    """Which devices are picked can matter only to a later container's own hints."""
    strict = node.policy in ("restricted", "single-numa-node") and node.scope == "container"
    ordered = sorted(containers, key=lambda container: container.kind == "app")
    last = {resource: one for one in ordered for resource in one.limits}

    def picker(container: Container, state: ResourceState, choice: Choice) -> Iterator[list[str]]:
        matters = strict and last[state.resource] is not container
        return choice.outcomes(state.masks) if matters else iter([choice.settle()])

    return picker


def _states(node: Node, containers: Sequence[Container]) -> States:
    wanted = (resource for resource in pod_request(containers) if resource in node.resources)
    return {
        resource: ResourceState.of(node, resource, _held(containers, resource))
        for resource in wanted
    }


def _held(containers: Sequence[Container], resource: str) -> set[str]:
    return {key for container in containers for key in container.held.get(resource, ())}


def _demands(
    states: States, containers: Sequence[Container], budget: Budget
) -> dict[str, Demand | None]:
    demands = {}
    for resource, count in pod_request(containers).items():
        if state := states.get(resource):
            held = _held(containers, resource)
            holders = (one for one in containers if one.held.get(CPU))
            intact = all(len(one.held[CPU]) == one.limits.get(CPU) for one in holders)
            if resource == CPU and intact and len(held) != count:  # some containers have theirs
                reusable = (*state.reusable, *sorted(held & state.units.keys()))
                state, held = dataclasses.replace(state, reusable=reusable), set()
            demands[resource] = state.demand(count, held, budget)
    return demands


def _listed(demand: Demand) -> list[Hint]:
    demand.budget.spend(20 << demand.universe.bit_count())
    masks = filter(demand.fits, subsets(demand.universe)) if demand.possible else ()
    return [Hint(nodes_of(mask), demand.prefers(mask)) for mask in masks]


def _placement(
    container: Container, hint: Hint, ids: Mapping[str, list[str]] | None = None
) -> Placement:
    return Placement(container.name, hint.numa, hint.preferred, ids or {})


def _refusal(placed: list[Placement], reason: str, cause: str, steps: int) -> Verdict:
    return Verdict(
        admit=False, containers=tuple(placed), reason=reason, cause=cause, kubelet_steps=steps
    )
