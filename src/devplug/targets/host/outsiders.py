"""Containers that no launch in the ledger accounts for."""

from collections.abc import Iterator

from devplug.engine.core import Engine
from devplug.engine.leases import Ask, LeaseOptions
from devplug.engine.surroundings import Use
from devplug.model.allocations import Owner
from devplug.model.device_index import id_name
from devplug.model.footprint import shared
from devplug.targets.host import launches
from devplug.targets.host.containers import Container, Containers
from devplug.targets.host.launches import Caller, LaunchRequest

_NOBODY = Caller(0, "root", 0, "unknown")


def uses(engine: Engine, containers: Containers) -> Iterator[Use]:
    """Of those that were started without devplug."""
    users = [one for one in containers.all.values() if one.running and containers.uses(one)]
    held = launches.held(engine) if users else {}
    for one in users:
        own = (launch for launch in held.values() if launch.request.route == "run")
        if not any(launch.is_for(one.id, one.label) for launch in own):
            found = containers.inspected[one.id]
            ids = (id_name(plugin, key) for plugin in engine.runners for key in found.ids)
            named = shared((*found.names, *found.ids, *ids))
            yield Use(named, f"in use by the container {one.name}, outside devplug")


def adopt(engine: Engine, containers: Containers, resource: str) -> None:
    """Those that devplug launched before its state was lost."""
    known = {one.notes["terms"]["id"] for one in engine.leases.records(resource)}
    for one in containers.all.values():
        if (
            one.label
            and one.label not in known
            and (ids := _ids(engine, containers, one, resource))
        ):
            request = LaunchRequest(id=one.label, route="run", requests={resource: len(ids)})
            notes = launches.notes(request, _NOBODY, containers.docker)
            owner = Owner(kind="container", id=one.id, namespace=_NOBODY.user, name=one.name)
            options = LeaseOptions(launches.ACCEPTS["run"], owner=owner)
            engine.leases.adopt([Ask(resource, ids, notes=notes)], options)


def _ids(engine: Engine, containers: Containers, container: Container, resource: str) -> list[str]:
    """An image from `docker commit` has the label and the variables too, but not the nodes."""
    if not (found := containers.inspected.get(container.id)):
        return []
    by_id, taken = engine.offer(resource).pool.by_id, engine.leases.taken(resource)
    listed = found.variables.get(launches.ids_variable(resource), "").split(",")
    ids = [key for key in dict.fromkeys(listed) if key in by_id and key not in taken]
    return ids if found.names or not any(by_id[key].edits.nodes for key in ids) else []
