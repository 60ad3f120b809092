"""The generic driver and the daemon's self-healing, against the real kubelet."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml
from e2e.cluster import Pod, allocatable, container, control_kubelet, until
from machines import EXAMPLES, Machine


def serve(daemons, tmp_path, name, *flags):
    device = {"name": name, "groups": [{"paths": [{"path": "/dev/e2e*", "mountPath": "/dev/it"}]}]}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"generic": {"domain": "example.com", "devices": [device]}}))
    daemon = daemons("serve", "--config", config, *flags)
    until(lambda: "registered" in daemon.log)
    return daemon


def test_the_example_plugin_gives_a_pod_its_camera_and_not_the_other(daemons, mknod):
    mknod("/dev/video0")
    mknod("/dev/video1", 7)
    daemons("serve", "--plugin", "cameras:Cameras", cwd=EXAMPLES)
    pod = Pod("viewer", {"example.com/camera": 1}).reach("Running")
    (camera,) = pod.run("ls /dev/video*").split()
    assert pod.run(f"head -c 4 {camera} | wc -c") == "4"


def test_a_device_is_unplugged_and_returns(daemons, mknod, tmp_path):
    mknod("/dev/e2e0")
    serve(daemons, tmp_path, "replug")
    until(lambda: allocatable("example.com/replug") == 1)
    os.unlink("/dev/e2e0")
    until(lambda: allocatable("example.com/replug") == 0)
    pod = Pod("patient", {"example.com/replug": 1})
    until(pod.is_unschedulable)
    mknod("/dev/e2e0")
    assert pod.reach("Running").run("head -c 4 /dev/it | wc -c") == "4"


@pytest.mark.parametrize("route", ["direct", "watcher"])
def test_it_outlives_an_absent_and_a_killed_kubelet(daemons, mknod, tmp_path, route):
    mknod("/dev/e2e0")
    control_kubelet("stop")
    device = {"name": route, "groups": [{"count": 2, "paths": [{"path": "/dev/e2e0"}]}]}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump({"generic": {"devices": [device]}}))
    daemon = daemons("serve", "--config", tmp_path / "c.yaml", "--registration", route)
    assert not until(daemon.status)["ready"]
    control_kubelet("start")
    first = Pod("before", {f"devic.es/{route}": 1}).reach("Running")
    control_kubelet("kill")
    until(lambda: not daemon.status()["ready"])
    control_kubelet("start")
    until(lambda: daemon.status()["ready"])
    Pod("after", {f"devic.es/{route}": 1}).reach("Running")
    assert (first.status["phase"], first.restarts) == ("Running", 0)


@pytest.mark.parametrize("route", ["direct", "watcher"])
@pytest.mark.parametrize("leaver", ["old", "new"])
def test_one_of_two_overlapping_instances_ends(daemons, mknod, tmp_path, leaver, route):
    mknod("/dev/e2e0")
    name = f"overlap-{leaver}-{route}"
    old = serve(daemons, tmp_path, name, "--registration", route)
    new = serve(daemons, tmp_path, name, "--registration", route)
    gone, staying = (old, new) if leaver == "old" else (new, old)
    gone.end(signal.SIGTERM if leaver == "old" else signal.SIGKILL)
    until(lambda: staying.log.count("registered example") > 1 and staying.status()["ready"])
    mknod("/dev/e2e1")
    until(lambda: allocatable(f"example.com/{name}") == 2)
    Pod("user", {f"example.com/{name}": 1}).reach("Running")


def test_a_restarted_container_finds_its_usb_stick_under_a_new_tty(daemons, mknod, tmp_path):
    (tmp_path / "dev").symlink_to("/dev")
    machine = Machine(tmp_path)

    def plug(port, serial, number, tty, minor):
        nodes, make = [("tty", tty)], lambda path: mknod(path, minor)
        machine.plug(port, "0403", "6001", number, serial, nodes=nodes, make=make)

    plug("1-1", "MINE", 2, "ttyUSB0", 5)
    daemon = daemons("serve", "--config", EXAMPLES / "usb.yaml", "--root", tmp_path)
    example = yaml.safe_load((EXAMPLES / "pod.yaml").read_text())["spec"]["containers"][0]
    script = "until [ -e /tmp/end ]; do sleep 0.1; done"
    main = container("main", example["resources"]["limits"], script)
    pod = Pod("modem", containers=[main], restartPolicy="Always").reach("Running")
    assert pod.run("stat -c %T /dev/modem") == "5"

    machine.unplug("1-1")
    plug("1-1", "OTHER", 3, "ttyUSB0", 7)
    plug("1-2", "MINE", 4, "ttyUSB1", 8)

    def health():
        (pool,) = (one for one in daemon.status()["pools"] if one["resource"].endswith("modem"))
        return pool["healthy"], pool["unhealthy"]

    until(lambda: health() == (1, 1))  # the other stick has the node that the pod was given
    pod.run("(sleep 0.2; touch /tmp/end) >/dev/null 2>&1 &")
    until(lambda: pod.restarts == 1 and pod.status["containerStatuses"][0]["ready"])
    assert pod.run("stat -c %T /dev/modem") == "8"
    assert Path("/dev/ttyUSB1").stat().st_rdev == os.makedev(1, 8)
