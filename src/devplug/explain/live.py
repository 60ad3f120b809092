"""The node that devplug runs on, read without changing it.

The pod resources List is never called: it can make the kubelet give one device to two pods.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from devplug.explain import kubelet_config
from devplug.explain.node_file import Description
from devplug.kubelet import checkpoint
from devplug.kubelet.directories import plugin_dir, running_root
from devplug.kubelet.paths import CHECKPOINT
from devplug.linux import numa, sysfs
from devplug.linux.cgroups import PodCgroup
from devplug.model.errors import BadInput
from devplug.topology import Node, Unit
from devplug.topology.remedies import RESERVED
from devplug.topology.values import CPU
from devplug.wire import podresources_pb2 as pb
from devplug.wire import rpc


class LiveNode:
    """The devices of `own_uids`, the pods that are asked about, count as free."""

    def __init__(self, root: Path, kubelet_dir: Path, own_uids: set[str]) -> None:
        self._root, self._dir, self._own = root, running_root(kubelet_dir), own_uids
        self._notes: dict[str, None] = {}
        logs = (name.split("_") for name in sysfs.names(root / "var/log/pods"))
        self._names = {parts[2]: f"{parts[0]}/{parts[1]}" for parts in logs if len(parts) == 3}

    def describe(self, config_file: Path | None) -> Description:
        allocatable = self._allocatable()
        settings, version = kubelet_config.find(self._root, self._dir, config_file)
        if settings is None:
            self._note("The kubelet's config was not found; give --kubelet-config or --policy.")
        settings, layout = settings or {}, numa.layout(self._root)
        if not layout:
            self._note(f"{self._root} shows no NUMA nodes in sysfs, so one is assumed.")
        resources = self._devices(allocatable)
        cpu_options = _enabled(settings, "cpuManagerPolicyOptions")
        if cpus := list(self._cpus(allocatable, layout)):
            resources[CPU] = cpus
            for option in sorted(cpu_options - {"align-by-socket", "strict-cpu-reservation"}):
                self._note(f"The CPU manager's option {option} is not modelled.")
        memory = self._state("memory_manager_state").get("policyName")
        if "Static" in (memory, settings.get("memoryManagerPolicy")):
            self._note(
                "This kubelet's memory manager is Static, and that is not modelled: it may refuse "
                "a Guaranteed pod, or choose other nodes."
            )
        if version is None and settings.get("topologyManagerPolicy") == "best-effort":
            self._note(
                "The kubelet's version is unknown, so 1.34 is assumed; see --device-nodes-only."
            )
        closest = "prefer-closest-numa-nodes" in _enabled(settings, "topologyManagerPolicyOptions")
        rows = [one.distances for one in layout]
        try:
            node = Node(
                numa_nodes=[one.id for one in layout] or [0],
                resources=resources,
                policy=settings.get("topologyManagerPolicy") or "none",
                scope=settings.get("topologyManagerScope") or "container",
                distances=rows if rows and all(len(row) == len(rows) for row in rows) else None,
                prefer_closest=closest,
                sockets=[one.socket for one in layout]
                if "align-by-socket" in cpu_options
                else None,
                device_nodes_only=(version or 0) > 34,
            )
        except ValueError as error:
            raise BadInput(f"cannot model this node: {error}; describe it with --node") from None
        return Description(node, list(self._notes))

    def _allocatable(self) -> Any:
        path = self._dir / "pod-resources/kubelet.sock"
        service = pb.DESCRIPTOR.services_by_name["PodResourcesLister"]
        options = (*rpc.CHANNEL_OPTIONS, ("grpc.max_receive_message_length", 16 * rpc.MAX_MESSAGE))
        try:
            with grpc.insecure_channel(rpc.address(path), options) as channel:
                ask = rpc.stub(channel, service, "GetAllocatableResources")
                return ask(pb.AllocatableResourcesRequest(), timeout=10)
        except grpc.RpcError as error:
            raise BadInput(
                f"no kubelet answers at {path} ({error.code().name}); run this as root on the "
                "node, or give --kubelet-dir or --node FILE"
            ) from None

    def _devices(self, allocatable: Any) -> dict[str, list[Unit]]:
        nodes: dict[str, dict[str, set[int]]] = {}
        for listed in allocatable.devices:  # once for each of a device's nodes
            for key in listed.device_ids:
                own = nodes.setdefault(listed.resource_name, {}).setdefault(key, set())
                own.update(node.id for node in listed.topology.nodes)
        healthy = {(resource, key) for resource, keys in nodes.items() for key in keys}
        owners: dict[tuple[str, str], str] = {}
        if (stored := checkpoint.load(path := plugin_dir(self._dir) / CHECKPOINT)) is None:
            self._note(f"{path} cannot be read, so every device counts as free.")
        else:
            for resource in stored.resources:
                nodes.setdefault(resource, {})
            for entry in stored.entries:
                owner, resource = self._owner(entry.pod), entry.resource
                for node, keys in entry.by_node.items() if owner else ():
                    for key in keys:
                        owners[resource, key] = owner
                        if (resource, key) not in healthy:
                            own = nodes.setdefault(resource, {}).setdefault(key, set())
                            own.update([int(node)] if node.isdecimal() else [])
        if nodes:
            self._note(
                "The kubelet does not show unhealthy devices that no pod holds. It counts them "
                "in how few nodes would do, so if there are any, it may be stricter than this."
            )
        return {
            resource: [
                Unit(
                    key,
                    sorted(keys[key]) or None,
                    healthy=(resource, key) in healthy,
                    in_use=(resource, key) in owners,
                    owner=owners.get((resource, key), ""),
                )
                for key in sorted(keys)
            ]
            for resource, keys in sorted(nodes.items())
        }

    def _cpus(self, allocatable: Any, layout: list[numa.NumaNode]) -> Iterator[Unit]:
        state = self._state("cpu_manager_state")
        if state.get("policyName") != "static" and not allocatable.cpu_ids:
            return
        if not state:
            self._note("cpu_manager_state cannot be read, so no CPU counts as taken.")
        owners = {
            cpu: owner
            for uid, containers in (state.get("entries") or {}).items()
            if (owner := self._owner(uid))
            for text in containers.values()
            for cpu in numa.cpu_list(text)
        }
        exclusive = set(allocatable.cpu_ids)
        for node in layout:
            for cpu in node.cpus:
                owner = owners.get(cpu, "") if cpu in exclusive else RESERVED
                yield Unit(str(cpu), [node.id], in_use=bool(owner), owner=owner)

    def _owner(self, uid: str) -> str:
        """Nothing for a pod that has ended, which the kubelet's files may still list."""
        name, cgroup = f"pod {self._names.get(uid, uid)}", PodCgroup(self._root, uid)
        if uid in self._own:
            self._note(f"What {name} holds counts as free, as if it were created anew.")
            return ""
        if cgroup.in_sight():
            return name if cgroup.exists() else ""
        self._note("Pods' cgroups are out of sight, so a finished pod may still count as a holder.")
        gone = os.path.isdir(self._dir / "pods") and not os.path.exists(self._dir / "pods" / uid)
        return "" if gone else name

    def _state(self, name: str) -> dict[str, Any]:
        try:
            state = json.loads((self._dir / name).read_bytes())
        except (OSError, ValueError):
            return {}
        return state if isinstance(state, dict) else {}

    def _note(self, text: str) -> None:
        self._notes[text] = None


def _enabled(settings: dict[str, Any], key: str) -> set[str]:
    options = settings[key] if isinstance(settings.get(key), dict) else {}
    return {name for name, value in options.items() if str(value).lower() in ("1", "t", "true")}
