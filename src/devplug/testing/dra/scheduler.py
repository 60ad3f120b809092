"""Chooses a claim's devices from the published slices: the first that no other claim has."""

from collections.abc import Mapping
from typing import Any

from devplug.kube.api import Object
from devplug.testing.dra.api_server import ApiServer
from devplug.testing.pods import Rejected

NODE = "node"
SLICES, CLAIMS = "resourceslices", "resourceclaims"


def published(api: ApiServer, driver: str) -> list[Object] | None:
    """The devices of the pool's newest generation; None while some of its slices are missing."""
    specs = [one["spec"] for one in api.select(SLICES, {"spec.driver": driver})[0]]
    newest = max((spec["pool"]["generation"] for spec in specs), default=0)
    specs = [spec for spec in specs if spec["pool"]["generation"] == newest]
    if specs and len(specs) != specs[0]["pool"]["resourceSliceCount"]:
        return None
    return [device for spec in specs for device in spec.get("devices") or ()]


def choose(api: ApiServer, driver: str, count: int) -> list[Object]:
    taken = {
        result["device"]
        for claim in api.select(CLAIMS, {})[0]
        for result in claim["status"]["allocation"]["devices"]["results"]
        if result["driver"] == driver
    }
    free = [one for one in published(api, driver) or () if one["name"] not in taken]
    if len(free) < count:
        why = f"cannot allocate all claims: {count} of {driver} needed, {len(free)} free"
        raise Rejected(why, "Unschedulable")
    return free[:count]


def claim(
    name: str, uid: str, chosen: Mapping[str, list[Object]], params: Mapping[str, Any] | None
) -> Object:
    """A pod's claim as the scheduler leaves it, with one request for each driver."""
    requests, results, config = [], [], []
    for number, (driver, devices) in enumerate(chosen.items()):
        request = f"request{number}"
        exactly = {"deviceClassName": driver, "count": len(devices)}
        requests.append({"name": request, "exactly": exactly})
        results += [
            {"request": request, "driver": driver, "pool": NODE, "device": one["name"]}
            for one in devices
        ]
        if params is not None:
            opaque = {"driver": driver, "parameters": dict(params)}
            config.append({"source": "FromClaim", "requests": [request], "opaque": opaque})
    here = {"key": "metadata.name", "operator": "In", "values": [NODE]}
    return {
        "metadata": {"name": name, "namespace": "default"},
        "spec": {"devices": {"requests": requests}},
        "status": {
            "allocation": {
                "devices": {"results": results, "config": config},
                "nodeSelector": {"nodeSelectorTerms": [{"matchFields": [here]}]},
            },
            "reservedFor": [{"resource": "pods", "name": name, "uid": uid}],
        },
    }
