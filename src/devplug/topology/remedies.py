"""Small changes that would get a refused pod admitted. Each is tried on the model."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

from devplug.topology.admission import admit
from devplug.topology.budget import TooComplex
from devplug.topology.values import Container, Node, Policy, Unit, pod_request

RESERVED = "reserved"  # the owner of CPUs that the kubelet keeps for the system

_MAX_TRIALS = 200  # for each kind of remedy


class Remedy(NamedTuple):
    kind: str  # request, scope, policy or free
    text: str


def remedies(node: Node, pod: Sequence[Container]) -> list[Remedy]:
    return [
        *_smaller_requests(_Trials(node, pod)),
        *_settings(_Trials(node, pod)),
        *_freeing(_Trials(node, pod)),
    ]


class _Trials:
    def __init__(self, node: Node, pod: Sequence[Container]) -> None:
        self.node, self.pod = node, pod
        self.wanted = [resource for resource in pod_request(pod) if resource in node.resources]
        size = sum(len(node.resources[resource]) for resource in self.wanted) * len(pod)
        self.left = max(8, min(_MAX_TRIALS, 500_000 // (size + 1)))

    def admits(self, node: Node, pod: Sequence[Container]) -> bool:
        """For certain. Once the trials are used up, nothing does."""
        self.left -= 1
        try:
            return self.left >= 0 and (verdict := admit(node, pod)).admit and not verdict.may_vary
        except TooComplex:
            self.left -= _MAX_TRIALS // 2
            return False


def _smaller_requests(trials: _Trials) -> Iterator[Remedy]:
    for resource in trials.wanted:
        askers = [one for one in trials.pod if resource in one.limits]
        alone = [remedy for one in askers if (remedy := _cap(trials, resource, [one]))]
        yield from alone
        if not alone and askers[1:] and (together := _cap(trials, resource, askers)):
            yield together


def _cap(trials: _Trials, resource: str, askers: list[Container]) -> Remedy | None:
    def capped(container: Container, most: int) -> Container:
        limits = dict(container.limits) | {resource: min(most, container.limits[resource])}
        kept = {name: count for name, count in limits.items() if most or name != resource}
        return dataclasses.replace(container, limits=kept)

    asked = max(one.limits[resource] for one in askers)
    free = sum(one.healthy and not one.in_use for one in trials.node.resources[resource])
    where = "each container" if askers[1:] else f"container {askers[0].name}"
    for most in range(max(min(asked - 1, free), 0), -1, -1):
        pod = [capped(one, most) if one in askers else one for one in trials.pod]
        if not pod_request(pod).keys() & trials.wanted:
            break  # a pod that asks for nothing is admitted, and that helps no one
        if trials.admits(trials.node, pod):
            if not most:
                return Remedy("request", f"ask for no {resource} in {where}")
            return Remedy("request", f"ask for {most} of {resource} in {where}, not {asked}")
        if trials.left <= 0:
            break
    return None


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
