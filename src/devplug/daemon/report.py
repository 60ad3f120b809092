"""Pools and allocations as JSON values, for `devices` and `status`."""

import dataclasses
import time
from typing import Any

from devplug.engine.holds import Offer
from devplug.ledger.records import Record
from devplug.model.devices import Device
from devplug.model.edits import DeviceNode, Mount


def pool(offer: Offer, plugin: str) -> dict[str, Any]:
    return {
        "resource": offer.pool.resource,
        "plugin": plugin,
        "policy": offer.pool.policy,
        **health(offer),
        "devices": [_device(device, offer.trouble(device)) for device in offer.pool.devices],
    }


def health(offer: Offer) -> dict[str, int]:
    """Counted in IDs, as the kubelet counts."""
    unhealthy = sum(bool(offer.hold(key)) for key in offer.pool.by_id)
    return {"healthy": len(offer.pool.by_id) - unhealthy, "unhealthy": unhealthy}


def allocation(record: Record) -> dict[str, Any]:
    held = record.allocation
    return {
        "id": held.id,
        "resource": held.resource,
        "ids": held.ids,
        "owner": held.owner and dataclasses.asdict(held.owner),
        "state": record.state,
        "ageSeconds": max(0, round(time.time() - record.created)),
    }


def _device(device: Device, trouble: str) -> dict[str, Any]:
    paths: list[DeviceNode | Mount] = [*device.edits.nodes, *device.edits.mounts]
    return {
        "id": device.id,
        "replicas": len(device.ids),
        "healthy": not trouble,
        "reason": trouble,
        "numa": device.numa_nodes,
        "parent": device.parent,
        "attributes": dict(device.attributes),
        "paths": [{"host": path.host_path, "container": path.container_path} for path in paths],
    }
