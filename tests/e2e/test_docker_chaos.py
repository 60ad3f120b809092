"""Launches race for 8 devices while clients, the daemon and dockerd are killed.

CHAOS_LAUNCHES sets their number (40 by default; 200 is the full form), and CHAOS_SEED the moments.
"""

import os
import random
import signal
import subprocess
import time
from collections import Counter
from itertools import groupby

import pytest
from docker_rig import BOARD
from e2e.cluster import until
from e2e.docker_host import IMAGE, control_dockerd, docker, remove_containers

LAUNCHES = int(os.environ.get("CHAOS_LAUNCHES", "40"))

# Each container keeps signing its devices' files, so two owners' signatures would interleave.
CLAIM = """
for round in 1 2 3 4 5 6 7 8; do
    for board in /dev/b?; do hostname >> /locks/${board#/dev/}; done
    sleep 0.05
done
"""


@pytest.mark.timeout(900)
def test_no_device_ever_has_two_owners(host, runtimes, tmp_path):
    chance, kills = random.Random(int(os.environ.get("CHAOS_SEED", "1"))), Counter()
    (locks := tmp_path / "locks").mkdir()
    host.boards(8)
    host.serve()
    container = ("--rm", "-v", f"{locks}:/locks", IMAGE, "sh", "-c", CLAIM)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    running, stalled = [], {}

    def sweep():
        """Docker keeps a container whose client died before starting it, and so its devices."""
        for line in docker("ps", "-a", "--format", "{{.ID}} {{.State}}").splitlines():
            key, state = line.split()
            stalled[key] = (
                stalled.get(key, time.monotonic()) if state != "running" else time.monotonic()
            )
            if time.monotonic() - stalled[key] > 4:
                docker("rm", "-f", key, check=False)
        running[:] = [process for process in running if process.poll() is None]

    for number in range(LAUNCHES):
        request = f"{BOARD}={chance.choice([1, 1, 2, 3])}"
        if chance.random() < 0.2:
            flags = ("--runtime", "devplug", "-e", f"DEVPLUG_REQUEST={request}")
            running.append(subprocess.Popen(["docker", "run", *flags, *container], **quiet))
        else:
            running.append(
                host.start(
                    "run", "--wait", "--request", request, "docker", "run", *container, **quiet
                )
            )
        time.sleep(chance.uniform(0, 0.25))  # the moment of the next kill
        victim = chance.choices([None, "client", "daemon"], [75, 15, 10])[0]
        victim = "dockerd" if number % 40 == 25 else victim
        kills[victim] += 1
        if victim == "client":
            chance.choice(running).kill()
        elif victim == "daemon":
            host.daemon.end(signal.SIGKILL)
            host.serve()
        elif victim == "dockerd":
            control_dockerd("kill")
            control_dockerd("start")
        until(lambda: len(running) < 16 or sweep(), 120)
    until(lambda: sweep() or not running, 300)
    remove_containers()
    until(lambda: not host.held())

    turns = {
        path.name: [name for name, _ in groupby(path.read_text().split())]
        for path in locks.iterdir()
    }
    assert sorted(turns) == [f"b{number}" for number in range(8)]
    assert all(len(names) == len(set(names)) for names in turns.values()), turns
    assert len(set().union(*turns.values())) > LAUNCHES / 3
    assert kills.keys() >= {"client", "daemon", "dockerd"}
    allocated, released = (
        {one["id"] for one in host.events(hook)} for hook in ("allocate", "release")
    )
    assert allocated <= released
    assert host.run("--rm", IMAGE, "true", count=8).returncode == 0
    print(f"{len(allocated)} allocations; kills: {dict(kills)}")
