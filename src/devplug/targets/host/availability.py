"""Which devices are free, and which of them a request gets."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping

from devplug.engine.core import Engine
from devplug.engine.holds import Offer
from devplug.engine.preference import prefer
from devplug.model.allocations import Request
from devplug.model.devices import Device, Pool
from devplug.model.errors import Refusal, suggest
from devplug.targets.host import launches
from devplug.targets.host.containers import Containers


class Supply:
    def __init__(self, engine: Engine, containers: Containers) -> None:
        self._engine, self._containers = engine, containers

    def offer(self, resource: str) -> Offer:
        """With the devices of running containers that devplug did not start held back."""
        if (runner := self._engine.resources.get(resource)) is None:
            return Offer(Pool(resource, ()))
        offer, held = runner.offer(resource), launches.held(self._engine)
        own = {lease.container for lease in held.values() if lease.terms.route == "run"}
        users = {
            used: one.name
            for one in self._containers.all.values()
            if one.running
            and one.id not in own
            and not (one.lease in held and not held[one.lease].container)
            for used in self._containers.uses.get(one.id, ())
        }
        busy = _busy(offer.pool, users) if users else {}
        renamed = self._held_under_other_names(offer.pool)
        return dataclasses.replace(offer, withheld={**busy, **renamed, **offer.withheld})

    def _held_under_other_names(self, pool: Pool) -> dict[str, str]:
        """After a config edit, or in two resources, one device has two IDs. They are taken for
        one if all the nodes of either are among the other's."""
        others = [
            (signs, held.resource, device)
            for held in (record.allocation for _, record in self._engine.holdings())
            if held.resource != pool.resource or not pool.by_id.keys() >= {*held.ids}
            for device in held.devices
            # A device that was shared counts once it is no longer offered so.
            if (signs := _signs(device, shared_too=held.resource == pool.resource))
        ]
        if not others:
            return {}
        own = {device.id: _signs(device) for device in pool.devices}
        alike = Counter(own.values())
        return {
            device.id: f"held under another name, in {resource}"
            for device in pool.devices
            if (mine := own[device.id]) and alike[mine] == 1
            for theirs, resource, other in others
            if (mine <= theirs or theirs <= mine) and not _are_siblings(device, other)
        }

    def free(self, offer: Offer) -> list[str]:
        """A device stays taken until its release has succeeded."""
        resource = offer.pool.resource
        taken = {
            key
            for _, record in self._engine.holdings()
            if record.allocation.resource == resource
            for key in record.allocation.ids
        }
        offered = offer.pool.by_id.items()
        return [key for key, device in offered if key not in taken and not offer.trouble(device)]

    def check_possible(self, requests: Mapping[str, int]) -> None:
        for resource, count in requests.items():
            if (runner := self._engine.resources.get(resource)) is None:
                hint = suggest(resource, self._engine.resources)
                raise Refusal(f"no resource is named {resource!r:.300}; {hint}")
            if count > (most := len(runner.offer(resource).pool.by_id)):
                raise Refusal(f"{count} of {resource} can never be had: this host has {most}")

    async def choose(self, requests: Mapping[str, int]) -> dict[str, list[str]]:
        """By each plugin's preference, among the devices of one NUMA node if that has enough."""
        offers = {resource: self.offer(resource) for resource in requests}
        asks = [
            Request(pool=offer.pool, available=self.free(offer), count=requests[resource])
            for resource, offer in offers.items()
        ]
        if asks[1:] or not asks[0].pool.policy:  # alone, a policy knows better
            asks = _on_one_node(asks)
        chosen = {}
        for ask in asks:
            runner = self._engine.resources.get(resource := ask.pool.resource)
            if not runner or not (ids := await prefer(runner.hooks, ask)):
                raise Refusal(f"{resource} has just lost devices; try again")
            chosen[resource] = ids
        return chosen


def _on_one_node(asks: list[Request]) -> list[Request]:
    """The node with the least to spare, so that roomy ones are kept for larger requests."""

    def near(ask: Request, node: int) -> Request:
        places = ((key, ask.pool.by_id[key].numa_nodes) for key in ask.available)
        return dataclasses.replace(
            ask, available=[key for key, own in places if node in own or not own]
        )

    nodes = {node for ask in asks for device in ask.pool.devices for node in device.numa_nodes}
    options = ([near(ask, node) for ask in asks] for node in sorted(nodes))
    enough = (one for one in options if all(len(ask.available) >= ask.count for ask in one))
    return min(enough, key=lambda one: sum(len(ask.available) for ask in one), default=asks)


def _are_siblings(one: Device, other: Device) -> bool:
    """Slices of one card may have no node but the card's."""
    return bool(one.parent) and one.parent == other.parent and one.id != other.id


def _signs(device: Device, *, shared_too: bool = False) -> frozenset[str]:
    """How a use of it shows. A shared device has none: one more user takes nothing away."""
    paths = (os.path.realpath(node.host_path) for node in device.edits.nodes)
    return frozenset(() if device.replica_ids and not shared_too else (*paths, *device.edits.cdi))


def _busy(pool: Pool, users: Mapping[str, str]) -> dict[str, str]:
    """A node that several devices have, such as a control node, says nothing of any one."""
    signs = {one.id: {one.id, *_signs(one)} for one in pool.devices if not one.replica_ids}
    counts = Counter(sign for own in signs.values() for sign in own)
    directories = [used for used in users if used.endswith("/")]
    return {
        key: f"in use by the container {users[used]}, outside devplug"
        for key, own in signs.items()
        for sign in own
        for used in (sign, *(one for one in directories if sign.startswith(one)))
        if counts[sign] == 1 and used in users
    }
