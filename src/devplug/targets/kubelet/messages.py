"""The model's values as the kubelet's messages."""

import base64
from collections.abc import Iterable

from google.protobuf.message import DecodeError

from devplug.engine.holds import Offer
from devplug.model.edits import DeviceNode, Edits
from devplug.model.errors import Refusal
from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire.rpc import MAX_MESSAGE

ACCEPTS = frozenset({"nodes", "mounts", "env", "annotations", "cdi"})

_UNHEALTHY_EXTRA = len("Unhealthy") - len("Healthy") + 1  # the entry's length may need a byte more


def device_list(offer: Offer) -> bytes:
    """Refuses a list that would outgrow the kubelet's limit if its devices turned unhealthy."""
    message, room = pb.ListAndWatchResponse(), 0
    add = message.devices.add
    # Sorted, so that a plugin which finds the same devices in another order causes no update.
    for key, device in sorted(offer.pool.by_id.items()):
        healthy = not offer.hold(key)
        entry = add(id=key, health="Healthy" if healthy else "Unhealthy")
        room += healthy * _UNHEALTHY_EXTRA
        if device.numa is not None:
            for node in device.numa_nodes:
                entry.topology.nodes.add(id=node)
    encoded = message.SerializeToString()
    if len(encoded) + room > MAX_MESSAGE:
        raise Refusal(
            f"the {len(offer.pool.by_id):,} IDs of {offer.pool.resource} need "
            f"{len(encoded) + room:,} bytes, and the kubelet takes {MAX_MESSAGE:,} (4 MiB); use "
            "shorter IDs, fewer replicas or several resources"
        )
    return encoded


def keep_listed(previous: bytes, offer: Offer) -> bytes:
    """The last list that fitted, with today's health, so that running pods keep their IDs."""
    message = pb.ListAndWatchResponse.FromString(previous)
    for entry in message.devices:
        healthy = entry.id in offer.pool.by_id and not offer.hold(entry.id)
        entry.health = "Healthy" if healthy else "Unhealthy"
    return message.SerializeToString()


def allocate_response(containers: Iterable[Edits]) -> bytes:
    response = pb.AllocateResponse()
    for edits in containers:
        _add_edits(response.container_responses.add(), edits)
    if len(encoded := response.SerializeToString()) > MAX_MESSAGE:
        raise Refusal(
            f"the answer needs {len(encoded):,} bytes, and the kubelet takes {MAX_MESSAGE:,} "
            "(4 MiB); give a container fewer nodes, mounts or variables"
        )
    return encoded


def needs_cdi_names(edits: Edits) -> bool:
    """Not if annotations carry them too."""
    annotated = {name for value in edits.annotations.values() for name in value.split(",")}
    return not annotated.issuperset(edits.cdi)


def given_nodes(answer: str) -> Edits | None:
    """From a container's answer as the checkpoint has it, which may be any plugin's."""
    try:
        stored = pb.ContainerAllocateResponse.FromString(base64.b64decode(answer))
        paths = {one.host_path for one in stored.devices}
        return Edits(nodes=[*map(DeviceNode, sorted(paths))]) if answer else None
    except (ValueError, DecodeError):
        return None


def _add_edits(answer: pb.ContainerAllocateResponse, edits: Edits) -> None:
    for node in edits.nodes:
        answer.devices.add(
            host_path=node.host_path,
            container_path=node.container_path,
            permissions=node.permissions,
        )
    for mount in edits.mounts:
        answer.mounts.add(
            host_path=mount.host_path,
            container_path=mount.container_path,
            read_only=mount.read_only,
        )
    for name in edits.cdi:
        answer.cdi_devices.add(name=name)
    for name, value in edits.env.items():
        answer.envs[name] = value
    for name, value in edits.annotations.items():
        answer.annotations[name] = value
