"""A machine and a pod, as the kubelet's topology manager sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, get_args

from devplug.model.frozen import mapping, nothing, put, sequence

CPU = "cpu"
MAX_NODES = 64  # the width of the kubelet's masks

Policy = Literal["none", "best-effort", "restricted", "single-numa-node"]
Scope = Literal["container", "pod"]


@dataclass(frozen=True)
class Hint:
    """A set of NUMA nodes, or None for no affinity."""

    numa: Sequence[int] | None
    preferred: bool

    def __post_init__(self) -> None:
        if self.numa is not None:
            put(self, "numa", tuple(sorted({*sequence("numa", self.numa, int)})))


@dataclass(frozen=True)
class Unit:
    """One device ID, or one CPU. `numa` is None without topology, and empty for an empty one."""

    id: str
    numa: Sequence[int] | None = None
    _: KW_ONLY
    healthy: bool = True
    in_use: bool = False
    owner: str = ""

    def __post_init__(self) -> None:
        if self.numa is not None:
            put(self, "numa", sequence("numa", self.numa, int))


@dataclass(frozen=True, kw_only=True)
class Node:
    """A machine and its kubelet's settings.

    `resources["cpu"]` turns the static CPU policy on; reserved CPUs are in use. `sockets`, the
    socket of each NUMA node, turns its align-by-socket option on. `distances` has a row for each of
    `numa_nodes`. With `device_nodes_only`, hints are built as after Kubernetes 1.34.
    """

    numa_nodes: Sequence[int]
    resources: Mapping[str, Sequence[Unit]] = field(default_factory=nothing, hash=False)
    policy: Policy = "none"
    scope: Scope = "container"
    distances: Sequence[Sequence[int]] | None = None
    prefer_closest: bool = False
    sockets: Sequence[int] | None = None
    device_nodes_only: bool = False

    def __post_init__(self) -> None:
        nodes = sequence("numa_nodes", self.numa_nodes, int)
        if not nodes or len({*nodes}) < len(nodes) or not all(0 <= n < MAX_NODES for n in nodes):
            raise ValueError(f"expected different NUMA nodes from 0 to 63, not {list(nodes)[:70]}")
        put(self, "numa_nodes", nodes)
        for name, kind in (("policy", Policy), ("scope", Scope)):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}")
        units = {key: sequence(key, value, Unit) for key, value in self.resources.items()}
        put(self, "resources", mapping("resources", units))
        for resource, listed in units.items():
            if len({unit.id for unit in listed}) < len(listed):
                raise ValueError(f"{resource} lists an ID twice")
        if any(
            len(cpu.numa or ()) != 1 or not {*(cpu.numa or ())} <= {*nodes}
            for cpu in units.get(CPU, ())
        ):
            raise ValueError("each CPU must be on exactly one of the NUMA nodes")
        if self.prefer_closest and self.distances is None:
            raise ValueError("preferring the closest nodes needs their distances")
        rows = self.distances
        if rows is not None and {len(rows), *map(len, rows)} != {len(nodes)}:
            raise ValueError(f"distances must have {len(nodes)} rows of {len(nodes)} numbers")
        if self.sockets is not None and len(self.sockets) != len(nodes):
            raise ValueError(
                f"sockets must have one number for each of the {len(nodes)} NUMA nodes"
            )


@dataclass(frozen=True)
class Container:
    """`limits["cpu"]` counts exclusive CPUs. `held` has the IDs that it was given earlier."""

    name: str
    limits: Mapping[str, int] = field(default_factory=nothing, hash=False)
    _: KW_ONLY
    kind: Literal["app", "init", "sidecar"] = "app"
    held: Mapping[str, Sequence[str]] = field(default_factory=nothing, hash=False)

    def __post_init__(self) -> None:
        put(self, "limits", mapping("limits", self.limits))
        put(self, "held", mapping("held", self.held))
        if not all(type(count) is int and count >= 0 for count in self.limits.values()):
            raise ValueError(f"limits must be whole numbers of 0 or more, not {dict(self.limits)}")
        if self.kind not in ("app", "init", "sidecar"):
            raise ValueError("kind must be one of app, init, sidecar")


def pod_request(containers: Sequence[Container]) -> dict[str, int]:
    """The most that is needed at one time. Sidecars run beside all that starts after them."""
    lasting: dict[str, int] = {}
    peak: dict[str, int] = {}
    for container in containers:
        for resource, count in container.limits.items():
            together = lasting.get(resource, 0) + count
            peak[resource] = max(peak.get(resource, 0), together)
            if container.kind != "init":
                lasting[resource] = together
    return peak
