"""Choose which of the available devices a request gets. Pure: no I/O and no state."""

from devplug.model.allocations import Request

__all__ = ["impossible", "place"]


def impossible(request: Request) -> str | None:
    """Say why the request cannot be met, or return None if it can."""
    required = set(request.required)
    offered = required.union(request.available)
    if request.count <= 0:
        return f"the count must be 1 or more, not {request.count}"
    if unknown := offered.difference(request.pool.by_id):
        return f"{request.pool.resource} does not offer {min(unknown)!r}"
    if len(required) > request.count:
        return f"{len(required)} required but only {request.count} requested"
    if len(offered) < request.count:
        return f"{request.count} requested but only {len(offered)} available"
    return None


def place(request: Request) -> list[str]:
    """Return `count` IDs, the required ones first, or none if the request is impossible."""
    if impossible(request):
        return []
    free = set(request.available)
    rest = [offered for offered in request.pool.by_id if offered in free]
    return list(dict.fromkeys([*request.required, *rest]))[: request.count]
