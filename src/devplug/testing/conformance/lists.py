"""Checks of what ListAndWatch sends. They look at messages, and call nothing."""

from collections import Counter
from collections.abc import Callable, Sequence

from devplug.model.names import MAX_ID_LENGTH, some
from devplug.testing.conformance.results import Failed, Skipped
from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire import rpc

Lists = Sequence[pb.ListAndWatchResponse]

_MAX_NODES = 64  # the kubelet's NUMA masks have this many bits


def device_ids(lists: Lists) -> str:
    faults = []
    if _where(lists, lambda device: not device.id):
        faults.append("an ID is empty; give each device a name that lasts across restarts")
    if long := _where(lists, lambda device: len(device.id) > MAX_ID_LENGTH):
        faults.append(f"over the protocol's {MAX_ID_LENGTH} characters: {some(long)}; hash them")
    counts = (Counter(device.id for device in message.devices) for message in lists)
    if repeated := sorted({key for count in counts for key in count if count[key] > 1}):
        faults.append(
            f"listed more than once, but counted once: {some(repeated)}; "
            "give each replica an ID of its own"
        )
    if faults:
        raise Failed(". Also, ".join(faults))
    return f"distinct, and of 1 to {MAX_ID_LENGTH} characters"


def device_health(lists: Lists) -> str:
    states = {device.health for device in _devices(lists)}
    if odd := sorted(states - {"Healthy", "Unhealthy"}):
        raise Failed(
            f"the kubelet takes health {some(odd)} for unhealthy; "
            "send exactly 'Healthy' or 'Unhealthy'"
        )
    return "each is Healthy or Unhealthy"


def list_size(lists: Lists) -> str:
    size = max(message.ByteSize() for message in lists)
    if size > rpc.MAX_MESSAGE:
        raise Failed(
            f"a list has {size:,} bytes, and the kubelet ends the stream above "
            f"{rpc.MAX_MESSAGE:,}; list fewer devices, or shorten their IDs"
        )
    return f"{size:,} of at most {rpc.MAX_MESSAGE:,} bytes"


def topology(lists: Lists) -> str:
    if empty := _where(lists, lambda one: one.HasField("topology") and not one.topology.nodes):
        raise Failed(
            f"a topology without nodes, which some kubelets can place nowhere: {some(empty)}; "
            "leave the field out when the node is unknown"
        )
    nodes = sorted({node.id for device in _devices(lists) for node in device.topology.nodes})
    if odd := [node for node in nodes if not 0 <= node < _MAX_NODES]:
        on_it = _where(lists, lambda one: any(node.id == odd[0] for node in one.topology.nodes))
        raise Failed(
            f"on NUMA node {odd[0]}, which no topology policy can satisfy: {some(on_it)}; "
            f"give a node from 0 to {_MAX_NODES - 1}, or no topology where sysfs says -1"
        )
    return f"on NUMA nodes {', '.join(map(str, nodes))}" if nodes else "no device names a node"


def _devices(lists: Lists) -> list[pb.Device]:
    if not (devices := [device for message in lists for device in message.devices]):
        raise Skipped("the list is empty; run this where the plugin finds devices")
    return devices


def _where(lists: Lists, test: Callable[[pb.Device], object]) -> list[str]:
    return sorted({device.id for device in _devices(lists) if test(device)})
