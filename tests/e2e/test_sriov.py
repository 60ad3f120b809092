"""The SR-IOV driver on the real kubelet and containerd, with a recorded kernel's sysfs."""

import json
from pathlib import Path

import pytest
from e2e.cluster import Pod, allocatable, container, until
from machines import Machine


@pytest.fixture
def serve(daemons, tmp_path):
    (machine := Machine(tmp_path / "root")).unpack_real_sysfs()
    machine.link("/sys/fs/cgroup", "/sys/fs/cgroup")  # which shows that earlier tests' pods ended

    def start(pools, *flags):
        (path := tmp_path / "node").write_text(json.dumps({"resourceList": pools}))
        flags = ("--log-level=10", f"--config-file={path}", f"--root={tmp_path}/root", *flags)
        return daemons("compat", "sriov", *flags)

    return start


@pytest.mark.parametrize(("policy", "pfs"), [("packed", 1), ("spread", 2)])
def test_a_pods_vfs_follow_the_policy(serve, policy, pfs):
    selectors = {"devices": ["10ca"], "drivers": ["igbvf", "uio_pci_generic"]}
    serve([{"resourceName": policy, "allocationPolicy": policy, "selectors": selectors}])
    for number in range(2):
        pod = Pod(f"pod{number}", {f"intel.com/{policy}": 2}).reach("Running")
        addresses = pod.run(f"echo $PCIDEVICE_INTEL_COM_{policy.upper()}").split(",")
        assert len({address[:7] for address in addresses}) == pfs
        for address in addresses:
            name = f"intel.com-{policy}-{address}-device.json"
            assert Path("/var/run/k8s.cni.cncf.io/devinfo/dp", name).exists()


def test_cdi_delivers_two_pools_to_one_container_even_after_the_daemon_has_gone(serve, mknod):
    Path("/dev/vfio").mkdir()
    for name in ("vfio", "22", "23", "29"):
        mknod(f"/dev/vfio/{name}")
    pools = [
        {"resourceName": "left", "selectors": {"pfNames": ["enp59s0#1-2"]}},
        {"resourceName": "right", "selectors": {"pfNames": ["enp175s0#3"]}},
    ]
    daemon = serve(pools, "--use-cdi")
    limits = {"intel.com/left": 2, "intel.com/right": 1}
    main = container("main", limits, "until [ -e /tmp/end ]; do sleep 0.1; done")
    pod = Pod("dpdk", containers=[main], restartPolicy="Always").reach("Running")
    assert pod.run("ls /dev/vfio; head -c 4 /dev/vfio/29 | wc -c").split() == [
        "22",
        "29",
        "vfio",
        "4",
    ]

    daemon.end()
    until(lambda: allocatable("intel.com/left") == 0)
    pod.run("(sleep 0.2; touch /tmp/end) >/dev/null 2>&1 &")
    until(lambda: pod.restarts == 1 and pod.status["containerStatuses"][0]["ready"])
    assert pod.run("ls /dev/vfio").split() == ["22", "29", "vfio"]


def test_a_renamed_pool_gets_a_pods_vf_only_when_the_pod_has_ended(serve, tmp_path):
    serve([{"resourceName": "old", "selectors": {"drivers": ["igbvf"]}}])
    pod = Pod("holder", {"intel.com/old": 2}).reach("Running")
    (tmp_path / "node").write_text((tmp_path / "node").read_text().replace("old", "new"))
    until(lambda: allocatable("intel.com/new") == 3)
    pod.delete()
    until(lambda: allocatable("intel.com/new") == 5)
