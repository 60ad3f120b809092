import argparse
import compileall
import contextlib
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import devplug
from tools.bench.caller import allocate_times
from tools.bench.subject import Subject

Pair = tuple[Subject, Subject]  # devplug and the peer, on the same devices


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.bench")
    parser.add_argument("peer", help="a program with generic-device-plugin's flags")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8, 1000, 10_000])
    parser.add_argument("--rounds", type=int, default=7, help="samples for each median")
    parser.add_argument("--idle", type=float, default=60, help="seconds in the idle window")
    parser.add_argument("--poll", type=float, default=5, help="seconds between the peer's looks")
    options = parser.parse_args()
    if not shutil.which(options.peer):
        parser.error(f"{options.peer} is not a program")
    compileall.compile_dir(Path(devplug.__file__).parent, quiet=1)  # as installing does
    own = [str(Path(sys.executable).with_name("devplug")), "compat", "generic"]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        pairs: dict[Path, Pair] = {}
        for size in options.sizes:
            (devices := scratch / str(size)).mkdir()
            for number in range(size):
                (devices / f"d{number}").touch()
            pairs[devices] = (
                Subject(own, scratch / f"own{size}", devices, size),
                Subject([options.peer], scratch / f"peer{size}", devices, size),
            )
        subjects = [subject for pair in pairs.values() for subject in pair]
        for subject in subjects:
            stack.callback(subject.kubelet.stop)
            stack.callback(subject.stop)
        _starts(subjects, options.rounds)
        _idle(subjects, options.idle)
        _allocations(subjects, options.rounds)
        # Before the restarts, after which the peer may miss a change.
        _changes(pairs, options.rounds, options.poll)
        _restarts(subjects, options.rounds)
        for subject in subjects:
            subject.samples["Private memory at the end, MiB"].append(subject.private_mib())
    _print(list(pairs.values()))


def _starts(subjects: list[Subject], rounds: int) -> None:
    for subject in subjects * rounds:
        subject.samples["Start to first list, ms"].append(subject.start() * 1000)
        subject.samples["Private memory at start, MiB"].append(subject.private_mib())


def _idle(subjects: list[Subject], seconds: float) -> None:
    time.sleep(2)  # what follows a start is not idling
    before = [subject.cpu_seconds() for subject in subjects]
    time.sleep(seconds)
    for subject, earlier in zip(subjects, before, strict=True):
        used = subject.cpu_seconds() - earlier
        subject.samples["Idle CPU, ms a minute"].append(used * 1000 * 60 / seconds)


def _allocations(subjects: list[Subject], rounds: int) -> None:
    for subject in subjects * rounds:
        before = subject.cpu_seconds()
        times = allocate_times(subject.kubelet.endpoint, subject.ids, 500)
        subject.samples["Allocate, µs"] += (seconds * 1e6 for seconds in times)
        used = subject.cpu_seconds() - before
        subject.samples["CPU for an Allocate, µs"].append(used * 1e6 / len(times))


def _changes(pairs: dict[Path, Pair], rounds: int, poll: float) -> None:
    chance = random.Random(1)
    for devices, pair in pairs.items():
        for number in range(2 * rounds):
            time.sleep(chance.uniform(0, poll))  # or each change would just miss a poll
            plugged, began = number % 2 == 0, time.perf_counter()
            (devices / "extra").touch() if plugged else (devices / "extra").unlink()
            for subject in pair:
                when, _ = subject.kubelet.next_list(subject.size + plugged)
                subject.samples["Device change to list, ms"].append((when - began) * 1000)


def _restarts(subjects: list[Subject], rounds: int) -> None:
    for subject in subjects * rounds:
        subject.kubelet.stop()
        time.sleep(1)  # a real kubelet is away at least this long
        began = time.perf_counter()
        subject.kubelet.start()
        when, _ = subject.kubelet.next_list(subject.size)
        subject.samples["Kubelet restart to list, ms"].append((when - began) * 1000)


def _print(pairs: list[Pair]) -> None:
    print("| devplug / peer |", " | ".join(f"{own.size:,} devices" for own, _ in pairs), "|")
    print("|---" * (len(pairs) + 1) + "|")
    for measure in pairs[0][0].samples:
        medians = ([statistics.median(one.samples[measure]) for one in pair] for pair in pairs)
        print(f"| {measure} |", " | ".join(_cell(*two) for two in medians), "|")


def _cell(own: float, peer: float) -> str:
    if not peer:
        return f"{_round(own)} / 0"
    ratio = f"{_round(own / peer)} times" if own >= peer else f"1/{_round(peer / max(own, 1e-3))}"
    return f"{_round(own)} / {_round(peer)} ({ratio})"


def _round(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


main()
