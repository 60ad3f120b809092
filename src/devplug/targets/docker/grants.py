"""Makes a lease: all of its allocations, or none."""

import logging
import re
from typing import Any

from devplug.engine.allocator import Brief
from devplug.engine.core import Engine, Holding
from devplug.model.edits import Edits
from devplug.model.errors import Refusal
from devplug.plugin import defines
from devplug.targets.docker import leases
from devplug.targets.docker.api import DockerApi
from devplug.targets.docker.containers import Containers
from devplug.targets.docker.delivery import Delivery
from devplug.targets.docker.leases import Caller, Lease, Terms
from devplug.targets.docker.owners import OwnerTracker
from devplug.targets.docker.supply import Supply

log = logging.getLogger("devplug")

_EVERYTHING = frozenset({"nodes", "mounts", "env", "annotations", "cdi", "volumes", "runtime"})
_ACCEPTS = {
    "run": _EVERYTHING,
    "runtime": _EVERYTHING - {"cdi", "volumes"},  # Docker has dealt with both before it calls
    "process": frozenset({"env"}),
}


class Grants:
    def __init__(
        self,
        engine: Engine,
        api: DockerApi,
        containers: Containers,
        supply: Supply,
        owners: OwnerTracker,
        delivery: Delivery,
    ) -> None:
        self._engine, self._api, self._containers = engine, api, containers
        self._supply, self._owners, self._delivery = supply, owners, delivery

    async def make(self, terms: Terms, caller: Caller) -> dict[str, Any]:
        chosen, parts, edits = await self._supply.choose(terms.requests), [], []
        # A plain process has the host's nodes and files already.
        needless = _EVERYTHING if terms.route == "process" else frozenset()
        brief = Brief(_ACCEPTS[terms.route], needless, leases.notes(terms, caller))
        try:
            for resource, ids in chosen.items():
                if not (runner := self._engine.resources.get(resource)):
                    raise Refusal(f"{resource} is no longer offered")
                allocator = runner.allocator
                record, own = await allocator.allocate(resource, ids, brief)
                parts.append(Holding(allocator, record))
                edits.append(own)
            Lease(parts).seal(_combine(terms, chosen, edits, self._delivery))
            answer = await self.deliver(Lease(parts))
        except Exception:
            if parts:
                self._owners.end(Lease(parts))
            self._engine.runtime.metrics.refusals.update((resource,) for resource in chosen)
            raise
        self._engine.runtime.metrics.allocations.update((resource,) for resource in chosen)
        log.info("allocated %s to %s as %s", chosen, caller.user, terms.id)
        return answer

    async def deliver(self, lease: Lease) -> dict[str, Any]:
        """The last steps, which bear repeating for a client that asks again after a crash."""
        if (edits := lease.edits) is None:
            raise Refusal("the allocation was left half-made")
        given = self._delivery.answer(lease.terms.route, edits)
        runtime = await self._runtime(edits, lease.terms)
        for volume in edits.volumes:
            await self._api.create_volume(volume.name, volume.driver)
        for allocator, record in lease.parts:
            held = record.allocation
            await allocator.pre_start(held.resource, held.ids, held.accepts)
        return given | {"runtime": runtime, "engine": str(self._api.socket)}

    async def preview(self, terms: Terms) -> dict[str, Any]:
        """Without `allocate`, which would prepare the devices."""
        chosen, edits, partial = await self._supply.choose(terms.requests), [], []
        for resource, ids in chosen.items():
            offer = self._supply.offer(resource)
            edits += [offer.pool.edits, *(device.edits for device in offer.devices(ids))]
            if defines((runner := self._engine.resources[resource]).hooks.plugin, "allocate"):
                partial.append(runner.name)
        given = self._delivery.answer(terms.route, _combine(terms, chosen, edits, self._delivery))
        return given | {"engine": str(self._api.socket), "partial": partial}

    async def _runtime(self, edits: Edits, terms: Terms) -> list[str]:
        """The command that devplug-runtime hands over to; empty for its default."""
        if terms.route != "runtime" or not edits.runtime:
            return []
        if (command := await self._containers.oci_runtime(edits.runtime)) is None:
            raise Refusal(f"the plugin needs the runtime {edits.runtime}; add it to daemon.json")
        return [] if command[0].endswith("devplug-runtime") else command


def _combine(
    terms: Terms, chosen: dict[str, list[str]], edits: list[Edits], delivery: Delivery
) -> Edits:
    own = {"DEVPLUG_ALLOCATION": terms.id}
    for resource, ids in chosen.items():
        own[f"DEVPLUG_IDS_{re.sub('[^A-Z0-9]', '_', resource.upper())}"] = ",".join(ids)
    if terms.route == "process":
        own["DEVPLUG_NODES"] = delivery.node_list(edits)
        edits = [Edits(env=one.env) for one in edits]
    try:
        return Edits(env=own).merge(*edits)
    except ValueError as error:
        raise Refusal(f"{error}; these devices cannot go into one container") from None
