"""Gives a pod its devices as the kubelet does without a topology policy.

Where the real one chooses at random, this takes the lowest IDs, so that tests repeat.
"""

from collections import defaultdict
from typing import Any

import grpc
from google.protobuf.message import Message

from devplug.model.edits import DeviceNode, Edits, Mount
from devplug.testing.manager import Grant, Manager
from devplug.testing.pods import Container, Pod, Rejected
from devplug.wire import deviceplugin_pb2 as pb


def allocate(manager: Manager, pod: Pod) -> None:
    reusable: defaultdict[str, set[str]] = defaultdict(set)
    for container in pod.containers:
        answers = []
        for resource, count in container.limits.items():
            if not count:
                continue
            ids = _pick(manager, resource, count, reusable[resource])
            request = pb.AllocateRequest(container_requests=[{"ids": ids}])
            try:
                answers += _call(manager, resource, "Allocate", request).container_responses[:1]
            except Rejected:
                manager.recount()
                raise
            with manager.lock:
                manager.grants.append(Grant(pod.uid, container.name, resource, ids))
            container.ids[resource] = ids
            if container.init:
                reusable[resource].update(ids)
            else:
                reusable[resource].difference_update(ids)
        if len(answers) < len(container.ids):
            raise Rejected("Allocate answered for no container")
        container.edits = _combine(answers)
        manager.write_checkpoint()


def start(manager: Manager, container: Container) -> None:
    for resource, ids in container.ids.items():
        client = manager.clients.get(resource)
        if not client or client.options.pre_start_required:
            _call(manager, resource, "PreStartContainer", pb.PreStartContainerRequest(ids=ids), 30)


def _pick(manager: Manager, resource: str, count: int, reusable: set[str]) -> list[str]:
    taken = sorted(reusable)[:count]
    with manager.lock:
        manager.reclaim()
        if not (client := manager.clients.get(resource)):
            raise Rejected(f"{resource} is not registered; these are: {sorted(manager.clients)}")
        free = sorted(manager.healthy(resource) - manager.in_use[resource])
    if (needed := count - len(taken)) > len(free):
        raise Rejected(f"{count} of {resource} requested, and {len(free) + len(taken)} available")
    preferred: set[str] = set()
    if needed and client.options.get_preferred_allocation_available:
        request = pb.PreferredAllocationRequest()
        request.container_requests.add(
            available_ids=free + taken, must_include_ids=taken, allocation_size=count
        )
        answer = _call(manager, resource, "GetPreferredAllocation", request)
        preferred = {key for one in answer.container_responses[:1] for key in one.ids}
    ids = taken + sorted(free, key=lambda key: key not in preferred)[:needed]
    with manager.lock:
        manager.in_use[resource].update(ids)
    return ids


def _call(
    manager: Manager, resource: str, method: str, request: Message, timeout: float | None = None
) -> Any:
    if not (client := manager.clients.get(resource)):
        raise Rejected(f"{method} failed: {resource} is not registered")
    try:
        return client.call(method, request, timeout)
    except grpc.RpcError as error:
        raise Rejected(f"{method} failed: {error.details()}") from None
    except ValueError:
        raise Rejected(f"{method} failed: the connection has closed") from None


def _combine(answers: list[pb.ContainerAllocateResponse]) -> Edits:
    """For a path or name given twice, the first wins."""
    nodes: dict[str, DeviceNode] = {}
    mounts: dict[str, Mount] = {}
    for answer in answers:
        for node in answer.devices:
            path = node.container_path
            given = DeviceNode(node.host_path, container_path=path, permissions=node.permissions)
            nodes.setdefault(path, given)
        for mount in answer.mounts:
            path = mount.container_path
            bound = Mount(mount.host_path, container_path=path, read_only=mount.read_only)
            mounts.setdefault(path, bound)
    return Edits(
        nodes=list(nodes.values()),
        mounts=list(mounts.values()),
        env={key: text for one in reversed(answers) for key, text in one.envs.items()},
        annotations={
            key: text for one in reversed(answers) for key, text in one.annotations.items()
        },
        cdi=[device.name for answer in answers for device in answer.cdi_devices],
    )
