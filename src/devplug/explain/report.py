"""One pod's verdict, with all that helps to understand it, as JSON values."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from devplug.explain.manifests import Workload
from devplug.explain.node_file import Description
from devplug.model.errors import suggest
from devplug.topology import Node, Verdict, admit
from devplug.topology.remedies import remedies
from devplug.topology.values import CPU, pod_request

STEPS_PER_SECOND = 2_000_000  # of a real 1.34 kubelet, roughly


def explain(description: Description, workload: Workload) -> dict[str, Any]:
    node, verdict = description.node, admit(description.node, workload.containers)
    changes = [] if verdict.admit else remedies(node, workload.containers)
    return {
        "pod": workload.name,
        "admit": verdict.admit,
        "reason": verdict.reason,
        "cause": verdict.cause,
        "mayVary": verdict.may_vary,
        "containers": list(map(dataclasses.asdict, verdict.containers)),
        "remedies": [remedy._asdict() for remedy in changes],
        "kubeletSteps": verdict.kubelet_steps,
        "warnings": [*_warnings(node, workload, verdict), *workload.notes],
        "nodeNotes": description.notes,
    }


def _warnings(node: Node, workload: Workload, verdict: Verdict) -> Iterator[str]:
    wanted = pod_request(workload.containers).keys()
    for resource in sorted(wanted - node.resources.keys() - {CPU}):
        hint = suggest(resource, node.resources.keys() - {CPU})
        yield (
            f"No device plugin here serves {resource}, so the kubelet passes over it, and the "
            f"scheduler will not choose this node unless something else advertises it; {hint}."
        )
    if CPU in node.resources and workload.shares_cpus:
        yield f"It gets no exclusive CPUs, since {workload.shares_cpus}."
    if (seconds := verdict.kubelet_steps / STEPS_PER_SECOND) >= 1:
        units = (unit for key in wanted - {CPU} for unit in node.resources.get(key, ()))
        spare = set(node.numa_nodes).difference(*(unit.numa or () for unit in units))
        many_nodes = len(spare) > 2 and not node.device_nodes_only
        cure = (
            "Kubernetes after 1.34 skips nodes without the device"
            if many_nodes
            else "fewer NUMA nodes or aligned resources would shorten that"
        )
        yield (
            f"A real kubelet would stall for about {_duration(seconds)}, over "
            f"{verdict.kubelet_steps:,} masks and combinations, and admit no other pod meanwhile; "
            f"{cure}."
        )


def _duration(seconds: float) -> str:
    units = ((365 * 86400, "years"), (86400, "days"), (3600, "hours"), (60, "minutes"))
    found = (f"{seconds / size:,.0f} {name}" for size, name in units if seconds >= 2 * size)
    return next(found, f"{seconds:.0f} s")
