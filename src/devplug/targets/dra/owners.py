"""Decides when a claim's allocations are over. An unprepare alone does not show it.

The kubelet also unprepares a claim when one of its pods ends that never reached prepare, and when
a force-deleted pod is still stopping. It sends no second unprepare, so devplug looks for itself.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable

from devplug.engine.core import Engine, Holding
from devplug.engine.records import Record
from devplug.engine.tasks import woken
from devplug.linux.cgroups import PodCgroup
from devplug.model.allocations import Owner
from devplug.model.errors import Refusal
from devplug.targets.dra.claims import Claim, Gone
from devplug.targets.dra.notes import Notes, amend, device_names
from devplug.targets.dra.settings import DraSettings
from devplug.targets.dra.specs import Specs

_REREAD = 60.0  # the kubelet does not tell of a shared claim's later pods


class OwnerTracker:
    def __init__(
        self,
        resource: str,
        engine: Engine,
        settings: DraSettings,
        fetch: Callable[[Owner], Awaitable[Claim]],
    ) -> None:
        self.wake = asyncio.Event()
        self._resource, self._engine, self._settings, self._fetch = (
            resource,
            engine,
            settings,
            fetch,
        )
        self._specs = Specs(settings, engine.runtime.root)
        self._abandoned_since: dict[Record, float] = {}

    def held(self, claim: str | None = None) -> list[Holding]:
        return [
            one
            for one in self._engine.holdings()
            if one.record.state == "held"
            and one.record.allocation.resource == self._resource
            and claim in (None, _owner(one).id)
        ]

    async def run(self) -> None:
        reread_at = time.monotonic() + _REREAD
        while True:
            if reread := time.monotonic() >= reread_at:
                reread_at = time.monotonic() + _REREAD
            for holding in self.held():
                if reread or (Notes.of(holding.record).unprepared and not self.is_in_use(holding)):
                    await self.review(holding)
            waiting = any(Notes.of(one.record).unprepared for one in self.held())
            await woken(self.wake, self._settings.tick if waiting else reread_at - time.monotonic())

    async def review(self, holding: Holding, *, wanted: bool = False) -> None:
        """End it if it is over. With `wanted`, the kubelet is asking for its devices."""
        record, owner = holding.record, _owner(holding)
        try:
            claim = await self._fetch(owner)
        except Gone:
            claim = Claim({}, [])
        except Refusal:  # an API server that is away proves nothing
            return
        if record.state != "held":
            return
        with contextlib.suppress(Refusal):
            self.learn(holding, claim)
            in_use, notes = self.is_in_use(holding), Notes.of(record)
            chosen = {name for ask in claim.asks.values() for name in ask.devices}
            abandoned = chosen.isdisjoint(device_names(record))
            if abandoned and chosen and in_use:
                why = "the kubelet gave its pod the earlier ones; create that pod again"
                message = f"{owner} has been allocated other devices, but {why}"
                self._engine.runtime.problems.report(record, message, "nothing")
            if in_use:
                return
            if notes.unprepared:
                starting = any(self._cgroup(uid).exists() for uid in claim.pods)
                if not claim.pods or (self._sees_processes() and not starting):
                    self.end([holding])
            elif abandoned and wanted:  # a kubelet that has lost its state never unprepares
                since = self._abandoned_since.setdefault(record, time.monotonic())
                if time.monotonic() - since >= self._settings.forgotten:
                    self.end([holding])

    def learn(self, holding: Holding, claim: Claim) -> None:
        """Pods that have left the claim stay on record while they have processes."""
        earlier = (uid for uid in Notes.of(holding.record).pods if self._cgroup(uid).exists())
        amend(holding, pods=sorted({*earlier, *claim.pods}))

    def is_in_use(self, holding: Holding) -> bool:
        return any(self._cgroup(uid).has_processes() for uid in Notes.of(holding.record).pods)

    def end(self, holdings: Iterable[Holding]) -> None:
        for allocator, record in holdings:
            self._abandoned_since.pop(record, None)
            with contextlib.suppress(OSError):
                self._specs.remove(record.allocation.id)
            allocator.end(record)

    def _sees_processes(self) -> bool:
        return self._cgroup("").in_sight()

    def _cgroup(self, uid: str) -> PodCgroup:
        return PodCgroup(self._engine.runtime.root, uid)


def _owner(holding: Holding) -> Owner:
    assert holding.record.allocation.owner
    return holding.record.allocation.owner
