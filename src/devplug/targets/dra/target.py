"""One DRA driver for each of the engine's resources."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devplug.engine.core import Engine
from devplug.engine.offers import Offer
from devplug.engine.records import Record
from devplug.engine.tasks import cancel
from devplug.kube.api import Api, node_name
from devplug.linux.sockets import check_room
from devplug.targets.dra.endpoint import Endpoint
from devplug.targets.dra.preparer import Preparer
from devplug.targets.dra.publisher import Publisher
from devplug.targets.dra.settings import DraSettings


class DraTarget:
    def __init__(self, engine: Engine, settings: DraSettings, kubelet_dir: Path) -> None:
        self._directory = kubelet_dir / "plugins_registry"
        check_room(self._directory)
        self._engine, self._settings = engine, settings
        self._node, self._api = node_name(), Api()
        # They outlive their resources: a pod whose claim failed cannot end without an unprepare.
        self._endpoints: dict[str, Endpoint] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._publisher = Publisher(self._api, self._node, engine.runtime.problems, self._offers)
        engine.on_change = self._follow
        engine.runtime.in_use = engine.in_use

    async def open(self, status: Callable[[], dict[str, Any]]) -> None:
        tasks = self._engine.runtime.tasks
        self._tasks += (
            tasks.keep("watching slices", self._publisher.mirror.run),
            tasks.keep("publishing slices", self._publisher.run),
        )

    async def close(self) -> None:
        """The slices stay, for a successor. Without one, the kubelet deletes them after 30 s."""
        self._engine.on_change = lambda: None
        await cancel(*self._tasks)
        await self._api.close()

    def serves(self, resource: str) -> bool:
        endpoint = self._endpoints.get(resource)
        return bool(
            endpoint and endpoint.registered and endpoint.driver in self._publisher.published
        )

    def offer(self, resource: str) -> Offer:
        return self._engine.resources[resource].offer(resource)

    def describe(self, record: Record) -> dict[str, Any]:
        return {"request": record.notes["request"]}

    def queue(self) -> list[dict[str, Any]]:
        return []

    def _offers(self) -> dict[str, Offer | None]:
        """Not before the kubelet knows the driver, or a pod's first prepare would fail."""
        return {
            endpoint.driver: self.offer(resource) if resource in self._engine.resources else None
            for resource, endpoint in self._endpoints.items()
            if endpoint.registered or endpoint.driver in self._publisher.published
        }

    def _follow(self) -> None:
        runtime, wake = self._engine.runtime, self._publisher.wake.set
        for resource in sorted(self._engine.resources.keys() - self._endpoints.keys()):
            preparer = Preparer(resource, self._engine, self._api, self._node, self._settings)
            rivals = [key for key, one in self._endpoints.items() if one.driver == preparer.driver]
            if rivals:
                clash = f"{resource} and {rivals[0]} are both {preparer.driver} on DRA"
                runtime.problems.report((self, resource), f"{clash}; give one a --dra-name")
                continue
            endpoint = Endpoint(resource, preparer, self._directory, runtime, wake)
            self._endpoints[resource] = endpoint
            self._tasks.append(runtime.tasks.keep(f"serving {resource}", endpoint.run))
        wake()
