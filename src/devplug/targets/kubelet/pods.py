"""The ledgers' allocations, tied to the pods that the kubelet's checkpoint names."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from devplug.engine.core import Engine, Holding
from devplug.kubelet.checkpoint import Entry
from devplug.ledger.records import Record
from devplug.linux.cgroups import PodCgroup
from devplug.model.allocations import Owner
from devplug.model.errors import Refusal
from devplug.targets.kubelet.messages import ACCEPTS

log = logging.getLogger("devplug")


@dataclass(eq=False)
class Pod:
    """Allocations that end together. One that no checkpoint has shown is a Pod without a UID."""

    uid: str | None = None
    cgroup: PodCgroup | None = None
    holdings: list[Holding] = field(default_factory=list)
    first_seen: float = field(default_factory=time.monotonic)
    last_active: float = field(default_factory=time.monotonic)  # admitted, or seen running
    ran: bool = False  # its processes have been seen, so their end can be believed
    listed: set[Record] = field(default_factory=set)  # not of init containers, which List omits
    absent_since: float | None = None
    vouched_by: object = None  # the run of the kubelet whose checkpoint last showed it

    @property
    def owner(self) -> Owner | None:
        """With the pod's name, if any of its allocations has learned it."""
        owners = (record.allocation.owner for _, record in self.holdings)
        return max(filter(None, owners), key=lambda owner: owner.name, default=None)

    def holds(self, resource: str, ids: set[str]) -> list[Record]:
        return [
            record
            for _, record in self.holdings
            if record.allocation.resource == resource and not ids.isdisjoint(record.allocation.ids)
        ]

    def is_running(self) -> bool:
        if not (self.cgroup and self.cgroup.has_processes()):
            return False
        self.ran, self.last_active, self.absent_since = True, time.monotonic(), None
        return True

    def shows_its_end(self) -> bool:
        """Its processes were seen, or its cgroup is missing from among the kubelet's own."""
        return self.ran or bool(self.cgroup and self.cgroup.in_sight() and not self.cgroup.exists())

    def is_in(self, entries: list[Entry]) -> bool:
        return any(entry.pod == self.uid for entry in entries)

    def shares_with(self, other: "Pod") -> bool:
        held = (record.allocation for _, record in self.holdings)
        return other is not self and any(other.holds(one.resource, {*one.ids}) for one in held)


class Holdings:
    def __init__(self, engine: Engine, kubelet: Callable[[], object]) -> None:
        self._engine, self._kubelet = engine, kubelet
        self._pods: dict[object, Pod] = {}

    def pods(self, entries: list[Entry] | None) -> list[Pod]:
        """Every pod with an allocation, after learning what the checkpoint has to tell."""
        try:
            self._match(entries or [])
            self._engine.services.problems.clear(self)
        except Refusal as error:
            self._engine.services.problems.report(self, f"cannot record an owner: {error}")
            raise
        grouped: dict[object, list[Holding]] = {}
        for holding in self._all():
            if holding.record.state == "held":
                owner = holding.record.allocation.owner
                grouped.setdefault(owner.id if owner else holding.record, []).append(holding)
        self._pods = {key: self._pods.get(key) or self._new(key) for key in grouped}
        kubelet, recorded = self._kubelet(), {entry.pod for entry in entries or ()}
        for key, pod in self._pods.items():
            pod.holdings = grouped[key]
            if pod.uid in recorded:
                pod.vouched_by = kubelet or "one that has stopped"
                _withhold_superseded(pod)
        return list(self._pods.values())

    def has_left(self, pod: Pod, fresh: list[Entry] | None) -> bool:
        """Whether a checkpoint alone shows that the kubelet has let the pod go."""
        if pod.uid is None:  # the kubelet writes each container down before it goes on
            return fresh is not None
        # A kubelet that never showed the pod may have started with a damaged checkpoint.
        believed = pod.shows_its_end() or pod.vouched_by in (None, self._kubelet())
        return fresh is not None and believed and not pod.is_in(fresh)

    def end(self, gone: list[Pod]) -> None:
        """Should two pods have come to hold one device, its release waits for both."""
        staying = [pod for pod in self._pods.values() if pod.uid and pod not in gone]
        for pod in gone:
            if not any(map(pod.shares_with, staying)):
                for allocator, record in pod.holdings:
                    allocator.end(record)

    def _new(self, key: object) -> Pod:
        return (
            Pod(key, PodCgroup(self._engine.services.root, key)) if isinstance(key, str) else Pod()
        )

    def _all(self) -> list[Holding]:
        return [
            Holding(runner.allocator, record)
            for runner in self._engine.runners.values()
            if runner.inventory is not None
            for record in runner.allocator.ledger.records()
        ]

    def _match(self, entries: list[Entry]) -> None:
        """Give each entry that is new to the newest ownerless allocation of exactly its IDs."""
        claimed = set()
        waiting: dict[tuple[str, frozenset[str]], list[Holding]] = {}
        for holding in self._all():
            allocation = holding.record.allocation
            key = allocation.resource, frozenset(allocation.ids)
            if allocation.owner:
                claimed.add(Entry(allocation.owner.id, allocation.owner.container, *key))
            elif holding.record.state == "held":
                waiting.setdefault(key, []).append(holding)
        for entry in entries:
            runner = self._engine.resources.get(entry.resource)
            if entry in claimed or not (entry.ids and runner and runner.allocator.ledger.durable):
                continue
            owner = Owner(kind="pod", id=entry.pod, container=entry.container)
            if queue := waiting.get((entry.resource, entry.ids)):
                allocator, record = queue.pop()
                allocator.ledger.amend(record, owner=owner)
            else:  # made by the plugin that devplug replaced, or before the state was lost
                log.info("adopting %s %s of %s", entry.resource, " ".join(entry.ids), owner)
                runner.allocator.adopt(entry.resource, sorted(entry.ids), ACCEPTS, owner)


def _withhold_superseded(pod: Pod) -> None:
    """The kubelet counts a container's earlier devices as free once it has given it others.

    That happens when a static pod returns under its UID, or after a lost checkpoint, when the
    container may still be using them. So they are kept from other pods until this one ends.
    """
    newest = {
        (record.allocation.owner.container, record.allocation.resource): record
        for _, record in pod.holdings
        if record.allocation.owner
    }
    for allocator, record in pod.holdings:
        if record not in newest.values() and not record.trouble:
            allocator.withhold(record, f"{pod.owner} was given other devices and may use both")
