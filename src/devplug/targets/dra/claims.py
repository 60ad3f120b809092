"""What a ResourceClaim asks of one driver on this node."""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple

from devplug.kube.api import Api, ApiError, Kind, Object
from devplug.model.allocations import Owner
from devplug.model.errors import Refusal

CLAIM = Kind("resource.k8s.io", "ResourceClaim", True)

_PAUSES = (0.2, 0.5, 1, 2, 4)  # the kubelet would not ask again for a minute
_TIMEOUT = 10.0


class Wanted(NamedTuple):
    devices: list[str]  # by their DRA names
    params: Mapping[str, Any]


class Claim(NamedTuple):
    asks: dict[str, Wanted]  # by request
    pods: list[str]  # the UIDs for which it is reserved


class Gone(Refusal):
    """The claim no longer exists."""


async def fetch(api: Api, driver: str, node: str, owner: Owner) -> Claim:
    """Raises Gone, ApiError or Refusal."""
    found = await _get(api, owner)
    if (uid := found["metadata"]["uid"]) != owner.id:
        raise Gone(f"{owner} has been made anew: its UID is {uid}, not {owner.id}")
    status = found.get("status") or {}
    chosen = (status.get("allocation") or {}).get("devices") or {}
    asks: dict[str, Wanted] = {}
    for result in chosen.get("results") or ():
        if (result["driver"], result["pool"]) == (driver, node):
            if result.get("adminAccess"):
                raise Refusal(f"{owner} asks for adminAccess, which devplug does not give")
            request = result["request"]
            ask = asks.setdefault(request, Wanted([], _params(chosen, driver, request)))
            ask.devices.append(result["device"])
    return Claim(asks, [one["uid"] for one in status.get("reservedFor") or ()])


async def _get(api: Api, owner: Owner) -> Object:
    pauses = iter(_PAUSES)
    try:
        async with asyncio.timeout(_TIMEOUT):
            while True:
                try:
                    return await api.get(CLAIM, owner.name, owner.namespace)
                except ApiError as error:
                    if error.code == 404:
                        raise Gone(f"{owner} does not exist") from None
                    if not error.passing or (pause := next(pauses, None)) is None:
                        raise
                await asyncio.sleep(pause)
    except TimeoutError:
        raise ApiError(f"cannot get {owner}: the API server is silent for {_TIMEOUT:g} s") from None


def _params(chosen: Object, driver: str, request: str) -> dict[str, Any]:
    """Key by key: the claim's outrank the class's, and later ones outrank earlier ones."""
    merged: dict[str, Any] = {}
    names = {request, request.partition("/")[0]}  # an alternative is request/alternative
    for config in sorted(chosen.get("config") or (), key=lambda one: one["source"] == "FromClaim"):
        opaque, requests = config.get("opaque") or {}, config.get("requests")
        if opaque.get("driver") == driver and (not requests or names.intersection(requests)):
            if not isinstance(opaque["parameters"], dict):
                raise Refusal(f"the parameters of the request {request} must be a JSON object")
            merged |= opaque["parameters"]
    return merged
