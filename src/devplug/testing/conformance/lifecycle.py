"""Checks of how the plugin lives through lost streams and kubelets, and how it ends."""

import contextlib
import time

from devplug.model.names import some
from devplug.testing.conformance.bench import Bench
from devplug.testing.conformance.results import Broken, Failed, Skipped
from devplug.testing.conformance.witness import Connection

RESTARTS = 3


def second_stream(bench: Bench, resource: str) -> str:
    first = bench.connection(resource)
    cure = "give each stream its own copy of every list"
    with contextlib.closing(Connection(first.path)) as second:
        second.watch(lambda _: None, lambda: None)
        if not bench.wait(lambda: second.lists or second.end):
            raise Broken(f"a second ListAndWatch sent nothing in {bench.timeout:g} s; {cure}")
        if second.end:
            raise Broken(f"on a second stream, {second.end}; {cure}")
        if not bench.wait(lambda: first.end or _ids(first) == _ids(second)):
            raise Broken(f"a second stream lists other devices than the first; {cure}")
    if bench.wait(lambda: first.end, bench.settle):
        raise Broken(
            "a second stream ended the kubelet's, which marks every device unhealthy; "
            "let streams come and go independently"
        )
    return "gets the same list, and leaves the first stream open"


def _ids(connection: Connection) -> set[str]:
    return {device.id for device in connection.lists[-1].devices}


def kubelet_restart(bench: Bench) -> str:
    slowest = 0.0
    for number in range(1, RESTARTS + 1):
        bench.kubelet.stop()
        bench.kubelet.start()
        seconds = _recovery(
            bench,
            f"kubelet restart {number} of {RESTARTS}",
            "a starting kubelet deletes the sockets in device-plugins/, so watch for that "
            "every time, then listen and register again",
        )
        slowest = max(slowest, seconds)
    return f"back after each of {RESTARTS} restarts, in at most {slowest:.1f} s"


def dropped_stream(bench: Bench) -> str:
    for resource in bench.resources:
        bench.kubelet.hang_up(resource)
    seconds = _recovery(
        bench,
        "the kubelet closed the stream",
        "the kubelet never dials again and keeps the devices unhealthy, so register again, on "
        "a new socket, when its ListAndWatch ends",
    )
    return f"registered again in {seconds:.1f} s"


def _recovery(bench: Bench, event: str, cure: str) -> float:
    began = time.monotonic()
    try:
        back = bench.wait(lambda: not bench.missing())
    except Broken:
        bench.require_running(f" after {event}")
        raise
    if not back:
        missing = some(bench.missing())
        raise Broken(f"no list of {missing} in {bench.timeout:g} s after {event}; {cure}")
    return time.monotonic() - began


def shutdown(bench: Bench) -> str:
    assert bench.process
    process, began = bench.process, time.monotonic()
    bench.spoiled = True
    process.terminate()
    if not process.exits_within(bench.timeout):
        raise Broken(
            f"still running {bench.timeout:g} s after SIGTERM, which holds up every update; "
            "end the open streams, stop the server and exit"
        )
    if process.status():
        raise Broken(
            f"on SIGTERM the plugin {process.fate()}; handle the signal and exit with status 0 "
            "(a wrapper script must exec the plugin)"
        )
    if left := [path.name for path in bench.kubelet.sockets()]:
        raise Failed(f"it leaves {some(left)} behind; remove each socket before exiting")
    return f"exits with status 0 in {time.monotonic() - began:.1f} s, and removes its sockets"


def deadlines(bench: Bench) -> str:
    if bench.overdue:
        raise Failed(
            f"{', and '.join(bench.overdue)}; the kubelet admits no other pod while it waits, "
            "so bound the work in each call, or raise --timeout",
            next(iter(bench.overdue.values())),
        )
    if not bench.slowest:
        raise Skipped("no call was made")
    seconds, method = bench.slowest
    return f"the slowest call, {method}, took {seconds:.3f} s of {bench.timeout:g} s"


def stays_up(bench: Bench) -> str:
    bench.note_exit()
    if bench.exits:
        cause, output = next(iter(bench.exits.items()))
        raise Failed(f"{cause}; look for the cause in its output", output)
    if not bench.resources:
        raise Skipped("no resource was listed")
    return "no exit between the checks"
