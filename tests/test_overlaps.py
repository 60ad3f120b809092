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


def test_a_long_id_that_two_plugins_offer_has_one_owner_on_docker(docker):
    class Cards(Lists):
        def discover(self):
            yield Pool(f"example.com/{self.name}", [Device("GPU-12345678-aaaa")])

    docker.serve(Cards("a"), Cards("b"))
    docker.admit({"example.com/a": 1})
    with pytest.raises(Rejected, match="held under another name"):
        docker.admit({"example.com/b": 1})


def test_sharing_between_two_daemons_ends_with_the_older(kubelet, serve, machine):
    """As in a rolling update that renames the resource."""

    class Named(Lists):
        def discover(self):
            edits = Edits(nodes=[DeviceNode("/dev/tty")])
            yield Pool(f"example.com/{self.nodes[0]}", [Device(self.nodes[0], edits=edits)])

    old = serve(Named("sticks", "serial"))
    serve(Named("sticks", "modem"))
    kubelet.wait(lambda: all(kubelet.allocatable(f"example.com/{n}") for n in ("serial", "modem")))
    machine.run_pod((pod := kubelet.admit({"example.com/serial": 1})).uid)
    old.stop()
    kubelet.wait(lambda: not kubelet.allocatable("example.com/modem"))
    kubelet.delete(pod)
    machine.end_pod(pod.uid)
    kubelet.wait(lambda: kubelet.allocatable("example.com/modem"))


def test_without_a_ledger_a_starting_pod_that_the_kubelet_forgot_keeps_its_device(kubelet, machine):
    kubelet.serve(Lists("a", "zero"), root=machine.root)
    machine.run_pod(kubelet.admit({"example.com/a": 1}).uid, processes=0)
    kubelet._manager.in_use.clear()  # as after another program's List
    with pytest.raises(Rejected, match="lost track"):
        kubelet.admit({"example.com/a": 1})
