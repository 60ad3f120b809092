"""Times the Docker target beside a plain `docker run`. Runs inside tools.realnode."""

import compileall
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import devplug
from devplug import Device, DeviceNode, Edits, Plugin, Pool
from devplug_runtime import SOCKET, client

_RESOURCE = "example.com/board"
_BIN = Path(sys.executable).parent
_ROUNDS = 21


class Boards(Plugin):
    def discover(self) -> Iterator[Pool]:
        nodes = Edits(nodes=[DeviceNode("/dev/zero", container_path="/dev/board")])
        yield Pool(_RESOURCE, [Device(f"b{number}", edits=nodes) for number in range(8)])


def main() -> None:
    compileall.compile_dir(Path(devplug.__file__).parents[1], quiet=1)  # as installing does
    config = Path(os.environ["REALNODE_DOCKER_CONFIG"])
    runtimes = {"devplug": {"path": str(_BIN / "devplug-runtime")}}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"runtimes": runtimes}))
    subprocess.run(["realnode-dockerd", "restart"], check=True)
    serve = [str(_BIN / "devplug"), "serve", "--target", "docker", "--log-level", "error"]
    with subprocess.Popen([*serve, "--plugin", "tools.bench.docker:Boards"]) as daemon:
        try:
            client.ask(SOCKET, {"do": "status"}, patience=30)
            _launches()
            _hand_overs()
            _allocations()
        finally:
            daemon.terminate()


def _launches() -> None:
    rest = ["--rm", os.environ["REALNODE_IMAGE"], "true"]
    commands = {
        "docker run": ["docker", "run", "--device=/dev/zero:/dev/board", *rest],
        "devplug run": [
            str(_BIN / "devplug"),
            "run",
            "--request",
            _RESOURCE,
            "docker",
            "run",
            *rest,
        ],
        "devplug-runtime": [
            "docker",
            "run",
            "--runtime=devplug",
            f"-eDEVPLUG_REQUEST={_RESOURCE}",
            *rest,
        ],
    }
    times: dict[str, list[float]] = {name: [] for name in commands}
    for name in [*commands] * _ROUNDS:
        began = time.perf_counter()
        subprocess.run(commands[name], check=True)
        times[name].append((time.perf_counter() - began) * 1000)
    plain = statistics.median(times["docker run"])
    for name, samples in times.items():
        print(f"{name}: {(took := statistics.median(samples)):.0f} ms ({took / plain:.2f} times)")


def _hand_overs() -> None:
    """From Docker's own time for the removal, to the waiter's command having started."""
    run, times = [str(_BIN / "devplug"), "run", "--wait", "--request", f"{_RESOURCE}=8"], []
    watch = ["docker", "events", "--filter=event=destroy", "--format={{.TimeNano}}"]
    with subprocess.Popen(watch, stdout=subprocess.PIPE) as events:
        for _ in range(_ROUNDS):
            create = [*run, "docker", "create", os.environ["REALNODE_IMAGE"]]
            holder = subprocess.run(
                create, check=True, capture_output=True, text=True
            ).stdout.strip()
            with subprocess.Popen(
                [*run, "date", "+%s%N"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
            ) as waiter:
                assert waiter.stdout and waiter.stderr and events.stdout  # noqa: PT018
                waiter.stderr.readline()
                subprocess.run(["docker", "rm", holder], check=True, capture_output=True)
                times.append((int(waiter.stdout.read()) - int(events.stdout.readline())) / 1e6)
        events.terminate()
    print(f"removal to next start: {statistics.median(times):.0f} ms, at most {max(times):.0f}")


def _allocations() -> None:
    times = []
    for number in range(10_500):
        key, began = f"{number:012}", time.perf_counter()
        client.ask(
            SOCKET, {"do": "allocate", "id": key, "route": "process", "requests": {_RESOURCE: 1}}
        )
        times.append((time.perf_counter() - began) * 1000)
        client.ask(SOCKET, {"do": "release", "id": key, "force": True})
    first, last = statistics.median(times[:500]), statistics.median(times[-500:])
    print(f"an allocation: {first:.1f} ms at first, {last:.1f} ms after 10,000")


if __name__ == "__main__":
    main()
