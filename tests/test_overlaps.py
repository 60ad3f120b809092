"""Two plugins that list one node: on purpose, or because one list is out of date."""

import threading

import pytest

from devplug import Device, DeviceNode, Edits, Plugin, Pool
from devplug.testing import Rejected


class Lists(Plugin):
    poll_interval = None

    def __init__(self, name, *nodes):
        self.name, self.nodes = name, nodes
        self.began, self.may_end = threading.Event(), None

    def discover(self):
        if self.may_end:
            self.began.set()
            self.may_end.wait(30)
        edits = Edits(nodes=[DeviceNode(f"/dev/{one}") for one in self.nodes])
        yield Pool(f"example.com/{self.name}", [Device(self.name, edits=edits)])


@pytest.fixture(params=["kubelet", "dra", "docker"])
def target(request):
    return request.getfixturevalue(request.param)


def test_they_share_a_control_node(target):
    target.serve(Lists("a", "zero", "null"), Lists("b", "full", "null"))
    pods = [target.admit({f"example.com/{name}": 1}) for name in "ab"]
    assert [len(pod.edits.nodes) for pod in pods] == [2, 2]


def test_they_share_a_whole_node_on_kubernetes(kubelet):
    kubelet.serve(Lists("a", "zero"), Lists("b", "zero"))
    pods = [kubelet.admit({f"example.com/{name}": 1}) for name in "ab"]
    assert pods[0].edits.nodes == pods[1].edits.nodes


def test_a_list_from_before_a_renumbering_shares_nothing(kubelet):
    first, second = Lists("a", "zero"), Lists("b", "full")
    kubelet.serve(first, second)
    first.nodes, second.nodes = ["full"], ["zero"]
    second.may_end = threading.Event()
    first.context.refresh()
    try:
        assert second.began.wait(10), "it must be asked whether it still has the node"
        assert kubelet.admit({"example.com/a": 1}).edits.nodes[0].host_path == "/dev/full"
        with pytest.raises(Rejected):
            kubelet.admit({"example.com/b": 1})
    finally:
        second.may_end.set()
    kubelet.wait(lambda: kubelet.allocatable("example.com/b"))
    assert kubelet.admit({"example.com/b": 1}).edits.nodes[0].host_path == "/dev/zero"
