"""Turns a launch's request into a lease, and the lease into its client's answer."""

from typing import Any

from devplug.engine.core import Engine
from devplug.engine.leases import Ask, LeaseOptions
from devplug.model.edits import Edits
from devplug.model.errors import Refusal
from devplug.targets.host import availability, launches
from devplug.targets.host.containers import Containers
from devplug.targets.host.delivery import Delivery
from devplug.targets.host.docker_api import DockerApi
from devplug.targets.host.launches import ACCEPTS, Caller, Launch, LaunchRequest
from devplug.targets.host.owners import OwnerTracker
from devplug.targets.host.settings import DockerSettings


class Launcher:
    def __init__(
        self,
        engine: Engine,
        api: DockerApi,
        containers: Containers,
        owners: OwnerTracker,
        settings: DockerSettings,
    ) -> None:
        self._engine, self._api, self._containers, self._owners = engine, api, containers, owners
        self._delivery = Delivery(settings, engine.services.root, engine.services.state_dir)

    async def make(self, request: LaunchRequest, caller: Caller) -> dict[str, Any]:
        chosen = await availability.choose(self._engine, request)
        notes = launches.notes(request, caller, self._containers.docker)
        options = LeaseOptions(
            ACCEPTS[request.route],
            # A plain process has the host's nodes and files already.
            needless=ACCEPTS["run"] if request.route == "process" else frozenset(),
            despite=availability.despite(request),
            finish=lambda edits: [self._combine(request, chosen, edits)] * len(edits),
        )
        asks = [Ask(resource, ids, notes=notes) for resource, ids in chosen.items()]
        launch = Launch(await self._engine.leases.make(asks, options))
        try:
            return await self.deliver(launch)
        except Exception:
            self._owners.end(launch)
            raise

    async def deliver(self, launch: Launch) -> dict[str, Any]:
        """The last steps, which bear repeating for a client that asks again after a crash."""
        edits = launch.edits
        assert edits
        given = self._delivery.answer(launch.request.route, edits)
        runtime = await self._runtime(edits, launch.request)
        for volume in edits.volumes:
            await self._api.create_volume(volume.name, volume.driver)
        await self._engine.leases.pre_start(launch.lease)
        return given | {"runtime": runtime, "engine": str(self._api.socket)}

    async def preview(self, request: LaunchRequest) -> dict[str, Any]:
        """Without `allocate`, which would prepare the devices."""
        engine, edits = self._engine, []
        availability.check_possible(engine, request)
        for resource, offer in availability.offers(engine, request).items():
            if (free := len(availability.free(engine, offer))) < (
                count := request.requests[resource]
            ):
                raise Refusal(f"{count} of {resource} needed, {free} free; see devplug status")
        chosen = await availability.choose(engine, request)
        for resource, ids in chosen.items():
            offer = engine.offer(resource)
            edits += [offer.pool.edits, *(device.edits for device in offer.devices(ids))]
        partial = [one.name for one in map(engine.runner, chosen) if one.defines("allocate")]
        given = self._delivery.answer(request.route, self._combine(request, chosen, edits))
        return given | {"engine": str(self._api.socket), "partial": partial}

    async def _runtime(self, edits: Edits, request: LaunchRequest) -> list[str]:
        """The command that devplug-runtime hands over to; empty for its default."""
        if request.route != "runtime" or not edits.runtime:
            return []
        if (command := await self._containers.oci_runtime(edits.runtime)) is None:
            raise Refusal(f"the plugin needs the runtime {edits.runtime}; add it to daemon.json")
        return [] if command[0].endswith("devplug-runtime") else command

    def _combine(
        self, request: LaunchRequest, chosen: dict[str, list[str]], edits: list[Edits]
    ) -> Edits:
        own = {"DEVPLUG_ALLOCATION": request.id}
        for resource, ids in chosen.items():
            own[launches.ids_variable(resource)] = ",".join(ids)
        if request.route == "process":
            own["DEVPLUG_NODES"] = self._delivery.node_list(edits)
            edits = [Edits(env=one.env) for one in edits]
        try:
            return Edits(env=own).merge(*edits)
        except ValueError as error:
            raise Refusal(f"{error}; these devices cannot go into one container") from None
