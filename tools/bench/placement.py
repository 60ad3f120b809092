"""Times the placement policies and SR-IOV discovery. See docs/performance.md."""

import argparse
import asyncio
import functools
import itertools
import json
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from devplug import Device, Pool, Request
from devplug.daemon.survey import survey
from devplug.drivers.sriov import Sriov
from devplug.engine.holds import Offer
from devplug.engine.services import Services
from devplug.placement import place
from devplug.targets.kubelet.messages import device_list

_VFS_PER_PF = 128


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench.placement")
    parser.add_argument("peer", nargs="?", help="go-gpuallocator, wrapped as the docs describe")
    peer = parser.parse_args().peer
    _linked(peer)
    _packed()
    _discovery()
    _replicas()


def milliseconds(work: Callable[[], object], rounds: int = 7) -> float:
    times = []
    for _ in range(rounds):
        began = time.process_time()
        work()
        times.append((time.process_time() - began) * 1000)
    return statistics.median(times)


def _replicas() -> None:
    """Eight time-sliced cards, as the NVIDIA driver offers them."""
    cards = [f"GPU-{number:036}" for number in range(8)]
    links = dict.fromkeys(itertools.combinations(cards, 2), 610)

    def listed(each: int) -> Pool:
        devices = [Device(one, replica_ids=[f"{one}::{n}" for n in range(each)]) for one in cards]
        device_list(Offer(pool := Pool("nvidia.com/gpu", devices, policy="linked", links=links)))
        return pool

    for total in (1024, 4096, 16384, 65536):
        pool = listed(total // 8)
        request = Request(pool=pool, available=list(pool.by_id)[1:], count=4)
        listing = milliseconds(functools.partial(listed, total // 8))
        placing = milliseconds(functools.partial(place, request))
        print(f"{total} replicas: listed in {listing:.1f} ms, placed in {placing:.1f} ms")


def _linked(peer: str | None) -> None:
    """Two sockets, four switches, and up to two random NVLinks for each pair."""
    chance, names = random.Random(1), [f"gpu{number}" for number in range(16)]
    scores = [[0] * 16 for _ in names]
    for a, b in itertools.combinations(range(16), 2):
        closeness = 50 if a // 4 == b // 4 else 20 if a // 8 == b // 8 else 10
        scores[a][b] = scores[b][a] = closeness + 100 * chance.randrange(3)
    pairs = list(itertools.combinations(range(16), 2))
    for label, links in (
        ("random links", {(names[a], names[b]): scores[a][b] for a, b in pairs}),
        ("all links equal", {(names[a], names[b]): 100 for a, b in pairs}),
    ):
        pool = Pool("example.com/gpu", [*map(Device, names)], policy="linked", links=links)
        requests = (Request(pool=pool, available=names, count=count) for count in range(1, 17))
        worst, count = max(
            (milliseconds(functools.partial(place, one)), one.count) for one in requests
        )
        print(f"linked, 16 devices, {label}: at worst {worst:.1f} ms, for {count}")
    for count in (2, 4, 8) if peer else ():
        question = json.dumps({"scores": scores, "count": count})
        began = time.perf_counter()
        subprocess.run([str(peer)], input=question, text=True, capture_output=True, check=True)
        took = (time.perf_counter() - began) * 1000
        print(f"the peer, 16 devices, random links: {took:,.0f} ms, for {count}")


def _address(number: int) -> str:
    """Function 0 of each bus is left for the PF."""
    bus, function = divmod(number, _VFS_PER_PF)
    return f"0000:{bus + 1:02x}:{function // 8 + 1:02x}.{function % 8}"


def _packed() -> None:
    devices = [Device(_address(number), parent=_address(number)[:7]) for number in range(4096)]
    pool = Pool("example.com/vf", devices, policy="packed")
    shuffled = random.Random(1).sample(list(pool.by_id), 4096)  # as the kubelet sends them
    for count in (1, 8, 1000):
        work = functools.partial(place, Request(pool=pool, available=shuffled, count=count))
        print(f"packed, 4,096 devices: {milliseconds(work, 21):.1f} ms, for {count}")


def _discovery() -> None:
    for size in (256, 1024, 4096):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
            _lay_out(Path(scratch), size)
            took = milliseconds(functools.partial(_discover, Path(scratch), size), 5)
        print(f"SR-IOV discovery, {size:,} VFs: {took:.0f} ms, {took / size * 1000:.0f} µs each")


def _discover(root: Path, size: int) -> None:
    pools = [
        {"resourceName": name, "selectors": {"drivers": [name], "linkTypes": ["ether"]}}
        for name in ("iavf", "vfio-pci")
    ]
    services = Services(root=root, state_dir=root, target="kubelet", dry_run=True)
    found = asyncio.run(survey([Sriov.from_config({"resourceList": pools})], services))
    if sum(pool["healthy"] for pool in found["pools"]) != size:
        raise RuntimeError(f"discovery went wrong: {found['problems']}")


def _lay_out(root: Path, size: int) -> None:
    def function(address: str, driver: str) -> Path:
        (directory := root / "sys/bus/pci/devices" / address).mkdir(parents=True)
        (directory / "modalias").write_text("pci:v00008086d00001889sv00008086sd00000000bc02sc00i00")
        (directory / "numa_node").write_text("0")
        (directory / "driver").symlink_to(driver)
        (directory / "iommu_group").symlink_to(address.replace(":", ""))
        if driver != "vfio-pci":
            (netdev := directory / "net/eth").mkdir(parents=True)
            (netdev / "type").write_text("1")
        return directory

    for number in range(size):
        if (index := number % _VFS_PER_PF) == 0:
            pf = function(f"{_address(number)[:7]}:00.0", "ice")
            (pf / "sriov_numvfs").write_text(str(_VFS_PER_PF))
        vf = function(_address(number), "iavf" if number % 2 else "vfio-pci")
        (vf / "physfn").symlink_to(pf)
        (pf / f"virtfn{index}").symlink_to(vf)


if __name__ == "__main__":
    main()
