"""Which of the free devices a launch gets."""

from devplug.engine.core import Engine
from devplug.engine.holds import Kind, Offer, Unavailable
from devplug.model.allocations import Request
from devplug.model.errors import Refusal, suggest
from devplug.placement.alignment import on_one_node
from devplug.targets.host.launches import LaunchRequest


def despite(request: LaunchRequest) -> Kind | None:
    """Docker answers no call until it has restarted its containers, which may need devices."""
    return "unknown" if request.route == "runtime" else None


def offers(engine: Engine, request: LaunchRequest) -> dict[str, Offer]:
    return {resource: engine.offer(resource, despite(request)) for resource in request.requests}


def free(engine: Engine, offer: Offer) -> list[str]:
    taken = engine.leases.taken(offer.pool.resource)
    return [key for key in offer.pool.by_id if key not in taken and not offer.hold(key)]


def check_possible(engine: Engine, request: LaunchRequest) -> None:
    for resource, count in request.requests.items():
        if resource not in engine.resources:
            if down := [name for name, one in engine.runners.items() if one.inventory is None]:
                why = engine.runners[down[0]].allocator.blocked or f"{down[0]} has not started"
                raise Refusal(f"{resource!r:.300} is not offered now: {why}; see devplug status")
            hint = suggest(resource, engine.resources)
            raise Refusal(f"no resource is named {resource!r:.300}; {hint}")
        if count > (most := len(engine.offer(resource).pool.by_id)):
            raise Refusal(f"{count} of {resource} can never be had: this host has {most}")


async def choose(engine: Engine, request: LaunchRequest) -> dict[str, list[str]]:
    """By each plugin's preference, among the devices of one NUMA node if that has enough."""
    asks = [
        Request(pool=offer.pool, available=free(engine, offer), count=request.requests[resource])
        for resource, offer in offers(engine, request).items()
    ]
    if asks[1:] or not asks[0].pool.policy:  # alone, a policy knows better
        asks = on_one_node(asks)
    chosen = {}
    for ask in asks:
        if len(ask.available) < ask.count or not (ids := await engine.prefer(ask)):
            raise Unavailable(f"{ask.pool.resource} has just lost devices; try again")
        chosen[ask.pool.resource] = ids
    return chosen
