"""Times a pod's start on the real kubelet, beside the Go peer. Runs inside tools.realnode."""

import compileall
import contextlib
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import devplug

_ROUNDS = 50


def main() -> None:
    compileall.compile_dir(Path(devplug.__file__).parent, quiet=1)  # as installing does
    own = [str(Path(sys.executable).with_name("devplug")), "compat", "generic"]
    programs = {"devplug": own, "peer": [sys.argv[1]], "control": [sys.argv[1]]}
    with contextlib.ExitStack() as stack:
        for name, command in programs.items():
            device = {"name": name, "groups": [{"count": 8, "paths": [{"path": "/dev/zero"}]}]}
            flags = "--domain=example.com", "--listen=127.0.0.1:0", f"--device={json.dumps(device)}"
            started = subprocess.Popen([*command, *flags], stdout=subprocess.DEVNULL)
            stack.callback(started.terminate)
        times: dict[str, list[float]] = {name: [] for name in programs}
        chance = random.Random(1)
        for _ in range(_ROUNDS + 1):
            for name in chance.sample(list(programs), len(programs)):
                times[name].append(_start(name))
    peer = statistics.median(times["peer"][1:])  # the first round waits for registration
    for name, samples in times.items():
        low, middle, high = statistics.quantiles(samples[1:], n=4)
        print(
            f"{name}: {middle:.0f} ms ({middle / peer:.3f} times; quartiles {low:.0f}, {high:.0f})"
        )


def _start(resource: str) -> float:
    """From the request until the container's command writes to a pipe on the host."""
    pipe = Path("/run/started")
    os.mkfifo(pipe)
    main = {
        "name": "main",
        "image": os.environ["REALNODE_IMAGE"],
        "command": ["sh", "-c", "echo > /started"],
        "resources": {"limits": {f"example.com/{resource}": 1}},
        "volumeMounts": [{"name": "pipe", "mountPath": "/started"}],
    }
    volumes = [{"name": "pipe", "hostPath": {"path": str(pipe)}}]
    spec = {"restartPolicy": "Never", "containers": [main], "volumes": volumes}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "timed"}, "spec": spec}
    create = ["kubectl", "create", "--raw=/api/v1/namespaces/default/pods", "-f", "-"]
    began = time.perf_counter()
    subprocess.run(create, input=json.dumps(pod).encode(), check=True, capture_output=True)
    pipe.read_bytes()
    took = time.perf_counter() - began
    subprocess.run(["kubectl", "delete", "pod", "timed"], check=True, capture_output=True)
    pipe.unlink()
    return took * 1000


if __name__ == "__main__":
    main()
