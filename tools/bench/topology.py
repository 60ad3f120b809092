"""Times the topology model beside a real kubelet. Runs inside tools.realnode, with 8 NUMA nodes."""

import functools
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from devplug import Device, Plugin, Pool
from devplug.topology import Container, Node, Unit, admit
from tools.bench.placement import milliseconds

_RESOURCES = [f"example.com/{name}" for name in "abcd"]


class TwoPerNode(Plugin):
    def discover(self) -> Iterator[Pool]:
        for resource in _RESOURCES:
            yield Pool(resource, [Device(str(number), numa=number // 2) for number in range(16)])


def main() -> None:
    serve = [sys.executable, "-m", "devplug", "serve", "--log-level", "error"]
    with subprocess.Popen([*serve, "--plugin", "tools.bench.topology:TwoPerNode"]) as daemon:
        try:
            for label, counts in (("agreeing", [1, 1, 1]), ("disagreeing", [1, 1, 3])):
                real, own = _kubelet_milliseconds(label, counts), _model(8, range(8), counts)
                print(f"8 nodes, 3 resources, asking for {counts}: {own:.2f} ms", end="; ")
                print(f"the kubelet {real:,.0f} ms ({real / own:,.0f} times)")
        finally:
            daemon.terminate()
    for counts in ([1, 1, 1, 1], [7, 8, 9, 5]):
        print(f"8 nodes, 4 resources, asking for {counts}: {_model(8, range(8), counts):.2f} ms")
    print(f"34 nodes, 3 resources on 4 of them: {_model(34, range(4), [1, 3, 5]):.2f} ms")


def _model(nodes: int, with_devices: range, counts: list[int]) -> float:
    units = [Unit(f"{node}-{number}", [node]) for node in with_devices for number in range(2)]
    resources = dict.fromkeys(_RESOURCES, units)
    node = Node(numa_nodes=range(nodes), resources=resources, policy="best-effort")
    pod = [Container("main", dict(zip(_RESOURCES, counts, strict=False)))]
    return milliseconds(functools.partial(admit, node, pod))


def _kubelet_milliseconds(name: str, counts: list[int]) -> float:
    """From its first hints to its best one, by its own log."""
    limits = dict(zip(_RESOURCES, counts, strict=False))
    main = {"name": "main", "image": os.environ["REALNODE_IMAGE"], "resources": {"limits": limits}}
    spec = {"containers": [main], "restartPolicy": "Never"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    create = ["kubectl", "create", "-f", "-"]
    subprocess.run(create, input=json.dumps(pod), text=True, capture_output=True, check=True)
    log, deadline = Path(os.environ["REALNODE_LOGS"], "kubelet.log"), time.monotonic() + 120
    while time.monotonic() < deadline:
        time.sleep(1)
        lines = [line for line in log.read_text().splitlines() if f'pod="default/{name}"' in line]
        times = [_seconds(line) for line in lines if re.search(r'"(Best )?TopologyHints?"', line)]
        if any("Best TopologyHint" in line for line in lines):
            return (times[-1] - times[0]) % 86400 * 1000
    raise TimeoutError("the kubelet did not admit the pod")


def _seconds(line: str) -> float:
    hours, minutes, seconds = line.split()[1].split(":")
    return int(hours) * 3600 + int(minutes) * 60 + float(seconds)


if __name__ == "__main__":
    main()
