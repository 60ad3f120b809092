"""Finds out who owns an allocation and when that pod is gone; the kubelet says neither.

A pod is gone when all of these hold, and have held for a grace time:
- it has no process (List drops a force-deleted pod while its container still runs);
- List does not name it (or its processes were seen to end), on a kubelet that has settled;
- a checkpoint written after that List lacks it (List omits init containers, and is empty until
  a restarted kubelet has heard from the API server).

Nothing is released for a plugin without a ledger, so its pods are judged without a List.
"""

import asyncio
import dataclasses
import logging
import time

from devplug.engine.core import Engine
from devplug.engine.tasks import woken
from devplug.kubelet.checkpoint import Checkpoint, Entry
from devplug.kubelet.podresources import Listing, PodName, PodResources
from devplug.kubelet.timeouts import Timeouts
from devplug.linux.cgroups import PodCgroup
from devplug.targets.kubelet.pods import Pod, PodIndex

log = logging.getLogger("devplug")


class OwnerTracker:
    def __init__(
        self,
        engine: Engine,
        index: PodIndex,
        checkpoint: Checkpoint,
        pod_resources: PodResources,
        timeouts: Timeouts,
    ) -> None:
        self._engine, self._index, self._checkpoint = engine, index, checkpoint
        self._pod_resources, self._timeouts = pod_resources, timeouts
        self._wake = asyncio.Event()
        self._pause: float | None = None
        self._listed_at = float("-inf")

    def wake(self) -> None:
        if self._pause != self._timeouts.tick:  # otherwise the next look is near
            self._wake.set()

    async def run(self) -> None:
        while True:
            await woken(self._wake, self._pause)
            self._pause = None
            self._pause = await self._look()

    async def _look(self) -> float | None:
        """When to look again."""
        entries, contested = self._checkpoint.read(), self._engine.is_contested()
        settled, every, pods = self._pod_resources.settled(), self._index.pods(entries), []
        for pod in every:
            if pod.durable or (contested and pod.cgroup and not pod.cgroup.in_sight()):
                pods.append(pod)
            elif settled:
                self._judge_without_list(pod, entries)
        idle = [pod for pod in pods if not pod.is_running()]
        if not settled:
            for pod in pods:
                pod.absent_since = None
        elif self._awaited(pods, idle) and self._pod_resources.safe():
            self._listed_at = time.monotonic()
            listing = await self._pod_resources.list()
            for pod in pods:
                self._name(pod, listing)
            await self._judge(idle, pods, listing)
        elif self._awaits_unserved() and self._pod_resources.safe():
            self._listed_at = time.monotonic()
            await self._pod_resources.list()  # only then does the kubelet drop pods that are gone
            self._index.learn(await self._checkpoint.fresh(self._timeouts.rewrite))
        young = any(time.monotonic() - pod.first_seen < self._timeouts.unrecorded for pod in every)
        if pods or young or (every and contested):
            return self._timeouts.tick
        return self._timeouts.poll if every or (self._index.unserved and contested) else None

    def _judge_without_list(self, pod: Pod, entries: list[Entry] | None) -> None:
        """The kubelet may start a pod again, with no Allocate, while its checkpoint has it."""
        now, leases = time.monotonic(), self._engine.leases
        if pod.is_running():
            leases.lapse(pod.records, lapsed=False)
        elif not pod.ran and now - pod.first_seen < self._timeouts.unrecorded:
            return  # it may be on its way
        elif pod.cgroup is None:
            self._index.end([pod])
            if entries is None:
                self._checkpoint.report_unreadable("devplug cannot tell which pods have devices")
        elif entries is None or pod.is_in(entries):
            leases.lapse(pod.records, lapsed=pod.cgroup.in_sight() and not pod.cgroup.exists())
            pod.absent_since = None
        else:
            pod.absent_since = pod.absent_since or now
            if pod.shows_its_end() or now - pod.absent_since >= self._timeouts.vanished:
                self._index.end([pod])

    def _awaited(self, pods: list[Pod], idle: list[Pod]) -> bool:
        """A List can also harm other plugins' admissions, so make as few as possible."""
        timeouts, now = self._timeouts, time.monotonic()
        waited = now - self._listed_at
        for pod in pods:
            if pod.uid and not self._engine.leases.is_announced(pod.durable):
                return waited >= timeouts.quiet
        in_doubt = any(pod.absent_since or now - pod.last_active < timeouts.poll for pod in idle)
        return bool(idle) and waited >= (timeouts.relist if in_doubt else timeouts.poll)

    def _awaits_unserved(self) -> bool:
        """A pod that has no record holds devices back, and no cgroup will show its end."""
        due = self._index.unserved and time.monotonic() - self._listed_at >= self._timeouts.poll
        blind = due and not PodCgroup(self._engine.services.root, "").in_sight()
        return bool(blind and self._engine.occupancy.has_polled_uses)

    def _name(self, pod: Pod, listing: Listing | None) -> None:
        """Complete the owners from List, and let the plugins know."""
        known, name = pod.owner, None
        if known is None:
            return
        for record in pod.records:
            allocation = record.allocation
            assert allocation.owner
            key = allocation.owner.container, allocation.resource, frozenset(allocation.ids)
            if listing and key in listing.holders:
                pod.listed.add(record)
                name = listing.holders[key]
        if known.name:
            name = PodName(known.namespace, known.name)
        if listing is None and time.monotonic() - pod.first_seen < self._timeouts.unrecorded:
            return
        for record in pod.records:
            owner = record.allocation.owner or known
            if name and not owner.name:
                owner = dataclasses.replace(owner, name=name.name, namespace=name.namespace)
            self._engine.leases.assign([record], owner, announce=record.durable)

    async def _judge(self, idle: list[Pod], pods: list[Pod], listing: Listing | None) -> None:
        missing = [pod for pod in idle if listing and not _is_listed(pod, pods, listing)]
        entries = await self._checkpoint.fresh(self._timeouts.rewrite) if missing else None
        current = self._index.pods(entries)  # an ownerless allocation may have found its pod
        now, gone = time.monotonic(), []
        for pod in idle:
            if entries is None or pod not in missing or pod not in current or pod.is_in(entries):
                pod.absent_since = None
                continue
            seen = pod.shows_its_end()
            grace = self._timeouts.ended if seen else self._timeouts.vanished
            if not pod.absent_since and not seen:
                who = pod.owner or "a rejected pod"
                log.info("%s is gone; no cgroup showed its end, so release waits %g s", who, grace)
            pod.absent_since = pod.absent_since or now
            if now - pod.absent_since >= grace and not pod.is_running():
                gone.append(pod)
        self._index.end(gone)


def _is_listed(pod: Pod, pods: list[Pod], listing: Listing) -> bool:
    """List has no UIDs, and a name may pass to a new pod, as in a StatefulSet."""
    owner = pod.owner
    if pod.ran or owner is None or PodName(owner.namespace, owner.name) not in listing.pods:
        return False
    successors = (other.owner for other in pods[pods.index(pod) + 1 :])
    return not any(
        other and (other.namespace, other.name) == (owner.namespace, owner.name)
        for other in successors
    )
