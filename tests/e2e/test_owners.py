"""assigned and release, against the real kubelet."""

import signal
from pathlib import Path

import grpc
import pytest
from e2e.cluster import Pod, allocatable, container, control_kubelet, kubectl, until

from devplug.wire import podresources_pb2, rpc


def monitoring_agent_lists():
    path = Path("/var/lib/kubelet/pod-resources/kubelet.sock")
    service = podresources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
    with grpc.insecure_channel(rpc.address(path), rpc.CHANNEL_OPTIONS) as channel:
        rpc.stub(channel, service, "List")(podresources_pb2.ListPodResourcesRequest(), timeout=5)


def test_a_second_pod_waits_for_the_first_and_its_release(rig):
    rig.serve(1)
    first = rig.pod("first").reach("Running")
    assert first.run("head -c 4 /dev/rec0 | wc -c") == "4"
    (assigned,) = until(lambda: rig.events("assigned"))
    assert (assigned["uid"], assigned["name"]) == (first.uid, "first")
    second = rig.pod("second")
    until(second.is_unschedulable)

    first.delete()
    second.reach("Running")
    hooks = [event["hook"] for event in rig.events() if event["hook"] in ("allocate", "release")]
    assert hooks == ["allocate", "release", "allocate"]
    assert len(rig.events("pre_start")) == 2

    second.delete()
    until(lambda: rig.pods("release") == [first.uid, second.uid])


@pytest.mark.parametrize("agent", [False, True], ids=["alone", "with a monitoring agent"])
def test_a_slow_allocate_while_another_pod_ends_gives_no_device_twice(rig, agent):
    rig.serve(2, "--hook-timeout", "60")
    # An admission blocks the kubelet's main loop, so the other pod must be ending already.
    script = "trap 'touch /tmp/asked' TERM; until [ -e /tmp/end ]; do sleep 0.1; done"
    ending = Pod("ending", containers=[container("main", {rig.resource: 1}, script)])
    ending.reach("Running")
    until(lambda: rig.events("assigned"))
    ending.delete("--wait=false")
    until(lambda: "asked" in ending.run("ls /tmp"))
    (rig.directory / "slow").touch()
    slow = rig.pod("slow")
    until(lambda: len(rig.events("allocate")) == 2)
    ending.run("(sleep 0.2; touch /tmp/end) >/dev/null 2>&1 &")
    until(lambda: "pod/ending" not in kubectl("get", "pods", "-o", "name"))
    if agent:
        monitoring_agent_lists()
    (rig.directory / "slow").unlink()
    slow.reach("Running")
    third = rig.pod("third").reach("Running")
    assert {slow.run("echo $IDS"), third.run("echo $IDS")} == {"rec0", "rec1"}


def test_a_force_deleted_pod_keeps_its_device_until_it_has_stopped(rig):
    rig.serve(1)
    deaf = container("main", {rig.resource: 1}, "trap '' TERM; sleep 3600")
    first = Pod("deaf", containers=[deaf], terminationGracePeriodSeconds=5).reach("Running")
    first.delete("--force", "--grace-period=0")
    rig.pod("next").reach("Running")
    assert [(event["uid"], event["running"]) for event in rig.events("release")] == [
        (first.uid, False)
    ]


def test_overlapping_allocations_of_init_containers_end_with_their_pod(rig):
    rig.serve(3)
    pod = Pod(
        "staged",
        initContainers=[container("init", {rig.resource: 2}, "true")],
        containers=[container("main", {rig.resource: 1}), container("side", {rig.resource: 1})],
    ).reach("Running")
    until(lambda: rig.pods("assigned") == [pod.uid] * 3)
    assert {event["name"] for event in rig.events("assigned")} == {"staged"}
    witness = rig.pass_the_grace_time()
    assert rig.pods("release") == [witness.uid]
    pod.delete()
    until(lambda: rig.pods("release").count(pod.uid) == 3)


def test_a_failed_allocate_rejects_one_pod_with_its_message_and_is_released(rig):
    rig.serve(1)
    (rig.directory / "fail").touch()
    rejected = rig.pod("rejected").reach("Failed")
    assert "the firmware is asleep" in rejected.status["message"]
    until(lambda: rig.events("release"))
    (rig.directory / "fail").unlink()
    rig.pod("next").reach("Running")


def test_a_pod_keeps_its_device_through_a_killed_daemon_and_a_restarted_kubelet(rig):
    daemon = rig.serve(2)
    pod = rig.pod("survivor").reach("Running")
    until(lambda: rig.events("assigned"))
    daemon.end(signal.SIGKILL)
    until(lambda: allocatable(rig.resource) == 0)
    daemon = rig.serve(2)
    control_kubelet("restart")
    until(lambda: daemon.log.count("registered example") == 2)

    witness = rig.pass_the_grace_time()
    assert rig.pods("release") == [witness.uid]
    assert (pod.status["phase"], pod.restarts) == ("Running", 0)
    (held,) = daemon.status()["allocations"]
    assert held["owner"]["name"] == "survivor"
    pod.delete()
    until(lambda: pod.uid in rig.pods("release"))
    assert rig.pods("assigned").count(pod.uid) == 1


def test_without_cgroups_a_finished_pod_is_released_and_an_init_only_holder_is_not(rig, tmp_path):
    rig.serve(2, "--root", tmp_path)
    holder = Pod("holder", {}, initContainers=[container("init", {rig.resource: 1}, "true")])
    holder.reach("Running")
    job = Pod("job", containers=[container("main", {rig.resource: 1}, "true")]).reach("Succeeded")
    until(lambda: rig.pods("release"), timeout=90)
    assert rig.pods("release") == [job.uid]
    assert holder.uid in rig.pods("assigned")
