"""First come, first served, for each resource.

Nothing overtakes an earlier request for the same resource, so small ones cannot starve a large
one. Those who wait are written down, and keep their places through a restart.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from devplug.engine.core import Engine
from devplug.engine.holds import Offer
from devplug.engine.tasks import woken
from devplug.linux.files import publish
from devplug.model.errors import Refusal
from devplug.targets.host.availability import Supply
from devplug.targets.host.launcher import Grants
from devplug.targets.host.launches import Caller, LaunchRequest
from devplug.targets.host.settings import DockerSettings

log = logging.getLogger("devplug")

MAX_WAITING = 500  # each holds a connection


class Ticket(msgspec.Struct, frozen=True):
    terms: LaunchRequest
    caller: Caller
    since: float  # Unix time


@dataclass(eq=False)
class Waiter:
    ticket: Ticket
    answer: asyncio.Future[dict[str, Any]] | None = None  # None until its client is back
    tell: Callable[[dict[str, Any]], None] = lambda _: None
    arrived: float = field(default_factory=time.monotonic)
    told: object = None


class Queue:
    def __init__(
        self, engine: Engine, supply: Supply, grants: Grants, settings: DockerSettings
    ) -> None:
        self.wake = asyncio.Event()
        self.waiters: dict[str, Waiter] = {}
        self.in_flight: dict[str, LaunchRequest] = {}
        self._engine, self._supply, self._grants, self._settings = engine, supply, grants, settings
        self._path: Path = engine.services.state_dir / "queue.json"
        with contextlib.suppress(OSError, msgspec.MsgspecError):  # its clients will ask again
            tickets = msgspec.json.decode(self._path.read_bytes(), type=list[Ticket])
            self.waiters = {one.terms.id: Waiter(one) for one in tickets}
        self._saved = list(self.waiters)

    async def wait(
        self,
        terms: LaunchRequest,
        caller: Caller,
        tell: Callable[[dict[str, Any]], None],
        *,
        first: bool,
    ) -> dict[str, Any]:
        waiter = self.waiters.get(terms.id)
        if terms.id in self.in_flight or (
            waiter and (waiter.answer or waiter.ticket.caller != caller)
        ):
            raise Refusal(f"the ID {terms.id} is in use")
        if waiter is None:
            self._supply.check_possible(terms.requests)
            if len(self.waiters) >= MAX_WAITING:
                raise Refusal(f"{MAX_WAITING} requests are waiting already; try again later")
            waiter = self.waiters[terms.id] = Waiter(Ticket(terms, caller, time.time()))
        if first:
            self.waiters = {terms.id: waiter} | self.waiters
        waiter.answer, waiter.tell = asyncio.Future(), tell
        self.wake.set()
        try:
            return await waiter.answer
        finally:
            self.waiters.pop(terms.id, None)
            self.wake.set()

    async def run(self) -> None:
        while True:
            self._serve()
            await woken(self.wake, self._settings.tick / 2 if self.waiters else None)

    def _serve(self) -> None:
        # A resource's requests are made one at a time, so each sees what the last one took.
        making = {resource for terms in self.in_flight.values() for resource in terms.requests}
        wanted = {one for waiter in self.waiters.values() for one in waiter.ticket.terms.requests}
        offers = {resource: self._supply.offer(resource) for resource in wanted}
        free = {resource: len(self._supply.free(offer)) for resource, offer in offers.items()}
        ahead: list[LaunchRequest] = []
        for key, waiter in list(self.waiters.items()):
            terms, age = waiter.ticket.terms, time.monotonic() - waiter.arrived
            if waiter.answer is None or waiter.answer.done():
                if not waiter.ticket.caller.alive:
                    del self.waiters[key]
                elif age < self._settings.reconnect:
                    ahead.append(terms)
                continue
            place = 1 + sum(not terms.requests.keys().isdisjoint(one.requests) for one in ahead)
            short = {one: free[one] for one, count in terms.requests.items() if free[one] < count}
            if place == 1 and not short:
                if making.isdisjoint(terms.requests):
                    self._start(waiter, waiter.answer)
                making.update(terms.requests)
                continue
            why = _why(terms, short, place, offers)
            if not terms.wait and age >= self._settings.release_grace:
                cure = "add --wait to queue" if terms.route != "runtime" else "start it again later"
                waiter.answer.set_exception(Refusal(f"{why}; {cure}, or see devplug status"))
                continue
            if terms.wait and waiter.told != (place, why):
                waiter.told = place, why
                self._save()  # before its client learns of a place
                waiter.tell({"place": place, "why": why})
            # One that needs unplugged or broken devices must not hold up all the others.
            if all(_working(offers[one]) >= count for one, count in terms.requests.items()):
                ahead.append(terms)
        if not self.waiters.keys() >= {*self._saved}:
            self._save()

    def _start(self, waiter: Waiter, answer: asyncio.Future[dict[str, Any]]) -> None:
        terms = waiter.ticket.terms
        self.in_flight[terms.id] = terms
        del self.waiters[terms.id]

        async def make() -> None:
            try:
                made = await self._grants.make(terms, waiter.ticket.caller)
                if not answer.done():
                    answer.set_result(made)
            except Exception as error:
                if not answer.done():
                    answer.set_exception(error)
            finally:
                del self.in_flight[terms.id]
                self._engine.on_change()

        self._engine.services.tasks.spawn(make())

    def _save(self) -> None:
        tickets = [one.ticket for one in self.waiters.values() if one.ticket.terms.wait]
        if (keys := [one.terms.id for one in tickets]) != self._saved:
            self._saved = keys
            try:
                publish(self._path, msgspec.json.encode(tickets), 0o600)
            except OSError as error:
                log.warning("the queue's order will not survive a restart: %s", error)


def _working(offer: Offer) -> int:
    return sum(device.healthy for device in offer.pool.by_id.values())


def _why(terms: LaunchRequest, short: dict[str, int], place: int, offers: dict[str, Offer]) -> str:
    needs = []
    for resource, free in short.items():
        offer = offers[resource]
        trouble = next(filter(None, map(offer.trouble, offer.pool.devices)), "")
        aside = f" (not available: {trouble})" * bool(trouble)
        needs.append(f"{terms.requests[resource]} of {resource} needed, {free} free{aside}")
    return "; ".join(needs) or f"{place - 1} earlier in the queue"
