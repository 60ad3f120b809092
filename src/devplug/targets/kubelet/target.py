"""One endpoint for each of the engine's resources, as they come and go."""

import asyncio
from collections.abc import Callable
from typing import Any

from devplug.engine.core import Engine
from devplug.engine.offers import Offer
from devplug.engine.records import Record
from devplug.engine.tasks import cancel
from devplug.linux.sockets import check_room, identity
from devplug.linux.watch import Watcher
from devplug.targets.kubelet.checkpoint import Checkpoint, InUse
from devplug.targets.kubelet.endpoint import Endpoint
from devplug.targets.kubelet.handover import Handover
from devplug.targets.kubelet.holdings import Holdings
from devplug.targets.kubelet.owners import OwnerTracker
from devplug.targets.kubelet.podresources import PodResources
from devplug.targets.kubelet.service import Ownership, Service
from devplug.targets.kubelet.settings import KubeletSettings

_LINGER = 1.0  # time for a vanished resource's empty list to reach the kubelet


class KubeletTarget:
    def __init__(self, engine: Engine, settings: KubeletSettings) -> None:
        check_room(settings.socket_dir)
        runtime, patience = engine.runtime, settings.patience
        self._engine, self._settings = engine, settings
        self._endpoints: dict[str, Endpoint] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._leaving: dict[str, asyncio.TimerHandle] = {}
        self._watcher = Watcher(self._wake_endpoints, suffix=".sock")
        checkpoint = Checkpoint(settings.checkpoint, self._resend, runtime.problems)
        holdings = Holdings(engine, lambda: identity(settings.kubelet_socket))
        self._pod_resources = PodResources(settings, checkpoint, runtime.problems)
        self._tracker = OwnerTracker(holdings, checkpoint, self._pod_resources, patience)
        handover = Handover(holdings, checkpoint, patience, runtime.timing.hook_timeout)
        groups = settings.group_adder(runtime.root)
        self._ownership = Ownership(self._pod_resources, handover, self._tracker.wake.set, groups)
        self._tracking = runtime.tasks.keep("tracking owners", self._tracker.run)
        engine.on_change = self._follow
        runtime.in_use = InUse(settings.checkpoint, runtime.root)
        runtime.renew = self._renew

    async def open(self, status: Callable[[], dict[str, Any]]) -> None:
        """Sockets open as resources appear."""

    def offer(self, resource: str) -> Offer:
        return self._engine.resources[resource].offer(resource)

    def describe(self, record: Record) -> dict[str, Any]:
        return {}

    def queue(self) -> list[dict[str, Any]]:
        return []

    def serves(self, resource: str) -> bool:
        return resource in self._endpoints and self._endpoints[resource].registered

    async def close(self) -> None:
        self._engine.on_change = lambda: None
        for timer in self._leaving.values():
            timer.cancel()
        await cancel(self._tracking)
        await self._pod_resources.admissions_done(timeout=5)  # a cut Allocate rejects its pod
        await cancel(*self._tasks.values())
        self._watcher.close()

    def _follow(self) -> None:
        resources, runtime = self._engine.resources, self._engine.runtime
        for resource in resources:
            if timer := self._leaving.pop(resource, None):
                timer.cancel()
            if resource not in self._endpoints:
                service = Service(resource, self._engine, self._ownership)
                endpoint = Endpoint(service, self._settings, runtime, self._watcher)
                self._endpoints[resource] = endpoint
                self._tasks[resource] = runtime.tasks.keep(f"serving {resource}", endpoint.run)
        for resource, endpoint in self._endpoints.items():
            options = endpoint.service.options
            endpoint.service.update()
            if endpoint.service.options != options:
                endpoint.wake.set()
            if resource not in resources and resource not in self._leaving:
                loop = asyncio.get_running_loop()
                self._leaving[resource] = loop.call_later(_LINGER, self._drop, resource)
        if any(runner.allocator.ledger.durable for runner in resources.values()):
            self._tracker.wake.set()

    def _drop(self, resource: str) -> None:
        del self._leaving[resource], self._endpoints[resource]
        self._tasks.pop(resource).cancel()

    def _renew(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.renewal_asked = True
        self._wake_endpoints()

    def _wake_endpoints(self) -> None:
        for endpoint in self._endpoints.values():
            endpoint.wake.set()

    def _resend(self) -> bool:
        """Any one list will do, but a plugin without a ledger is promised changes only."""
        return any(
            self.serves(resource) and self._endpoints[resource].service.resend()
            for resource, runner in self._engine.resources.items()
            if runner.allocator.ledger.durable
        )
