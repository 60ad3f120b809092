"""Finds out who owns an allocation and when that pod is gone; the kubelet says neither.

A pod is gone when all of these hold, and have held for a grace time:
- it has no process (List drops a force-deleted pod while its container still runs);
- List does not name it (or its processes were seen to end), on a kubelet that has settled;
- a checkpoint written after that List lacks it (List omits init containers, and is empty until
  a restarted kubelet has heard from the API server).
"""

import asyncio
import contextlib
import dataclasses
import logging
import time

from devplug.engine.tasks import woken
from devplug.kubelet.checkpoint import Checkpoint
from devplug.kubelet.podresources import Listing, PodName, PodResources
from devplug.model.errors import Refusal
from devplug.targets.kubelet.pods import Holdings, Pod
from devplug.targets.kubelet.settings import Timeouts

log = logging.getLogger("devplug")


class OwnerTracker:
    def __init__(
        self,
        holdings: Holdings,
        checkpoint: Checkpoint,
        pod_resources: PodResources,
        timeouts: Timeouts,
    ) -> None:
        self.wake = asyncio.Event()
        self._holdings, self._checkpoint = holdings, checkpoint
        self._pod_resources, self._timeouts = pod_resources, timeouts
        self._listed_at = float("-inf")

    async def run(self) -> None:
        await self.wake.wait()
        while True:
            busy = True
            with contextlib.suppress(Refusal):  # the ledger cannot be written: try again
                busy = await self._look()
            await woken(self.wake, self._timeouts.tick if busy else None)

    async def _look(self) -> bool:
        """Whether there is anything left to look after."""
        pods = self._holdings.pods(self._checkpoint.read())
        idle = [pod for pod in pods if not pod.is_running()]
        if not self._pod_resources.settled():
            for pod in pods:
                pod.absent_since = None
        elif self._awaited(pods, idle) and self._pod_resources.safe():
            self._listed_at = time.monotonic()
            listing = await self._pod_resources.list()
            for pod in pods:
                self._name(pod, listing)
            await self._judge(idle, pods, listing)
        return bool(pods)

    def _awaited(self, pods: list[Pod], idle: list[Pod]) -> bool:
        """A List can also harm other plugins' admissions, so make as few as possible."""
        timeouts, now = self._timeouts, time.monotonic()
        waited = now - self._listed_at
        for pod in pods:
            if pod.uid and not all(one.is_announced(record) for one, record in pod.holdings):
                return waited >= timeouts.quiet
        in_doubt = any(pod.absent_since or now - pod.last_active < timeouts.poll for pod in idle)
        return bool(idle) and waited >= (timeouts.relist if in_doubt else timeouts.poll)

    def _name(self, pod: Pod, listing: Listing | None) -> None:
        """Complete the owners from List, and let the plugins know."""
        known, name = pod.owner, None
        if known is None:
            return
        for _, record in pod.holdings:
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
        for allocator, record in pod.holdings:
            owner = record.allocation.owner
            if name and owner and not owner.name:
                named = dataclasses.replace(owner, name=name.name, namespace=name.namespace)
                allocator.ledger.amend(record, owner=named)
            allocator.announce(record)

    async def _judge(self, idle: list[Pod], pods: list[Pod], listing: Listing | None) -> None:
        missing = [pod for pod in idle if listing and not _is_listed(pod, pods, listing)]
        entries = await self._checkpoint.fresh(self._timeouts.rewrite) if missing else None
        current = self._holdings.pods(entries)  # an ownerless allocation may have found its pod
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
        self._holdings.end(gone)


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
