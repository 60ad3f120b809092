"""The real node, through kubectl."""

import json
import os
import subprocess
import time


def until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true within {timeout} s"
        time.sleep(0.1)
    return result


def kubectl(*arguments, stdin=None):
    done = subprocess.run(
        ["kubectl", *arguments],
        input=stdin,
        capture_output=True,
        text=True,
        timeout=90,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def control_kubelet(verb):
    subprocess.run(["realnode-kubelet", verb], check=True)


def minor_version():
    return int(json.loads(kubectl("get", "--raw=/version"))["gitVersion"].split(".")[1])


def allocatable(resource):
    node = json.loads(kubectl("get", "node", os.environ["REALNODE_NAME"], "-o", "json"))
    return int(node["status"]["allocatable"].get(resource, 0))


def container(name, limits, script="sleep 3600 & wait"):
    return {
        "name": name,
        "image": os.environ["REALNODE_IMAGE"],
        "imagePullPolicy": "Never",
        "command": ["sh", "-c", f"trap 'exit 0' TERM; {script}"],
        "resources": {"limits": limits},
    }


class Pod:
    def __init__(self, name, limits=None, metadata=None, **spec):
        self.name = name
        spec = {"containers": [container("main", limits)], "restartPolicy": "Never"} | spec
        metadata = {"name": name} | (metadata or {})
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
        created = kubectl("create", "-f", "-", "-o", "json", stdin=json.dumps(manifest))
        self.uid = json.loads(created)["metadata"]["uid"]

    @property
    def status(self):
        return json.loads(kubectl("get", "pod", self.name, "-o", "json"))["status"]

    @property
    def restarts(self):
        return self.status["containerStatuses"][0]["restartCount"]

    def reach(self, phase):
        def reached():
            status = self.status
            assert phase == "Failed" or status["phase"] != "Failed", status
            return status["phase"] == phase

        until(reached)
        return self

    def is_unschedulable(self):
        return any(
            one.get("reason") == "Unschedulable" for one in self.status.get("conditions", ())
        )

    def run(self, script):
        return kubectl("exec", self.name, "-c", "main", "--", "sh", "-c", script).strip()

    def delete(self, *flags):
        kubectl("delete", "pod", self.name, *flags)
