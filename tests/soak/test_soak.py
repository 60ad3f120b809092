"""Pods come and go on the real kubelet while things break. See `make soak`."""

import contextlib
import json
import os
import random
import re
import signal
import sqlite3
import statistics
import subprocess
import threading
import time
from collections import Counter, defaultdict
from pathlib import Path

import pytest
from e2e.api_server import api
from e2e.cluster import container, control_kubelet, until
from processes import Daemons
from soak.soaked import RESOURCE, users

SEED, PODS, FAULTS = (
    int(os.environ.get(f"SOAK_{name}", usual))
    for name, usual in (("SEED", 1), ("PODS", 500), ("FAULTS", 100))
)
DEVICES, WORKERS, CALM_PODS = 12, 7, 40
# A fault may cost the pods that arrive during it, but only with one of these reasons.
CAUSES = (
    *("did not return", "cannot write the ledger", "has not stopped", "has unhealthy"),
    *("has no device", "Unavailable", "unavailable", "unhealthy devices", "no healthy devices"),
    *("didn't have enough resource", "unregistered device", "connection is closing"),
    *("is still in an earlier", "wrote no checkpoint"),
    *("has lost track", "context canceled: unknown"),  # the kubelet died amid admission or start
)
POD_PATH, PLUGIN_DIR = "/api/v1/namespaces/default/pods", Path("/var/lib/kubelet/device-plugins")


class Node:
    def __init__(self, directory):
        self.directory, self.state = directory, directory / "state"
        for name in ("devices", "state"):
            (directory / name).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", self.state], check=True)
        for name in ("events", *(f"devices/d{number}" for number in range(DEVICES))):
            (directory / name).touch()
        self.daemons, self.revision = Daemons(directory, {"DEVPLUG_STATE_DIR": self.state}), 0
        self.unfelt = 0
        self.configure()
        self.start()

    def configure(self, text=None):
        self.revision += 1
        good = json.dumps({"soaked": {"directory": str(self.directory), "revision": self.revision}})
        (self.directory / "staged").write_text(text or good)
        (self.directory / "staged").replace(self.directory / "config")

    def start(self):
        flags = f"--config={self.directory}/config", "--hook-timeout=3", "--listen=127.0.0.1:0"
        self.daemon = self.daemons(
            "serve", "--plugin=soaked:Soaked", *flags, cwd=Path(__file__).parent
        )

    def allocatable(self):
        node = api("GET", f"/api/v1/nodes/{os.environ['REALNODE_NAME']}")
        return int(node["status"]["allocatable"].get(RESOURCE, 0))

    def is_whole(self):
        healthy = f'devplug_devices{{resource="{RESOURCE}",health="healthy"}} {DEVICES}\n'
        ready = self.daemon.get("/readyz")[0] == 200 and healthy in self.daemon.get("/metrics")[1]
        return ready and self.allocatable() == DEVICES

    def footprint(self):
        process = Path(f"/proc/{self.daemon.process.pid}")
        kilobytes, threads = re.findall(
            r"(?:RssAnon|Threads):\s+(\d+)", (process / "status").read_text()
        )
        return int(kilobytes) / 1024, int(threads), len(os.listdir(process / "fd"))

    def events(self):
        return list(map(json.loads, (self.directory / "events").read_text().splitlines()))

    @contextlib.contextmanager
    def logging(self, text):
        """Waits until the fault has shown, or has had its chance: some need a pod to arrive."""
        before = self.daemon.log.count(text)
        yield
        try:
            until(lambda: self.daemon.log.count(text) > before, 15)
        except AssertionError:
            self.unfelt += 1


def kill_daemon(node, chance):
    node.daemon.end(signal.SIGKILL)
    node.start()


def kill_kubelet(node, chance):
    with node.logging("registered example"):
        control_kubelet("kill")
        control_kubelet("start")


def delete_sockets(node, chance):
    with node.logging("registered example"):
        for path in PLUGIN_DIR.glob("devplug-*.sock"):
            path.unlink(missing_ok=True)


def flap_devices(node, chance):
    for _ in range(3):
        device = node.directory / f"devices/d{chance.randrange(DEVICES)}"
        away = chance.choice([device.with_suffix(".sick"), node.directory / "unplugged"])
        device.rename(away)
        until(lambda: not node.is_whole())
        away.rename(device)
        until(node.is_whole, 120)


def spoil_config(node, chance):
    with node.logging("the last good config stays"):
        node.configure(chance.choice(["{", "soaked: {revision: x}", "nonsense: 1"]))
    with node.logging("reloaded"):
        node.configure()


def hang_hook(node, chance):
    hook = chance.choice(["allocate", "release", "discover"])
    with node.logging(f"soaked.{hook} did not return"):
        (node.directory / f"hang-{hook}").touch()
    (node.directory / f"hang-{hook}").unlink()


def fill_disk(node, chance):
    """The ledger fails only once it must grow, so first its log is emptied."""
    with contextlib.closing(sqlite3.connect(node.state / "ledger.sqlite")) as ledger:
        ledger.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    with node.logging("cannot write the ledger"), contextlib.suppress(OSError):
        (node.state / "ballast").write_bytes(bytes(32 << 20))
    (node.state / "ballast").unlink()


