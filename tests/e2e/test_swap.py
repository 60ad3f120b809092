"""Replaces the Go generic-device-plugin under a running pod, and back."""

import json
import os
import subprocess

import pytest
from e2e.cluster import Pod, allocatable, container, until

PEER, RESOURCE = os.environ.get("GENERIC_PEER"), "example.com/swap"


@pytest.mark.skipif(not PEER, reason="GENERIC_PEER names no generic-device-plugin binary")
def test_a_pod_keeps_its_device_through_the_swap_and_the_way_back(daemons, mknod):
    for number in range(3):
        mknod(f"/dev/swap{number}")
    device = {"name": "swap", "groups": [{"paths": [{"path": "/dev/swap*"}]}]}
    flags = "--domain=example.com", "--listen=127.0.0.1:0", f"--device={json.dumps(device)}"
    main = container("main", {RESOURCE: 1}, "until [ -e /tmp/end ]; do sleep 0.1; done")

    def restart(pod):
        before = pod.restarts
        pod.run("touch /tmp/end")
        until(
            lambda: (
                pod.restarts > before and "running" in pod.status["containerStatuses"][0]["state"]
            )
        )

    peers = [subprocess.Popen([PEER, *flags])]
    try:
        first = Pod("first", containers=[main], restartPolicy="Always").reach("Running")
        given = first.run("echo /dev/swap*")
        daemon = daemons("compat", "generic", *flags)  # overlapping, as in a rolling update
        until(lambda: "registered" in daemon.log)
        peers[0].terminate()
        until(lambda: daemon.log.count("registered") > 1 and allocatable(RESOURCE) == 3)
        second = Pod("second", containers=[main], restartPolicy="Always").reach("Running")
        restart(first)

        daemon.end()
        until(lambda: allocatable(RESOURCE) == 0)
        peers.append(subprocess.Popen([PEER, *flags]))
        third = Pod("third", {RESOURCE: 1}).reach("Running")
        restart(second)
        held = [pod.run("echo /dev/swap*") for pod in (first, second, third)]
        assert (held[0], sorted(held)) == (given, [f"/dev/swap{number}" for number in range(3)])
    finally:
        for peer in peers:
            peer.terminate()
            peer.wait()
