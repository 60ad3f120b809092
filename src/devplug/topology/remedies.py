"""Small changes that would get a refused pod admitted. Each is tried on the model."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple, get_args

from devplug.topology.admission import judge
from devplug.topology.budget import Budget, TooComplex
from devplug.topology.values import CPU, Container, Node, Policy, Unit, pod_request

RESERVED = "reserved"  # the owner of CPUs that the kubelet keeps for the system

_MAX_TRIALS = 200  # for each kind of remedy


class Remedy(NamedTuple):
    kind: str  # request, scope, policy or free
    text: str


def remedies(node: Node, pod: Sequence[Container]) -> list[Remedy]:
    return [
        *_other_requests(_Trials(node, pod)),
        *_settings(_Trials(node, pod)),
        *_freeing(_Trials(node, pod)),
    ]


class _Trials:
    def __init__(self, node: Node, pod: Sequence[Container]) -> None:
        self.node, self.pod = node, pod
        self.wanted = [resource for resource in pod_request(pod) if resource in node.resources]
        size = sum(len(node.resources[resource]) for resource in self.wanted) * len(pod)
        self._budget = Budget()  # for all trials together
        self.left = max(8, min(_MAX_TRIALS, 500_000 // (size + 1)))

    def admits(self, node: Node, pod: Sequence[Container]) -> bool:
        """For certain. Once the trials are used up, nothing does."""
        self.left -= 1
        try:
            verdict = judge(node, pod, self._budget) if self.left >= 0 else None
        except TooComplex:
            self.left = 0
            return False
        return bool(verdict and verdict.admit and not verdict.may_vary)


def _other_requests(trials: _Trials) -> Iterator[Remedy]:
    for resource in trials.wanted:
        askers = [one for one in trials.pod if resource in one.limits]
        alone = [remedy for one in askers for remedy in _resized(trials, resource, [one])]
        yield from alone
        if not alone and askers[1:]:
            yield from _resized(trials, resource, askers)


def _resized(trials: _Trials, resource: str, askers: list[Container]) -> Iterator[Remedy]:
    """The nearest smaller count that is admitted. Where the policy wants every resource on the
    same nodes, a larger one can do it too."""

    def admits(count: int) -> bool:
        def resized(container: Container) -> Container:
            new = min(count, container.limits[resource]) if askers[1:] else count
            limits = {**container.limits, resource: new}
            return dataclasses.replace(
                container, limits={k: n for k, n in limits.items() if count or k != resource}
            )

        pod = [resized(one) if one in askers else one for one in trials.pod]
        # A pod without devices is admitted, and that helps no one.
        useful = resource == CPU or pod_request(pod).keys() & trials.wanted
        return bool(useful) and trials.admits(trials.node, pod)

    asked = max(one.limits[resource] for one in askers)
    others = pod_request(trials.pod)[resource] - asked
    where = "each container" if askers[1:] else f"container {askers[0].name}"
    counts = _turning_points(trials.node.resources[resource], others)
    smaller = (count for count in reversed(counts) if count < max(asked, 1))
    larger = (count for count in counts if count > asked > 0 and not askers[1:])
    for count in (next(filter(admits, some), None) for some in (smaller, larger)):
        if count == 0 and resource == CPU:
            yield Remedy("request", f"use shared CPUs in {where}: ask for {asked * 1000 - 1}m")
        elif count == 0:
            yield Remedy("request", f"ask for no {resource} in {where}")
        elif count:
            yield Remedy("request", f"ask for {count} of {resource} in {where}, not {asked}")


def _turning_points(units: Sequence[Unit], others: int) -> list[int]:
    """Small counts, and those at which a request just fills some nodes or needs one more."""
    free = [one for one in units if one.healthy and not one.in_use]
    counts = set(range(9))
    for some, beyond in ((free, 0), (units, 0), (units, 1)):
        each = sorted(Counter(one.numa for one in some).values(), reverse=True)
        for total in (*each, *accumulate(each)):
            counts |= {total + beyond, total + beyond - others}
    return sorted(count for count in counts if 0 <= count <= len(free))


def _settings(trials: _Trials) -> Iterator[Remedy]:
    node = trials.node
    other = dataclasses.replace(node, scope="pod" if node.scope == "container" else "container")
    if trials.admits(other, trials.pod):
        yield Remedy("scope", f"set the kubelet's topologyManagerScope to {other.scope}")
    policies = get_args(Policy)
    for policy in reversed(policies[: policies.index(node.policy)]):
        if trials.admits(dataclasses.replace(node, policy=policy), trials.pod):
            yield Remedy("policy", f"set the kubelet's topologyManagerPolicy to {policy}")
            break


def _freeing(trials: _Trials) -> Iterator[Remedy]:
    """Each single step that is enough; failing that, one set of which no step is needless."""
    node = trials.node

    def steps(resource: str, unit: Unit) -> list[str]:
        free = f"end {unit.owner}" if unit.owner else f"free {resource} {unit.id}"
        return [free] * unit.in_use + [f"repair {resource} {unit.id}"] * (not unit.healthy)

    def enough(taken: list[str]) -> bool:
        done = set(taken)
        if trials.left <= 0:
            return False
        resources = {
            resource: [
                Unit(unit.id, unit.numa) if done.issuperset(steps(resource, unit)) else unit
                for unit in node.resources[resource]
            ]
            for resource in trials.wanted
        }
        return trials.admits(dataclasses.replace(node, resources=resources), trials.pod)

    units = ((resource, unit) for resource in trials.wanted for unit in node.resources[resource])
    every = [
        *dict.fromkeys(one for pair in units if pair[1].owner != RESERVED for one in steps(*pair))
    ]
    singles = [one for one in every[: trials.left // 2] if enough([one])]
    yield from (Remedy("free", one) for one in singles[:3])
    if singles or not every or not enough(every):
        return
    chunk = len(every)
    while (
        chunk := chunk // 2
    ) and trials.left > 0:  # halves first, so that many pods take few trials
        for start in reversed(range(0, len(every), chunk)):
            if trials.left > 0 and enough(fewer := every[:start] + every[start + chunk :]):
                every = fewer
    more = f", and {len(every) - 8} more" * (len(every) > 8)
    yield Remedy("free", ", and ".join(every[:8]) + more)
