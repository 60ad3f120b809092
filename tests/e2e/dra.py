"""Claims and slices on the real API server, and a caller that plays the kubelet's part."""

import json

import grpc
from e2e.api_server import api
from e2e.cluster import Pod, container, kubectl

from devplug.wire import dra_pb2, registration_pb2, rpc

RESOURCE_API = "/apis/resource.k8s.io/v1"
CLAIMS = f"{RESOURCE_API}/namespaces/default/resourceclaims"
NUMA_NODE = "resource.kubernetes.io/numaNode"


def slices(driver):
    return api("GET", f"{RESOURCE_API}/resourceslices?fieldSelector=spec.driver={driver}")["items"]


def offered(driver):
    """Each device's attributes, by name; None while the pool is absent or half-written."""
    specs = [one["spec"] for one in slices(driver)]
    pools = {json.dumps(spec["pool"]) for spec in specs}
    if len(pools) != 1 or specs[0]["pool"]["resourceSliceCount"] != len(specs):
        return None
    return {
        device["name"]: {
            name: next(iter(one.values())) for name, one in device["attributes"].items()
        }
        for spec in specs
        for device in spec.get("devices") or ()
    }


def ask(name, driver, count=1, where=None):
    selectors = [{"cel": {"expression": where}}] if where else []
    return {
        "name": name,
        "exactly": {"deviceClassName": driver, "count": count, "selectors": selectors},
    }


def claim(name, *requests, **more):
    spec = {"devices": {"requests": requests, **more}}
    return api("POST", CLAIMS, {"metadata": {"name": name}, "spec": spec})["metadata"]


def pod_with(name, claim_name, script="sleep 3600 & wait", **spec):
    main = container("main", None, script) | {"resources": {"claims": [{"name": "own"}]}}
    claims = [{"name": "own", "resourceClaimName": claim_name}]
    return Pod(name, containers=[main], resourceClaims=claims, **spec)


def chosen(claim_name):
    results = api("GET", f"{CLAIMS}/{claim_name}")["status"]["allocation"]["devices"]["results"]
    return [one["device"] for one in results]


def apply(text):
    kubectl("apply", "-f", "-", stdin=text)


def allocated(name, driver, pool, config=(), extra=None, **devices):
    """A claim as the scheduler leaves it, with each request's devices."""
    made = claim(name, *(ask(request, driver, len(names)) for request, names in devices.items()))
    results = [
        {"request": request, "driver": driver, "pool": pool, "device": device} | (extra or {})
        for request, names in devices.items()
        for device in names
    ]
    status = {"allocation": {"devices": {"results": results, "config": config}}}
    api("PATCH", f"{CLAIMS}/{name}/status", {"status": status})
    return {key: made[key] for key in ("namespace", "name", "uid")}


class Caller:
    def __init__(self, path):
        self._channel = grpc.insecure_channel(rpc.address(path), rpc.CHANNEL_OPTIONS)
        service = registration_pb2.DESCRIPTOR.services_by_name["Registration"]
        accepted = registration_pb2.RegistrationStatus(plugin_registered=True)
        rpc.stub(self._channel, service, "NotifyRegistrationStatus")(accepted, wait_for_ready=True)

    def prepare(self, *claims):
        return self._call("NodePrepareResources", claims)

    def unprepare(self, *claims):
        return self._call("NodeUnprepareResources", claims)

    def _call(self, method, claims):
        stub = rpc.stub(self._channel, dra_pb2.DESCRIPTOR.services_by_name["DRAPlugin"], method)
        answers = stub(dra_pb2.ClaimsRequest(claims=claims), timeout=45).claims
        assert set(answers) == {one["uid"] for one in claims}
        return [answers[one["uid"]] for one in claims]
