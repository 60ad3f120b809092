"""One resource while a pod is admitted: the hints that it gives, and how units are picked."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple, Self

from devplug.topology.budget import Budget
from devplug.topology.demand import Demand
from devplug.topology.masks import mask_of
from devplug.topology.values import CPU, Container, Node, Unit


class Unavailable(Exception):
    """What the kubelet reports as UnexpectedAdmissionError."""


class Choice(NamedTuple):
    """`taken`, and `needed` more from the tiers in turn; within a tier, at random."""

    taken: list[str]
    tiers: list[list[str]]
    needed: int
    asks_plugin: bool = False

    @property
    def available(self) -> list[str]:
        return [*self.taken, *(key for tier in self.tiers for key in tier)]

    def settle(self, preferred: Set[str] = frozenset()) -> list[str]:
        rest = sorted(self.available[len(self.taken) :], key=lambda key: key not in preferred)
        return self.taken + rest[: self.needed]

    def outcomes(self, masks: Mapping[str, int]) -> Iterator[list[str]]:
        """One for each result that differs in its units' nodes; `settle()` comes first."""
        taken, needed = self.taken, self.needed
        for tier in self.tiers:
            if needed < len(tier):
                alike: dict[int, list[str]] = {}
                for key in tier:
                    alike.setdefault(masks[key], []).append(key)
                yield from (taken + more for more in _shares(list(alike.values()), needed))
                return
            taken, needed = taken + tier, needed - len(tier)
        yield taken


def _shares(groups: list[list[str]], needed: int) -> Iterator[list[str]]:
    if not needed:
        yield []
        return
    for index, group in enumerate(groups):
        elsewhere = sum(map(len, groups[index + 1 :]))
        for count in range(min(needed, len(group)), max(needed - elsewhere, 1) - 1, -1):
            yield from (
                group[:count] + rest for rest in _shares(groups[index + 1 :], needed - count)
            )


@dataclass(frozen=True)
class ResourceState:
    resource: str
    node: Node
    units: Mapping[str, Unit]
    masks: Mapping[str, int]
    free: tuple[str, ...]
    reusable: tuple[str, ...] = ()  # an init container's, for the containers after it

    @classmethod
    def of(cls, node: Node, resource: str, held: Set[str] = frozenset()) -> Self:
        units = {unit.id: unit for unit in node.resources[resource]}
        masks = {key: mask_of(unit.numa or ()) for key, unit in units.items()}
        free = (key for key, one in units.items() if one.healthy and not one.in_use)
        return cls(resource, node, units, masks, tuple(key for key in free if key not in held))

    @property
    def has_topology(self) -> bool:
        return any(unit.numa for unit in self.units.values())

    def demand(self, count: int, held: Set[str], budget: Budget) -> Demand | None:
        """None for no preference."""
        if not self.has_topology or (self.resource == CPU and not count):
            return None
        known, universe = Counter(self.masks.values()), mask_of(self.node.numa_nodes)
        if self.resource == CPU or self.node.device_nodes_only:
            universe &= mask_of(node for unit in self.units.values() for node in unit.numa or ())
        # A reusable device without a topology is not counted; one with an empty one rules all out.
        reusable = (
            [] if held else [key for key in self.reusable if self.units[key].numa is not None]
        )
        usable: Iterable[str] = held or [*self.free, *reusable]
        return Demand(
            resource=self.resource,
            count=count,
            universe=universe,
            known=known,
            usable=Counter(self.masks.get(key, 0) for key in usable),
            reusable=frozenset(self.masks[key] for key in reusable),
            shortage=self._shortage(count, held),
            sockets={bit: socket for bit, socket in self._sockets().items() if bit & universe},
            budget=budget,
        )

    def choose(self, count: int, held: Set[str], affinity: int | None) -> Choice:
        if self.resource == CPU:
            return self._choose_cpus(count, held, affinity)
        if held and not all(key in self.units and self.units[key].healthy for key in held):
            raise Unavailable(f"it holds a device of {self.resource} that is no longer healthy")
        if problem := self._shortage(count, held):
            raise Unavailable(problem)
        if not any(unit.healthy for unit in self.units.values()):
            raise Unavailable(
                f"{self.resource} has no healthy device, which fails even a limit of 0"
            )
        if held or len(self.reusable) >= count:
            return Choice(sorted(held), [list(self.reusable)], count - len(held))
        taken, needed = list(self.reusable), count - len(self.reusable)
        if affinity is None or not self.has_topology:
            return Choice(taken, [list(self.free)], needed, asks_plugin=True)
        aligned = [key for key in self.free if self.masks[key] & affinity]
        if needed < len(aligned):
            return Choice(taken, [aligned], needed, asks_plugin=True)
        rest = [key for key in self.free if not self.masks[key] & affinity]
        tiers = [
            [key for key in rest if bool(self.masks[key]) == placed] for placed in (True, False)
        ]
        return Choice(taken + aligned, tiers, needed - len(aligned), needed > len(aligned))

    def after(self, container: Container, ids: Sequence[str]) -> Self:
        given = set(ids)
        reusable = [key for key in self.reusable if key not in given]
        reusable += [key for key in ids if key in self.units and container.kind == "init"]
        free = tuple(key for key in self.free if key not in given)
        return dataclasses.replace(self, free=free, reusable=tuple(reusable))

    def _choose_cpus(self, count: int, held: Set[str], affinity: int | None) -> Choice:
        if held:
            return Choice(sorted(held), [], 0)
        if problem := self._shortage(count, held):
            raise Unavailable(problem)
        mask, sockets = -1 if affinity is None else affinity, self._sockets()
        spanned = {socket for bit, socket in sockets.items() if bit & mask}
        mask |= sum(bit for bit, socket in sockets.items() if socket in spanned)
        by_node: dict[int, list[str]] = {}
        for key in (*self.reusable, *self.free):
            by_node.setdefault(self.masks[key], []).append(key)
        sizes, ids = Counter(self.masks.values()), list[str]()
        # As the kubelet packs them: idle nodes whole where they fit, then the fullest nodes first.
        for aligned in (True, False):
            nodes = [bit for bit in by_node if bool(bit & mask) == aligned]
            nodes.sort(key=lambda bit: (len(by_node[bit]), bit))
            for bit in nodes:
                if len(by_node[bit]) == sizes[bit] <= count - len(ids):
                    ids += by_node.pop(bit)
            ids += (key for bit in nodes for key in by_node.get(bit, ()))
        return Choice(ids[:count], [], 0)

    def _sockets(self) -> dict[int, int]:
        sockets = self.node.sockets if self.resource == CPU else None
        return {
            1 << node: one for node, one in zip(self.node.numa_nodes, sockets or (), strict=False)
        }

    def _shortage(self, count: int, held: Set[str]) -> str:
        if held:
            changed = f"it holds {len(held)} of {self.resource}, and now asks for {count}"
            return "" if len(held) == count else changed
        if count <= (available := len(self.free) + len(self.reusable)):
            return ""
        sick = sum(not unit.healthy for unit in self.units.values())
        others = {"in use": len(self.units) - sick - available, "unhealthy": sick}
        detail = ", ".join(f"{number} {state}" for state, number in others.items() if number > 0)
        shortfall = f"{count} of {self.resource} requested, and {available} available"
        if sick == len(self.units):
            return f"{shortfall}: none is healthy, so its plugin may be down"
        return f"{shortfall} ({detail})" if detail else shortfall
