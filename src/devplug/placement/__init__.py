"""Choose which of the available devices a request gets. Pure: no I/O and no state.

`replicas` reduces a request to a `Choice` among distinct devices, and the pool's policy makes it.
"""

from devplug.model.allocations import Request
from devplug.model.names import some
from devplug.placement.choice import Policy, in_pool_order
from devplug.placement.linked import linked
from devplug.placement.packed import packed
from devplug.placement.replicas import choose_ids
from devplug.placement.spread import spread

__all__ = ["impossible", "place"]

_POLICIES: dict[str | None, Policy] = {
    None: in_pool_order,
    "packed": packed,
    "spread": spread,
    "linked": linked,
}


def impossible(request: Request) -> str | None:
    """Say why the request cannot be met, or return None if it can.

    Required IDs count as available, and repeated IDs count once.
    """
    return _obstacle(request, {*request.available, *request.required})


def place(request: Request) -> list[str]:
    """Return `count` IDs, the required ones first, or none if the request is impossible.

    The order of `request.available` has no effect, because the kubelet's is random.
    """
    available = {*request.available, *request.required}
    if _obstacle(request, available):
        return []
    required = list(dict.fromkeys(request.required))
    if len(required) == request.count:
        return required
    pool, count = request.pool, request.count - len(required)
    return required + choose_ids(pool, available, required, count, _POLICIES[pool.policy])


def _obstacle(request: Request, available: set[str]) -> str | None:
    resource, count = request.pool.resource, request.count
    if count <= 0:
        return f"a request for {resource} must be for 1 or more, not {count}"
    if unknown := available.difference(request.pool.by_id):
        return f"{resource} does not offer {some(sorted(unknown))}"
    if (required := len(set(request.required))) > count:
        return f"a request for {count} of {resource} cannot include {required} required IDs"
    if len(available) < count:
        return f"a request for {count} of {resource} exceeds the {len(available)} available"
    return None
