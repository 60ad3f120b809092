"""The life of one plugin's allocations: allocate, assigned, pre_start and release."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from devplug.engine.holds import Offer
from devplug.engine.hooks import Hooks
from devplug.engine.ledger import Ledger
from devplug.engine.services import Services
from devplug.engine.tasks import back_off, woken
from devplug.ledger.records import Record
from devplug.model.allocations import Allocation, Owner
from devplug.model.devices import Device, Pool
from devplug.model.edits import Edits
from devplug.model.errors import HookFailed, Refusal
from devplug.model.frozen import nothing

log = logging.getLogger("devplug")
_chance = random.Random()  # its own, which a plugin cannot seed


class Brief(NamedTuple):
    """Edits of a kind that is neither in `accepts` nor `needless` are refused."""

    accepts: frozenset[str]
    needless: frozenset[str] = frozenset()
    notes: Mapping[str, Any] = nothing()  # the target's own, for the record
    owner: Owner | None = None
    params: Mapping[str, Any] = nothing()


@dataclass(slots=True)
class _Attempt:
    """What a request shares with the job that may outlive it."""

    resource: str
    ids: Sequence[str]
    brief: Brief
    answer: asyncio.Future[tuple[Record, Edits]] = field(default_factory=asyncio.Future)
    record: Record | None = None
    has_turn: bool = False

    def check(self) -> None:
        if self.answer.done():
            raise Refusal("no one waits for this allocation any more")


class Allocator:
    def __init__(
        self,
        hooks: Hooks,
        services: Services,
        offer: Callable[[str], Offer],
        changed: Callable[[], None],
    ) -> None:
        self.ledger = Ledger()
        self.turn = asyncio.Lock()  # held during allocate and release, and while not started
        self.blocked = ""  # why the turn cannot be had: its holder is late, or cannot start
        self._hooks, self._services, self._offer, self._changed = hooks, services, offer, changed
        self._release_due = asyncio.Event()
        self._retry_at: dict[Record, float] = {}
        self._retry_delays = back_off(services.timing.retry)
        self._announcing: set[Record] = set()
        self._assigned_calls: dict[Record, asyncio.Task[object]] = {}

    def withheld(self, resource: str) -> dict[str, str]:
        return {
            device.id: record.trouble
            for record in self.ledger.records()
            if record.trouble and record.allocation.resource == resource
            for device in record.allocation.devices
        }

    async def allocate(
        self, resource: str, ids: Sequence[str], brief: Brief
    ) -> tuple[Record, Edits]:
        """Raises Refusal by the deadline. The hook may run on; `release` then follows it."""
        if self.blocked:  # waiting would hold up every pod on the node
            raise HookFailed(self.blocked)
        loop, attempt = asyncio.get_running_loop(), _Attempt(resource, ids, brief)
        deadline = loop.call_later(self._services.timing.hook_timeout, self._expire, attempt)
        job = self._services.tasks.spawn(self._answer(attempt))
        try:
            return await attempt.answer
        except BaseException as error:
            if not attempt.has_turn:
                job.cancel()
            if attempt.record and attempt.record.state == "preparing":
                self.withhold(attempt.record, str(error) or "the caller hung up during allocate")
            elif attempt.record and attempt.record.state == "held":  # just as the caller left
                self.end(attempt.record)
            raise
        finally:
            deadline.cancel()

    async def _answer(self, attempt: _Attempt) -> None:
        try:
            async with self.turn:
                attempt.has_turn = True
                attempt.answer.set_result(await self._prepare(attempt))
        except Exception as error:
            if not attempt.answer.done():
                attempt.answer.set_exception(error)

    async def _prepare(self, attempt: _Attempt) -> tuple[Record, Edits]:
        await self._release_all_due()
        attempt.check()
        offer, ids = self._offer(attempt.resource), attempt.ids
        allocation = _allocation(offer.pool, ids, offer.usable(ids), attempt.brief)
        record = Record(allocation, "preparing", time.time(), notes=dict(attempt.brief.notes))
        self.ledger.add(record)
        attempt.record = record
        if (
            self._services.keeps_every_allocation
        ):  # other targets must learn of it before it is used
            self._changed()
        try:
            edits = self._deliverable(await self._in_turn("allocate", allocation), attempt)
            attempt.check()
            self.ledger.update(record, state="held")
        except Exception:
            self.end(record)
            raise
        if not self.ledger.durable:  # no one will ever ask about it
            self.ledger.remove(record)
        return record, edits

    async def _in_turn(self, hook: str, allocation: Allocation) -> object:
        try:
            return await self._hooks.finish(hook, allocation, on_late=self.block)
        finally:
            self.block(None)

    def block(self, error: Refusal | None) -> None:
        """While no allocation can be made, every device is unhealthy, so no pod is sent here."""
        if error:
            self._services.problems.report(self, str(error))
        else:
            self._services.problems.clear(self)
        if (blocked := str(error or "")) != self.blocked:
            self.blocked = blocked
            self._changed()

    def _deliverable(self, edits: object, attempt: _Attempt) -> Edits:
        name = self._hooks.plugin.name
        if not isinstance(edits, Edits):
            raise HookFailed(
                f"{name}.allocate must return Edits, such as allocation.edits, "
                f"not {type(edits).__name__}"
            )
        if extra := edits.kinds - attempt.brief.accepts - attempt.brief.needless:
            raise HookFailed(
                f"{name}.allocate asks for {' and '.join(sorted(extra))}, which the "
                f"{self._services.target} target cannot deliver here; check allocation.accepts"
            )
        return edits

    def _expire(self, attempt: _Attempt) -> None:
        busy = HookFailed(
            f"{self._hooks.plugin.name} is still in an earlier start, allocate or release after "
            f"{self._services.timing.hook_timeout:g} s; see devplug status"
        )
        if not attempt.answer.done():
            attempt.answer.set_exception(
                self._hooks.lateness("allocate") if attempt.record else busy
            )

    def adopt(
        self, resource: str, ids: Sequence[str], accepts: frozenset[str], owner: Owner
    ) -> None:
        """Record an allocation that the target knows of and the ledger does not.

        IDs that the pool lacks stay in `ids`, and have no entry in `devices`.
        """
        pool = self._offer(resource).pool
        devices = list(
            {pool.by_id[key].id: pool.by_id[key] for key in ids if key in pool.by_id}.values()
        )
        record = Record(
            _allocation(pool, ids, devices, Brief(accepts, owner=owner)), "held", time.time()
        )
        self.ledger.add(record)

    async def pre_start(self, resource: str, ids: Sequence[str], accepts: frozenset[str]) -> None:
        for record in reversed(self.ledger.records()):
            allocation = record.allocation
            if (record.state, allocation.resource, {*allocation.ids}) == ("held", resource, {*ids}):
                break
        else:
            offer = self._offer(resource)
            allocation = _allocation(offer.pool, ids, offer.devices(ids), Brief(accepts))
        await self._hooks.call("pre_start", allocation)

    def announce(self, record: Record) -> None:
        """The owner is as well known as it will be: call `assigned` until that succeeds."""
        if not record.announced and record not in self._announcing:
            self._announcing.add(record)
            self._services.tasks.keep("announcing an owner", lambda: self._announce(record))

    def is_announced(self, record: Record) -> bool:
        return record.announced or record in self._announcing

    async def _announce(self, record: Record) -> None:
        key, problems = ("assigned", record), self._services.problems

        def report(error: Refusal) -> None:
            problems.report(key, f"{error} (for {record.allocation.owner}; retrying)", "nothing")

        for delay in back_off(self._services.timing.retry):
            if record.state != "held":
                break
            call = self._hooks.finish("assigned", record.allocation, on_late=report)
            self._assigned_calls[record] = self._services.tasks.spawn(call)
            try:
                await self._assigned_calls[record]
                self.ledger.update(record, announced=True)
                break
            except Refusal as error:
                report(error)
            finally:
                del self._assigned_calls[record]
            await asyncio.sleep(delay)
        problems.clear(key)
        self._announcing.discard(record)

    def end(self, record: Record) -> None:
        """Make the allocation's release due."""
        record.state = "releasing"
        with contextlib.suppress(Refusal):  # a full disk must not keep a device from its release
            self.ledger.update(record)
        self._release_due.set()

    def recover(self) -> None:
        """Release what a crash left half-made."""
        for record in self.ledger.records():
            if record.state != "held":
                self.end(record)

    async def keep_releasing(self) -> None:
        while True:
            soonest = min(self._retry_at.values(), default=None)
            await woken(self._release_due, None if soonest is None else soonest - time.monotonic())
            async with self.turn:
                await self._release_all_due()

    async def _release_all_due(self) -> None:
        for record in self.ledger.records():
            if record.state == "releasing" and self._retry_at.get(record, 0) <= time.monotonic():
                await self._release(record)

    async def _release(self, record: Record) -> None:
        if call := self._assigned_calls.get(record):  # briefly: the next pod may be waiting
            await asyncio.wait([call], timeout=self._services.timing.hook_timeout / 10)
        try:
            await self._in_turn("release", record.allocation)
            self.ledger.remove(record)
        except Refusal as error:
            self.withhold(record, str(error))
            self._retry_at[record] = time.monotonic() + next(self._retry_delays)
            self._release_due.set()  # so that keep_releasing sees the new time
            return
        self._retry_at.pop(record, None)
        if not self._retry_at:
            self._retry_delays = back_off(self._services.timing.retry)
        self._services.problems.clear(record)
        if self.ledger.durable:
            allocation = record.allocation
            log.info("released %s %s", allocation.resource, " ".join(allocation.ids))
        self._changed()

    def withhold(self, record: Record, why: str) -> None:
        record.trouble = why
        message = f"{why}; devices of {record.allocation.resource} are held back until released"
        self._services.problems.report(record, message, "nothing")
        self._changed()


def _allocation(
    pool: Pool, ids: Sequence[str], devices: Sequence[Device], brief: Brief
) -> Allocation:
    return Allocation(
        id=f"{_chance.getrandbits(64):016x}",
        resource=pool.resource,
        ids=ids,
        devices=devices,
        pool_edits=pool.edits,
        owner=brief.owner,
        params=brief.params,
        accepts=brief.accepts,
    )
