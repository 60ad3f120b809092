"""A claim's spec follows its links, since the kubelet restarts a container with no prepare."""

import os
from pathlib import Path

from e2e.api_server import Account, api, documented_rights
from e2e.cluster import kubectl, until
from e2e.dra import CLAIMS, apply, ask, claim, pod_with
from machines import EXAMPLES, Machine
from processes import run


def test_a_restarted_container_finds_its_usb_stick_under_a_new_tty(daemons, mknod, tmp_path):
    (tmp_path / "dev").symlink_to("/dev")
    machine = Machine(tmp_path)

    def plug(port, serial, number, tty, minor):
        nodes, make = [("tty", tty)], lambda path: mknod(path, minor)
        machine.plug(port, "0403", "6001", number, serial, nodes=nodes, make=make)

    def specs():
        return "".join(path.read_text() for path in Path("/var/run/cdi").glob("devplug-claim-*"))

    plug("1-1", "MINE", 2, "ttyUSB0", 5)
    kubeconfig = Account(documented_rights("dra.md")).kubeconfig(tmp_path / "kubeconfig")
    env = {"KUBECONFIG": kubeconfig, "NODE_NAME": os.environ["REALNODE_NAME"]}
    flags = "--config", EXAMPLES / "usb.yaml", "--root", tmp_path
    apply(run("classes", *flags).stdout)
    daemon = daemons("serve", "--target", "dra", *flags, env=env)
    until(lambda: "registered" in daemon.log)
    try:
        claim("modem", ask("modem", "modem.example.com"))
        script = "until [ -e /tmp/end ]; do sleep 0.1; done"
        pod = pod_with("modem", "modem", script, restartPolicy="Always").reach("Running")
        assert pod.run("stat -c %T /dev/modem") == "5"

        machine.unplug("1-1")
        plug("1-1", "OTHER", 3, "ttyUSB0", 7)
        plug("1-2", "MINE", 4, "ttyUSB1", 8)
        until(lambda: "/dev/ttyUSB1" in specs())
        pod.run("(sleep 0.2; touch /tmp/end) >/dev/null 2>&1 &")
        until(lambda: pod.restarts == 1 and pod.status["containerStatuses"][0]["ready"])
        assert pod.run("stat -c %T /dev/modem") == "8"
    finally:
        kubectl("delete", "pods", "--all", "--grace-period=1")  # while the driver can unprepare
        api("DELETE", CLAIMS)
    until(lambda: "released" in daemon.log)  # or no other target may offer the resource
