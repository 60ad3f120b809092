"""Finds GPUs that a running owner holds in a form that the config no longer offers."""

from collections.abc import Mapping, Set

from devplug.drivers.nvidia.layout import Gpu


class Holders:
    def __init__(self, in_use: Mapping[str, Set[str]]) -> None:
        self._forms: dict[str, set[tuple[str, bool]]] = {}  # by UUID: resource, and if a replica
        for resource, ids in in_use.items():
            for uuid, replica, _ in (key.partition("::") for key in ids):
                self._forms.setdefault(uuid, set()).add((resource, bool(replica)))

    def hold(self, gpu: Gpu) -> bool:
        return gpu.uuid in self._forms

    def conflict(self, gpu: Gpu, resource: str) -> str:
        """Why it cannot be offered under this resource now, or ""."""
        for earlier, shared in sorted(self._forms.get(gpu.uuid, ())):
            if shared != bool(gpu.replicas) or (earlier != resource and not shared):
                return f"still held as {'a shared' if shared else 'a whole'} {earlier}"
        if gpu.mig:
            return "its card is still held whole" if gpu.card.uuid in self._forms else ""
        sliced = any(one.uuid in self._forms for one in gpu.card.slices or ())
        return "one of its MIG slices is still held" if sliced else ""
