"""Prepares and unprepares one resource's claims. Both bear repeating, at any point."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from devplug.engine.allocator import Brief
from devplug.engine.core import Engine
from devplug.engine.records import Record, edits_from_json, edits_to_json
from devplug.engine.runner import Runner
from devplug.kube.api import Api, ApiError
from devplug.linux.cgroups import PodCgroup
from devplug.model.allocations import Owner
from devplug.model.devices import Pool
from devplug.model.errors import Refusal
from devplug.model.names import some
from devplug.plugin import defines
from devplug.targets.dra import claims
from devplug.targets.dra.claims import Ask, Claim, Gone
from devplug.targets.dra.names import device_name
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
        self.driver, self.node = settings.driver(resource), node
        self._resource, self._engine, self._api, self._settings = resource, engine, api, settings
        self._specs, self._lock = Specs(settings.cdi_dir), asyncio.Lock()
        self._indexed: tuple[Pool, dict[str, str]] | None = None
        self._gone_since: dict[Record, float] = {}

    async def prepare(self, owner: Owner) -> list[Prepared]:
        """Raises Refusal, and then keeps nothing that this call made."""
        metrics = self._engine.runtime.metrics
        try:
            claim = None
            try:
                claim = await claims.fetch(self._api, owner, self.driver, self.node)
            except ApiError:  # a restarted kubelet asks again, for pods that are running
                if not _is_whole(self._records(owner.id)):
                    raise
            async with self._lock:
                if claim:
                    await self._allocate(owner, claim)
                return await self._deliver(owner)
        except Refusal:
            metrics.refusals[self._resource,] += 1
            raise

    async def unprepare(self, owner: Owner) -> None:
        """A release that fails is retried by the engine, so the pod need not wait for it."""
        async with self._lock:
            self._end(self._records(owner.id))

    async def _allocate(self, owner: Owner, claim: Claim) -> None:
        earlier = self._records(owner.id)
        asked = {request: sorted(ask.devices) for request, ask in claim.asks.items()}
        if _is_whole(earlier):
            if asked == {one.notes["request"]: sorted(_names(one)) for one in earlier}:
                return
            if any(self._has_processes(one, but=claim.pods) for one in earlier):
                raise Refusal(f"{owner} has other devices now, and a pod still runs on the old")
        self._end(earlier)
        runner, made = self._runner(), []
        wanted = {request: self._ids(runner, ask) for request, ask in claim.asks.items()}
        await self._make_way({key for ids in wanted.values() for key in ids})
        try:
            for request, ids in wanted.items():
                notes = {"request": request, "requests": len(wanted), "pods": claim.pods}
                params = claim.asks[request].params
                brief = Brief(ACCEPTS, notes=notes, owner=owner, params=params)
                record, edits = await runner.allocator.allocate(self._resource, ids, brief)
                made.append(record)
                runner.allocator.ledger.update(
                    record, notes=notes | {"edits": edits_to_json(edits)}
                )
        except BaseException:
            self._end(made)
            raise
        self._engine.runtime.metrics.allocations[self._resource,] += len(made)
        log.info("allocated %s %s to %s", self._resource, list(wanted.values()), owner)

    async def _deliver(self, owner: Owner) -> list[Prepared]:
        """Each time, since a reboot wipes the specs."""
        if not _is_whole(records := self._records(owner.id)):
            raise Refusal(f"{owner} has just been unprepared")
        allocator, prepared = self._runner().allocator, []
        for record in records:
            allocation = record.allocation
            cdi = self._specs.write(allocation.id, edits_from_json(record.notes["edits"]))
            allocator.announce(record)
            await allocator.pre_start(self._resource, allocation.ids, ACCEPTS)
            prepared.append(Prepared(record.notes["request"], _names(record), cdi))
        return prepared

    def _ids(self, runner: Runner, ask: Ask) -> list[str]:
        if ask.params and not defines(runner.hooks.plugin, "allocate"):
            raise Refusal(f"{self.driver} takes no parameters; remove {some(list(ask.params))}")
        pool = runner.offer(self._resource).pool
        if not self._indexed or self._indexed[0] is not pool:
            self._indexed = pool, {device_name(key): key for key in pool.by_id}
        ids = self._indexed[1]
        if unknown := [name for name in ask.devices if name not in ids]:
            raise Refusal(
                f"{self.driver} has no device {some(unknown)}; it may have been unplugged"
            )
        return [ids[name] for name in ask.devices]

    async def _make_way(self, ids: set[str]) -> None:
        """The scheduler frees a force-deleted pod's claim while its containers still run."""
        self._gone_since = {one: at for one, at in self._gone_since.items() if one.state == "held"}
        for record in self._records():
            if shared := sorted(ids.intersection(record.allocation.ids)):
                if not await self._is_forgotten(record):
                    raise Refusal(
                        f"{self._resource} {some(shared)} is still prepared for "
                        f"{record.allocation.owner}; the kubelet will ask again"
                    )
                self._end([record])

    async def _is_forgotten(self, record: Record) -> bool:
        """A kubelet that has lost its state never unprepares. One that asks is at least alive."""
        assert record.allocation.owner
        try:
            claim = await claims.fetch(self._api, record.allocation.owner, self.driver, self.node)
            if any({*ask.devices} & {*_names(record)} for ask in claim.asks.values()):
                return False
        except Gone:
            pass
        waited = time.monotonic() - self._gone_since.setdefault(record, time.monotonic())
        return waited >= self._settings.forgotten and not self._has_processes(record)

    def _has_processes(self, record: Record, but: Sequence[str] = ()) -> bool:
        pods = (uid for uid in record.notes["pods"] if uid not in but)
        return any(PodCgroup(self._engine.runtime.root, uid).has_processes() for uid in pods)

    def _records(self, claim: str | None = None) -> list[Record]:
        return [
            record
            for _, record in self._engine.holdings()
            if record.state == "held"
            and record.allocation.resource == self._resource
            and (owner := record.allocation.owner)
            and claim in (None, owner.id)
        ]

    def _end(self, records: Iterable[Record]) -> None:
        allocators = {record: allocator for allocator, record in self._engine.holdings()}
        for record in records:
            with contextlib.suppress(OSError):
                self._specs.remove(record.allocation.id)
            allocators[record].end(record)

    def _runner(self) -> Runner:
        if not (runner := self._engine.resources.get(self._resource)):
            raise Refusal(f"{self._resource} is no longer offered")
        return runner


def _names(record: Record) -> list[str]:
    return list(map(device_name, record.allocation.ids))


def _is_whole(records: Sequence[Record]) -> bool:
    """False for no records, and for what a crash left half-made."""
    notes: list[Mapping[str, object]] = [record.notes for record in records]
    return bool(notes) and all("edits" in one and one["requests"] == len(notes) for one in notes)
