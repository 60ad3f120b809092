"""One DRA driver for each of the engine's resources."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

from devplug.engine.core import Engine
from devplug.engine.offers import Offer
from devplug.engine.records import Record, edits_from_json
from devplug.engine.tasks import cancel
from devplug.kube.api import Api, node_name
from devplug.linux.sockets import check_room
from devplug.model.edits import Edits
from devplug.targets.dra.endpoint import Endpoint
from devplug.targets.dra.notes import Notes
from devplug.targets.dra.preparer import Preparer
from devplug.targets.dra.publisher import Publisher
from devplug.targets.dra.settings import DraSettings
from devplug.targets.dra.specs import Specs


class DraTarget:
    def __init__(self, engine: Engine, settings: DraSettings, kubelet_dir: Path) -> None:
        self._directory = kubelet_dir / "plugins_registry"
        check_room(self._directory)
        self._engine, self._settings = engine, settings
        self._node, self._api = node_name(), Api()
        # By driver. They outlive their resources: a pod cannot end without an unprepare.
        self._endpoints: dict[str, Endpoint] = {}
        self._trackers: dict[str, asyncio.Task[None]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._publisher = Publisher(self._api, self._node, engine.runtime.problems, self._offers)
        engine.on_change = self._follow
        engine.runtime.in_use = engine.in_use

    async def open(self, status: Callable[[], dict[str, Any]]) -> None:
        tasks = self._engine.runtime.tasks
        specs = Specs(self._settings, self._engine.runtime.root)
        self._tasks += (
            tasks.keep("watching slices", self._publisher.mirror.run),
            tasks.keep("publishing slices", self._publisher.run),
            tasks.keep("following links", lambda: specs.follow(self._edits)),
        )

    async def close(self) -> None:
        """The slices stay, for a successor. Without one, the kubelet deletes them after 30 s."""
        self._engine.on_change = lambda: None
        await cancel(*self._tasks, *self._trackers.values())
        await self._api.close()

    def serves(self, resource: str) -> bool:
        endpoint = self._endpoints.get(self._settings.driver(resource))
        return bool(
            endpoint and endpoint.registered and endpoint.driver in self._publisher.published
        )

    def offer(self, resource: str) -> Offer:
        return self._engine.resources[resource].offer(resource)

    def describe(self, record: Record) -> dict[str, Any]:
        return {"request": Notes.of(record).request}

    def queue(self) -> list[dict[str, Any]]:
        return []

    def _edits(self) -> dict[str, Edits]:
        stored = {one.allocation.id: Notes.of(one).edits for _, one in self._engine.holdings()}
        return {key: edits_from_json(edits) for key, edits in stored.items() if edits}

    def _offers(self) -> dict[str, Offer | None]:
        """Not before the kubelet knows the driver, or a pod's first prepare would fail."""
        engine, offers = self._engine, dict[str, Offer | None]()
        for driver, endpoint in self._endpoints.items():
            resource = endpoint.preparer.resource
            known = endpoint.registered or driver in self._publisher.published
            if known and resource not in engine.runtime.excluded:  # they may be another daemon's
                offers[driver] = self.offer(resource) if resource in engine.resources else None
        return offers

    def _follow(self) -> None:
        engine, problems = self._engine, self._engine.runtime.problems
        # What the ledger holds must be unprepared even while its plugin cannot start.
        wanted = (
            engine.resources.keys() - engine.runtime.excluded.keys() | engine.in_use(False).keys()
        )
        clashes = []
        for resource in sorted(wanted):
            endpoint = self._endpoints.get(driver := self._settings.driver(resource))
            if not endpoint or endpoint.preparer.resource not in wanted:
                self._serve(resource)
            elif (rival := endpoint.preparer.resource) != resource:
                clashes.append(f"{resource} and {rival} are both {driver} on DRA")
        if clashes:
            problems.report(self, f"{clashes[0]}; give one a --dra-name")
        else:
            problems.clear(self)
        self._publisher.wake.set()

    def _serve(self, resource: str) -> None:
        runtime, wake = self._engine.runtime, self._publisher.wake.set
        preparer = Preparer(resource, self._engine, self._api, self._node, self._settings)
        driver = preparer.driver
        if driver in self._endpoints:  # its earlier resource has gone
            self._endpoints[driver].preparer = preparer
            self._trackers[driver].cancel()
        else:
            self._endpoints[driver] = Endpoint(preparer, self._directory, runtime, wake)
            self._tasks.append(runtime.tasks.keep(f"serving {driver}", self._endpoints[driver].run))
        self._trackers[driver] = runtime.tasks.keep(f"tracking {driver}", preparer.owners.run)
