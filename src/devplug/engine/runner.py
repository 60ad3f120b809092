"""Keeps one plugin running: start, discover again and again, reload, stop."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

from devplug.engine.allocator import Allocator
from devplug.engine.capacity import tell_of_capacity
from devplug.engine.context import PluginContext
from devplug.engine.discovery import Inventory, inventory
from devplug.engine.holds import Offer
from devplug.engine.hooks import Hooks
from devplug.engine.services import Services
from devplug.engine.tasks import back_off, woken
from devplug.model.devices import Pool
from devplug.model.errors import HookFailed, Refusal
from devplug.plugin import Plugin, defines

log = logging.getLogger("devplug")

_STOP_TIMEOUT = 5.0  # well inside the 30 s that a pod has to end


class Runner:
    """Lives as long as its plugin's name is in the config; the instance may be replaced."""

    def __init__(self, plugin: Plugin, services: Services, changed: Callable[[], None]) -> None:
        self.name = plugin.name
        self.hooks = Hooks(plugin, services)
        self.allocator = Allocator(self.hooks, services, self.offer, self._allocations_changed)
        self.inventory: Inventory | None = None  # None until the first discovery
        self.standby = False
        self._wanted: Plugin | None = plugin
        self._services, self._changed = services, changed
        self._wake = asyncio.Event()
        self._started = self._has_turn = False
        self._stale = ""
        self._context: PluginContext | None = None
        self._grace: asyncio.TimerHandle | None = None

    def replace(self, plugin: Plugin | None) -> None:
        """Switch to a new instance. With None, end once the last allocation is released."""
        if plugin is not self._wanted:
            self._wanted = plugin
            self._wake.set()

    @property
    def starting(self) -> bool:
        """Its first discovery has neither succeeded nor failed yet."""
        return self.inventory is None and self._grace is None and not self.standby

    def resources(self) -> set[str]:
        """A resource whose pool is gone stays, empty, until its last release."""
        if self.inventory is None:
            return set()
        held = {record.allocation.resource for record in self.allocator.ledger.records()}
        return {*self.inventory.pools, *held}

    def offer(self, resource: str) -> Offer:
        pool = self.inventory.pools.get(resource) if self.inventory else None
        stale = self._services.excluded.get(resource) or self.allocator.blocked or self._stale
        withheld = self.allocator.withheld(resource)
        if pool and self.allocator.ledger.durable:
            withheld |= self._held_under_old_names(pool)
            stale = stale or self.allocator.ledger.strays.get(resource, "")
        return Offer(pool or Pool(resource, ()), stale, withheld)

    def _held_under_old_names(self, pool: Pool) -> dict[str, str]:
        """A device that has moved here from another resource, as when that one was renamed."""
        pools = self.inventory.pools if self.inventory else {}
        return {
            device.id: f"still held as {held.resource}"
            for held in (record.allocation for record in self.allocator.ledger.records())
            if held.resource != pool.resource
            for device in held.devices
            if not (held.resource in pools and device.id in pools[held.resource].by_id)
            and (moved := pool.by_id.get(device.id))
            and not moved.replica_ids
            and moved.edits == device.edits
        }

    async def run(self) -> None:
        """Returns when the plugin has been removed and holds nothing."""
        delays = back_off(self._services.timing.retry)
        while self._wanted or self.allocator.ledger.records():
            began = time.monotonic()
            try:
                pause = await self._step()
                delays = back_off(self._services.timing.retry)
            except Refusal as error:
                self._failing(error)
                pause = min(next(delays), self.hooks.plugin.poll_interval or 30)
            if self._wake.is_set():  # a storm of refreshes gets half a core at most
                await asyncio.sleep(min(time.monotonic() - began, 1))
            await woken(self._wake, pause)
        await self.stop()
        self._recovered()
        self.allocator.block(None)

    async def stop(self) -> None:
        if self._started:
            self._started = False
            with contextlib.suppress(HookFailed, TimeoutError):  # Hooks has logged the error
                async with asyncio.timeout(_STOP_TIMEOUT):
                    await self.hooks.call("stop")
        if self._context:
            self._context.close()

    async def _step(self) -> float | None:
        """Do what is due, and say when to look again."""
        plugin = self._wanted or self.hooks.plugin
        if plugin is not self.hooks.plugin or not self._started:
            await self._start(plugin)
            if self.standby:
                return self._services.timing.retry
        answer = await self._until_replaced("discover") if self._wanted else []
        found = inventory(self.name, answer)
        differs = found != self.inventory or self._stale
        self._recovered()
        if differs:
            earlier, self.inventory = self.inventory, found
            tell_of_capacity(earlier, found, self._services.problems)
            self._changed()
        return self.hooks.plugin.poll_interval

    async def _start(self, plugin: Plugin) -> None:
        """No allocate or release reaches an instance that has not started."""
        allocator, ledger = self.allocator, self.allocator.ledger
        if not self._has_turn:
            await allocator.turn.acquire()
            self._has_turn = True
        await self.stop()
        tracked = defines(plugin, "release") or defines(plugin, "assigned")
        if not ledger.durable and (tracked or self._services.keeps_every_allocation):
            self.standby = not ledger.open(self._services, self.name)
            allocator.block(None)
            if self.standby:
                message = f"{self.name} waits for another devplug that serves it to end"
                self._services.problems.report(self, message, "nothing")
                return
            allocator.recover()
            for resource, why in ledger.strays.items():
                self._services.problems.report(
                    ("strays", resource), f"{resource}: {why}", "nothing"
                )
            self._changed()
        plugin.context = self._context = PluginContext(
            self.name, self._services, ledger, self._wake
        )
        self.hooks.plugin = plugin
        await self._until_replaced("start")
        self._started, self._has_turn = True, False
        allocator.turn.release()
        allocator.block(None)

    async def _until_replaced(self, hook: str) -> object:
        """Waits past the deadline, since a second call would only hang too, but not a reload."""
        call = self._services.tasks.spawn(self.hooks.finish(hook))
        while True:
            await asyncio.wait([call], timeout=self._services.timing.hook_timeout)
            if call.done():
                return call.result()
            if self._wanted is not self.hooks.plugin:
                raise self.hooks.lateness(hook)
            self._failing(self.hooks.lateness(hook))

    def _failing(self, error: Refusal) -> None:
        if self._started:
            self._services.problems.report(self, str(error))
        else:
            self.allocator.block(error)
        if isinstance(error.__cause__, Refusal):  # the plugin itself says that it cannot go on
            self._distrust(str(error))
        if self._grace is None:
            grace = self._services.timing.discovery_grace
            why = f"not discovered for {grace:g} s: {error}"
            self._grace = asyncio.get_running_loop().call_later(grace, self._distrust, why)

    def _distrust(self, why: str) -> None:
        if not self._stale:
            self._stale = why
            self._changed()

    def _recovered(self) -> None:
        self._services.problems.clear(self)
        if self._grace:
            self._grace.cancel()
        self._grace, self._stale = None, ""

    def _allocations_changed(self) -> None:
        if self._wanted is None:
            self._wake.set()
        self._changed()
