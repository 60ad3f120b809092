"""Times prepare and unprepare at several pool sizes. Runs inside tools.realnode."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from devplug import Device, DeviceNode, Edits, Plugin, Pool
from devplug.wire import dra_pb2 as pb
from devplug.wire import rpc

_SIZES, _ROUNDS = (8, 1_000, 10_000), 200


class Boards(Plugin):
    poll_interval = None

    def discover(self) -> Iterator[Pool]:
        size, edits = int(os.environ["BOARDS"]), Edits(nodes=[DeviceNode("/dev/zero")])
        yield Pool(f"example.com/b{size}", [Device(f"b:{n}", edits=edits) for n in range(size)])


def main() -> None:
    node, daemons, channels = os.environ["REALNODE_NAME"], [], {}
    serve = [sys.executable, "-m", "devplug", "serve", "--target=dra", "--log-level=error"]
    registry = Path("/var/lib/kubelet/plugins_registry")
    try:
        for size in _SIZES:
            known, began = set(registry.glob("*.sock")), time.perf_counter()
            env = os.environ | {"BOARDS": str(size), "NODE_NAME": node}
            flags = "--plugin=tools.bench.dra:Boards", f"--state-dir=/var/lib/devplug{size}"
            daemons.append(subprocess.Popen([*serve, *flags], env=env))
            while len(slices := _slices(size)) < -(-size // 128):
                time.sleep(0.05)
            print(f"{size:,} devices: published in {time.perf_counter() - began:.1f} s")
            (path,) = set(registry.glob("*.sock")) - known
            channel = grpc.insecure_channel(rpc.address(path), rpc.CHANNEL_OPTIONS)
            channels[size] = channel, _claim(slices[-1]["spec"])
        times: dict[int, list[float]] = {size: [] for size in _SIZES}
        for size in _SIZES * _ROUNDS:
            times[size].append(_prepare(*channels[size]))
        least = statistics.median(times[_SIZES[0]])
        for size, daemon in zip(_SIZES, daemons, strict=True):
            took, status = statistics.median(times[size]), Path(f"/proc/{daemon.pid}/status")
            memory = int(status.read_text().split("RssAnon:")[1].split()[0]) / 1024
            print(f"{size:,}: prepare {took:.1f} ms ({took / least:.2f} times), {memory:.0f} MiB")
    finally:
        for daemon in daemons:
            daemon.terminate()


def _kubectl(*arguments: str, body: object = None) -> Any:
    command = ["kubectl", *arguments, "-o", "json"]
    return json.loads(subprocess.check_output(command, input=json.dumps(body).encode()))


def _slices(size: int) -> Any:
    selector = f"--field-selector=spec.driver=b{size}.example.com"
    return _kubectl("get", "resourceslices", selector)["items"]


def _claim(spec: Any) -> pb.ClaimsRequest:
    """Allocated as the scheduler would."""
    name = spec["driver"]
    requests = [{"name": "one", "exactly": {"deviceClassName": name}}]
    claim = {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaim",
        "metadata": {"name": name},
    }
    made = _kubectl("create", "-f", "-", body=claim | {"spec": {"devices": {"requests": requests}}})
    result = {"request": "one", "driver": name, "pool": spec["pool"]["name"]}
    results = [result | {"device": spec["devices"][-1]["name"]}]
    status = json.dumps({"status": {"allocation": {"devices": {"results": results}}}})
    _kubectl("patch", "resourceclaim", name, "--subresource=status", "--type=merge", "-p", status)
    uid = made["metadata"]["uid"]
    return pb.ClaimsRequest(claims=[pb.Claim(namespace="default", name=name, uid=uid)])


def _prepare(channel: grpc.Channel, request: pb.ClaimsRequest) -> float:
    service, began = pb.DESCRIPTOR.services_by_name["DRAPlugin"], time.perf_counter()
    (answer,) = rpc.stub(channel, service, "NodePrepareResources")(request).claims.values()
    took = (time.perf_counter() - began) * 1000
    if answer.error:
        sys.exit(answer.error)
    rpc.stub(channel, service, "NodeUnprepareResources")(request)
    return took


if __name__ == "__main__":
    main()
