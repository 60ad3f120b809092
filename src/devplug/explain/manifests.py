"""Finds the pods in Kubernetes manifests, and what the kubelet's managers make of their limits."""

import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from devplug.config.document import Document
from devplug.explain.quantities import quantity
from devplug.model.errors import BadInput, ConfigError, KeyPath, suggest
from devplug.topology import Container
from devplug.topology.values import CPU

MAX_PODS = 200

_SIDES = ("limits", "requests")
_NATIVE = ("cpu", "memory", "ephemeral-storage")

Amounts = dict[str, Fraction]


class Workload(NamedTuple):
    name: str  # such as Deployment/web
    uid: str
    containers: list[Container]
    notes: list[str]
    shares_cpus: str  # why a container that asks for CPUs gets no exclusive ones


class _Written(NamedTuple):
    name: str
    kind: Literal["app", "init", "sidecar"]
    limits: Amounts
    requests: Amounts


def workloads(documents: list[Document]) -> list[Workload]:
    found: list[Workload] = []
    for document in documents:
        with document.locating():
            for name, uid, path, spec in _pod_specs(document.data, (), "", ""):
                found.append(_workload(name, uid, path, spec))
                if len(found) > MAX_PODS:
                    raise BadInput(f"{document.source} has more than {MAX_PODS} pods; give fewer")
    if not found:
        raise BadInput(
            f"{documents[0].source} has no `containers`; give a Pod, or a workload with one"
        )
    return found


def _pod_specs(
    value: Any, path: KeyPath, name: str, uid: str
) -> Iterator[tuple[str, str, KeyPath, Any]]:
    """By shape, so that Lists, CronJobs and custom workloads need no rules of their own."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _pod_specs(item, (*path, index), name, uid)
    elif isinstance(value, dict):
        metadata = value["metadata"] if isinstance(value.get("metadata"), dict) else {}
        if (label := metadata.get("name") or metadata.get("generateName")) and not name:
            name, uid = f"{value.get('kind') or 'Pod'}/{label}", str(metadata.get("uid") or "")
        if "containers" in value or "initContainers" in value:
            yield name or "Pod", uid, path, value
        elif value.get("kind") != "CustomResourceDefinition":
            for key, item in value.items():
                if key not in ("metadata", "status", "data"):
                    yield from _pod_specs(item, (*path, key), name, uid)


def _workload(name: str, uid: str, path: KeyPath, spec: dict[str, Any]) -> Workload:
    if not spec.get("containers"):
        raise ConfigError("expected at least one container", path=(*path, "containers"))
    written = [
        _container(item, (*path, key, index), init=key == "initContainers")
        for key in ("initContainers", "containers")
        for index, item in enumerate(_shaped(spec.get(key), list, (*path, key)))
    ]
    if len({one.name for one in written}) < len(written):
        raise ConfigError("two containers have one name; rename one", path=path)
    guaranteed = all(
        one.limits.get(key) and one.requests.get(key, one.limits[key]) == one.limits[key]
        for one in written
        for key in ("cpu", "memory")
    )
    shares = ""
    if spec.get("resources"):
        shares = "it has pod-level resources"
    elif not guaranteed:
        shares = "it is not Guaranteed: each container must request its cpu and memory limits"
    containers = []
    for one in written:
        limits = {key: int(count) for key, count in one.limits.items() if _is_extended(key)}
        # The kubelet rounds up to thousandths before it asks whether the number is whole.
        if not shares and (millis := math.ceil(one.limits[CPU] * 1000)) % 1000 == 0:
            limits[CPU] = millis // 1000
        containers.append(Container(one.name, limits, kind=one.kind))
    notes = ["Its resource claims are left out: DRA takes no part in NUMA alignment."]
    wants_cpus = any(CPU in one.limits for one in written)
    return Workload(
        name, uid, containers, notes * bool(spec.get("resourceClaims")), shares * wants_cpus
    )


def _container(value: Any, path: KeyPath, *, init: bool) -> _Written:
    container = _shaped(value, dict, path)
    if container.get("name") in (None, ""):
        raise ConfigError("expected the key 'name', with a value", path=path)
    for key in container:
        if key != "resources" and key.lower() in ("resource", "resources", *_SIDES):
            raise ConfigError("expected `resources`, with `limits` under it", path=(*path, key))
    resources = _shaped(container.get("resources"), dict, path := (*path, "resources"))
    for key in resources.keys() - {*_SIDES, "claims"}:
        raise ConfigError(f"unknown key; {suggest(key, (*_SIDES, 'claims'))}", path=(*path, key))
    limits, requests = (_amounts(resources.get(side), (*path, side)) for side in _SIDES)
    for key, count in requests.items():
        if _is_extended(key) and limits.get(key) != count:
            message = "a device's request must equal its limit; give only the limit"
            raise ConfigError(message, path=(*path, "requests", key))
    sidecar = container.get("restartPolicy") == "Always"
    kind: Literal["app", "init", "sidecar"] = (
        "app" if not init else "sidecar" if sidecar else "init"
    )
    return _Written(str(container["name"]), kind, limits, requests)


def _amounts(value: Any, path: KeyPath) -> Amounts:
    amounts = {}
    for key, text in _shaped(value, dict, path).items():
        try:
            amounts[key] = quantity(text)
        except ValueError as error:
            raise ConfigError(str(error), path=(*path, key)) from None
        if "/" not in key and key not in _NATIVE and not key.startswith("hugepages-"):
            message = (
                f"unknown resource; a device's is domain/name, or else {suggest(key, _NATIVE)}"
            )
            raise ConfigError(message, path=(*path, key))
        if _is_extended(key) and amounts[key].denominator != 1:
            raise ConfigError(f"expected a whole number of devices, not {text}", path=(*path, key))
    return amounts


def _is_extended(resource: str) -> bool:
    return "/" in resource


def _shaped(value: Any, shape: type, path: KeyPath) -> Any:
    if not isinstance(value, shape | None):
        raise ConfigError(f"expected a {'list' if shape is list else 'mapping'}", path=path)
    return value or shape()
