"""The image in generic-device-plugin's place, under the limits of that program's manifest."""

import json
import re
import urllib.request
from pathlib import Path

import pytest
import yaml
from e2e.cluster import Pod, allocatable, control_kubelet, kubectl, until
from e2e.images import devplug_image

SERIAL, FUSE = "envelope.example.com/serial", "envelope.example.com/fuse"
RESOURCES = {
    "serial": [{"paths": [{"path": f"/dev/{name}*"}]} for name in ("ttyUSB", "ttyACM", "rfcomm")],
    "video": [{"paths": [{"path": "/dev/video0"}]}],
    "fuse": [{"count": 10, "paths": [{"path": "/dev/fuse"}]}],
    "audio": [{"count": 10, "paths": [{"path": "/dev/snd"}]}],
    "capture": [{"paths": [{"path": "/dev/snd/controlC0"}, {"path": "/dev/snd/pcmC0D0c"}]}],
}
MOUNTS = {"plugins": "/var/lib/kubelet/device-plugins", "dev": "/dev"}


@pytest.fixture
def plugin(mknod, daemons):
    mknod("/dev/fuse")
    mknod("/dev/ttyUSB0")
    devices = (yaml.safe_dump({"name": name, "groups": one}) for name, one in RESOURCES.items())
    probe = {"httpGet": {"path": "/health", "port": 8080}, "periodSeconds": 2, "timeoutSeconds": 5}
    main = {
        "name": "main",
        "image": devplug_image(),
        "imagePullPolicy": "Never",
        "args": ["--domain=envelope.example.com", *(f"--device={one}" for one in devices)],
        "resources": {"limits": {"cpu": "50m", "memory": "20Mi"}},
        "readinessProbe": probe,
        "livenessProbe": probe | {"initialDelaySeconds": 30},
        "securityContext": {"privileged": True, "readOnlyRootFilesystem": True},
        "terminationMessagePath": "/termination-log",
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in MOUNTS.items()],
    }
    volumes = [{"name": name, "hostPath": {"path": path}} for name, path in MOUNTS.items()]
    yield Pod("plugin", containers=[main], volumes=volumes, restartPolicy="Always")
    print(kubectl("logs", "plugin"))


def metrics(pod):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{pod.status['podIP']}:8080/metrics", timeout=20) as response:
        return response.read().decode()


def memory(pod):
    """The container's cgroup, in MiB."""
    key = pod.status["containerStatuses"][0]["containerID"].partition("//")[2]
    top = Path("/sys/fs/cgroup")
    (group,) = [*top.glob(f"memory/kubepods/**/{key}"), *top.glob(f"kubepods/**/{key}")]
    v2 = (group / "memory.max").exists()
    names = ("max", "peak") if v2 else ("limit_in_bytes", "max_usage_in_bytes")
    limit, peak = (int((group / f"memory.{name}").read_text()) for name in names)
    private = re.search(r"(?m)^(?:anon|rss) (\d+)", (group / "memory.stat").read_text())[1]
    return {"limit": limit / 2**20, "peak": peak / 2**20, "private": int(private) / 2**20}


def test_it_serves_pods_within_20_mib(plugin, mknod, capsys):
    until(lambda: allocatable(FUSE) == 10 and allocatable(SERIAL) == 1, 120)
    first = Pod("first", {SERIAL: 1, FUSE: 1}).reach("Running")
    metrics(plugin)
    control_kubelet("restart")
    mknod("/dev/ttyUSB1")
    until(lambda: allocatable(SERIAL) == 2 and allocatable(FUSE) == 10)
    second = Pod("second", {SERIAL: 1, FUSE: 1}).reach("Running")
    assert [pod.run("echo /dev/ttyUSB*")[-1] for pod in (first, second)] == ["0", "1"]
    first.delete()
    Pod("third", {SERIAL: 1}).reach("Running")
    assert f'generic_device_plugin_allocations_total{{resource="{SERIAL}"}} 3' in metrics(plugin)
    until(lambda: plugin.status["containerStatuses"][0]["ready"])
    found = memory(plugin)
    with capsys.disabled():
        print("\nMiB:", json.dumps({name: round(size, 1) for name, size in found.items()}))
    assert (plugin.restarts, found["limit"]) == (0, 20)
