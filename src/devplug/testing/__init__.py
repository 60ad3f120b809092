"""Test a plugin against an embedded kubelet, over real sockets, with no cluster and no root.

def test_a_pod_gets_a_camera(kubelet):  # the fixture comes with devplug
    kubelet.serve(Cameras())
    pod = kubelet.admit({"example.com/camera": 1})
    assert pod.edits.nodes[0].host_path == "/dev/video0"
"""

from devplug.testing.conformance import CheckResult, check
from devplug.testing.kubelet import Kubelet
from devplug.testing.pods import Container, Listed, Pod, Rejected

__all__ = ["CheckResult", "Container", "Kubelet", "Listed", "Pod", "Rejected", "check"]
