"""Prepares and unprepares one resource's claims. Both bear repeating, at any point."""

import asyncio
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from devplug.engine.allocator import Brief
from devplug.engine.core import Engine, Holding
from devplug.engine.records import edits_from_json, edits_to_json
from devplug.engine.runner import Runner
from devplug.kube.api import Api, ApiError
from devplug.model.allocations import Owner
from devplug.model.devices import Pool
from devplug.model.errors import Refusal
from devplug.model.names import some
from devplug.plugin import defines
from devplug.targets.dra import claims
from devplug.targets.dra.claims import Ask, Claim
from devplug.targets.dra.names import device_name
from devplug.targets.dra.notes import Notes, amend, device_names
from devplug.targets.dra.owners import OwnerTracker
from devplug.targets.dra.settings import DraSettings
from devplug.targets.dra.specs import ACCEPTS, Specs

log = logging.getLogger("devplug")


class Prepared(NamedTuple):
    request: str
    devices: Sequence[str]  # by their DRA names
    cdi: Sequence[str]


class Preparer:
    def __init__(
        self, resource: str, engine: Engine, api: Api, node: str, settings: DraSettings
    ) -> None:
        self.resource, self.driver, self.node = resource, settings.driver(resource), node
        self._engine, self._lock = engine, asyncio.Lock()
        self._specs = Specs(settings, engine.runtime.root)
        self._fetch = functools.partial(claims.fetch, api, self.driver, node)
        self._indexed: tuple[Pool, dict[str, str]] | None = None
        self.owners = OwnerTracker(resource, engine, settings, self._fetch)

    async def prepare(self, owner: Owner) -> list[Prepared]:
        """Raises Refusal. A claim's allocations are made together or not at all."""
        try:
            claim = None
            try:
                claim = await self._fetch(owner)
            except ApiError:  # a restarted kubelet asks again for claims that are in use
                if not _is_whole(self.owners.held(owner.id)):
                    raise
            async with self._lock:
                if claim and not self._stands(owner, claim):
                    await self._allocate(owner, claim)
                return await self._deliver(owner)
        except Refusal:
            self._engine.runtime.metrics.refusals[self.resource,] += 1
            raise

    async def unprepare(self, owner: Owner) -> None:
        """The release follows once no pod uses the devices. Raises Refusal."""
        async with self._lock:
            for holding in self.owners.held(owner.id):
                amend(holding, unprepared=True)
        self.owners.wake.set()

    def _stands(self, owner: Owner, claim: Claim) -> bool:
        """Whether the claim has its allocations already. Any others of it are ended."""
        if not claim.asks:
            raise Refusal(f"{owner} has no device of {self.driver} in the pool {self.node}")
        earlier = self.owners.held(owner.id)
        for holding in earlier:
            self.owners.learn(holding, claim)
        if _is_whole(earlier):
            held = {Notes.of(one).request: sorted(device_names(one)) for _, one in earlier}
            if held == {request: sorted(ask.devices) for request, ask in claim.asks.items()}:
                return True
            if any(map(self.owners.is_in_use, earlier)):
                raise Refusal(f"{owner} has other devices now, and a pod still runs on the old")
        self.owners.end(earlier)
        return False

    async def _allocate(self, owner: Owner, claim: Claim) -> None:
        runner, made = self._runner(), []
        wanted = {request: self._ids(runner, ask) for request, ask in claim.asks.items()}
        await self._make_way({key for ids in wanted.values() for key in ids})
        try:
            for request, ids in wanted.items():
                notes = msgspec.to_builtins(Notes(request, len(wanted), sorted(claim.pods)))
                brief = Brief(ACCEPTS, notes=notes, owner=owner, params=claim.asks[request].params)
                record, edits = await runner.allocator.allocate(self.resource, ids, brief)
                made.append(Holding(runner.allocator, record))
                amend(made[-1], edits=edits_to_json(edits))
        except BaseException:
            self.owners.end(made)
            raise
        self._engine.runtime.metrics.allocations[self.resource,] += len(made)
        log.info("allocated %s %s to %s", self.resource, list(wanted.values()), owner)

    async def _deliver(self, owner: Owner) -> list[Prepared]:
        """Each time, since a reboot wipes the specs."""
        if not _is_whole(held := self.owners.held(owner.id)):
            raise Refusal(f"{owner} has just been released; the kubelet will ask again")
        allocator, prepared = self._runner().allocator, []
        for holding in held:
            amend(holding, unprepared=False)
        for _, record in held:
            allocation, notes = record.allocation, Notes.of(record)
            cdi = self._specs.write(allocation.id, edits_from_json(notes.edits))
            allocator.announce(record)
            await allocator.pre_start(self.resource, allocation.ids, ACCEPTS)
            prepared.append(Prepared(notes.request, device_names(record), cdi))
        return prepared

    def _ids(self, runner: Runner, ask: Ask) -> list[str]:
        if ask.params and not defines(runner.hooks.plugin, "allocate"):
            raise Refusal(f"{self.driver} takes no parameters; remove {some(list(ask.params))}")
        pool = runner.offer(self.resource).pool
        if not self._indexed or self._indexed[0] is not pool:
            self._indexed = pool, {device_name(key): key for key in pool.by_id}
        ids = self._indexed[1]
        if unknown := [name for name in ask.devices if name not in ids]:
            raise Refusal(f"{self.driver} has no device {some(unknown)}; was it unplugged?")
        return [ids[name] for name in ask.devices]

    async def _make_way(self, ids: set[str]) -> None:
        """The scheduler frees a force-deleted pod's claim while its containers still run."""
        for holding in self.owners.held():
            allocation = holding.record.allocation
            if shared := sorted(ids.intersection(allocation.ids)):
                await self.owners.review(holding, wanted=True)
                if holding.record.state == "held":
                    raise Refusal(
                        f"{self.resource} {some(shared)} is still prepared for "
                        f"{allocation.owner}; the kubelet will ask again"
                    )

    def _runner(self) -> Runner:
        if not (runner := self._engine.resources.get(self.resource)):
            raise Refusal(f"{self.resource} is not offered now; see devplug status")
        return runner


def _is_whole(held: Sequence[Holding]) -> bool:
    """False for none, and for what a crash left half-made."""
    notes = [Notes.of(record) for _, record in held]
    return bool(notes) and all(one.edits and one.requests == len(notes) for one in notes)