def live_and_end(name, chance):
    """How the pod fared."""
    ending = chance.choice(["exits", "exits", "deleted", "forced"])
    script = "sleep 0.5" if ending == "exits" else "trap 'sleep 1; exit' TERM; sleep 3600 & wait"
    spec = {"restartPolicy": "Never", "terminationGracePeriodSeconds": 5}
    spec["containers"] = [container("main", {RESOURCE: chance.randint(1, 2)}, script)]
    if chance.random() < 0.2:
        spec["initContainers"] = [container("init", {RESOURCE: chance.randint(1, 2)}, "true")]
    api("POST", POD_PATH, {"metadata": {"name": name}, "spec": spec})
    path, goals = f"{POD_PATH}/{name}", ("Failed", "Succeeded", *["Running"] * (ending != "exits"))
    status = until(lambda: (one := api("GET", path)["status"])["phase"] in goals and one, 400)
    api("DELETE", path + "?gracePeriodSeconds=0" * (ending == "forced"))
    until(lambda: api("GET", path) is None, 400)
    if status["phase"] != "Failed":
        return ending
    return "rejected: " + next((one for one in CAUSES if one in str(status)), str(status))


@pytest.fixture
def node(tmp_path):
    if "REALNODE_NAME" not in os.environ:
        pytest.exit("the soak needs a real node: run `make soak`", 2)
    made = Node(tmp_path)
    yield made
    made.daemon.end()
    print(f"the daemons' logs are in {tmp_path}")


def test_soak(node):
    began, calm, over = time.monotonic(), threading.Event(), threading.Event()
    fates, calm_fates, faults = Counter(), Counter(), Counter()
    shared, crashes, watched = [], [], set()

    def work(worker):
        chance = random.Random(f"{SEED} {worker}")
        for number in range(10**9):
            if over.is_set():
                return
            tally = calm_fates if calm.is_set() else fates
            fate = live_and_end(f"p{worker}-{number}", chance)
            tally[fate] += 1

    def watch():
        while not over.wait(0.3):
            owners = defaultdict(set)
            for pod, _, ids in users():
                watched.add(pod)
                for key in ids:
                    owners[key].add(pod)
            shared.extend((key, pods) for key, pods in owners.items() if len(pods) > 1)

    def guarded(job, *arguments):
        try:
            job(*arguments)
        except Exception as error:
            crashes.append(error)

    def lifecycles():
        return sum(fates[one] for one in ("exits", "deleted", "forced"))

    until(node.is_whole)
    jobs = [(watch,), *((work, worker) for worker in range(WORKERS))]
    threads = [threading.Thread(target=guarded, args=job, daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    chance, footprints, recoveries = random.Random(SEED), [], []
    kinds = [kill_kubelet, delete_sockets, flap_devices, spoil_config, hang_hook, fill_disk]
    while (number := faults.total()) < FAULTS:
        until(lambda number=number: crashes or lifecycles() >= PODS * number // FAULTS, 400)
        assert not crashes
        early = number < FAULTS // 3  # one process must see the rest, or a leak could not show
        fault = chance.choice(kinds + [kill_daemon] * 4 * early)
        unfelt = node.unfelt
        fault(node, chance)
        faults[fault.__name__] += node.unfelt == unfelt  # only those that the daemon met count
        assert node.unfelt <= 2 + FAULTS // 10
        cured = time.monotonic()
        until(node.is_whole, 120)
        recoveries.append(time.monotonic() - cured)
        footprints += [node.footprint()] * (not early)
        print(f"{cured - began:5.0f} s  {fault.__name__:15} {lifecycles()} pods", flush=True)
    until(lambda: lifecycles() >= PODS, 400)
    calm.set()
    until(lambda: crashes or calm_fates.total() >= CALM_PODS, 400)
    over.set()
    for thread in threads:
        thread.join()
    until(lambda: not node.daemon.status()["allocations"], 120)

    events, quarter = node.events(), len(footprints) // 4
    made, released = (
        {one["id"] for one in events if one["hook"] == hook} for hook in ("allocate", "release")
    )
    first, last = (
        [statistics.median(column) for column in zip(*part, strict=True)]
        for part in (footprints[quarter : 2 * quarter], footprints[-quarter:])
    )
    logs = "".join(path.read_text() for path in node.directory.glob("daemon*.log"))
    print(
        f"{time.monotonic() - began:.0f} s, {dict(fates)}, {dict(faults)}, {len(made)} allocations"
    )
    print(
        f"capacity was back in {statistics.median(recoveries):.1f} s, at most {max(recoveries):.1f}"
    )
    print(f"MiB, threads and descriptors went from {first} to {last}")
    print(f"{node.unfelt} more faults went unfelt; afterwards: {dict(calm_fates)}")
    assert len(watched) > lifecycles() / 2, "the judge is blind"
    assert all(faults.values())
    assert {fate for fate in calm_fates if "rejected" in fate} <= {"rejected: has not stopped"}
    assert (crashes, shared, [one for one in events if one["live"]]) == ([], [], [])
    assert made <= released
    assert [fate for fate in fates if "{" in fate] == []
    assert "crashed" not in logs
    assert all(
        after <= before + slack for before, after, slack in zip(first, last, (1, 2, 3), strict=True)
    )
