"""python -m simulation, with tests/ on the path."""

import argparse
import multiprocessing
import os
import sys
import time
from collections import Counter
from functools import partial

from simulation import runs
from simulation.guards import GUARDS
from simulation.world import STEPS, TARGETS


def main():
    parser = argparse.ArgumentParser(prog="simulation")
    add = parser.add_argument
    add("--steps", type=int, default=1, help="in all; by default, one run on each target")
    add("--seed", type=int, help="the first")
    add("--target", choices=TARGETS)
    add("--lines", type=int, default=60, help="of a failure's trace")
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    add("--without", choices=GUARDS, metavar="GUARD", help="run with this guard taken out")
    add("--guards", nargs="*", choices=GUARDS, metavar="GUARD", help="check these, or all")
    add("--tries", type=int, default=1500, help="seeds for a guard whose own no longer shows it")
    options = parser.parse_args()
    began = time.monotonic()
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        failures = (simulate if options.guards is None else check_guards)(pool, options)
    print(f"{failures} failed, in {time.monotonic() - began:.0f} s")
    return bool(failures)


def simulate(pool, options):
    targets, first = [options.target] if options.target else TARGETS, options.seed or 0
    seeds = range(first, first - options.steps // -(STEPS * len(targets)))
    counts, failures = Counter(), 0
    wanted = [(target, seed) for seed in seeds for target in targets]
    for result in pool.imap(partial(_run, options), wanted):
        counts += result.counts
        if result.failure:
            failures += 1
            where = f"--target {result.target} --seed {result.seed}"
            print(*result.trace, f"{where}: {result.failure}", sep="\n", flush=True)
    print(", ".join(f"{count:,} {name}" for name, count in counts.most_common()))
    return failures


def _run(options, which):
    remove = GUARDS[options.without].remover() if options.without else None
    return runs.run(*which, lines=options.lines, prepare=remove)


def check_guards(pool, options):
    missed = 0
    for name, result in pool.imap(partial(_search, options), options.guards or GUARDS):
        missed += not result
        found = result and f"{result.target:8}{result.seed:4}  {result.failure.partition(':')[0]}"
        print(f"{name:40}{found or 'NOT CAUGHT'}", flush=True)
    return missed


def _search(options, name):
    """Any change to devplug may change a run, so later seeds are tried too."""
    guard = GUARDS[name]
    remove, first = guard.remover(), guard.seed if options.seed is None else options.seed
    for seed in range(first, first + options.tries):
        result = runs.run(options.target or guard.target, seed, lines=0, prepare=remove)
        # A crash may be the edit's own fault, and a failure with the guard in shows nothing.
        caught = result.failure and not result.failure.startswith("crash")
        if caught and not runs.run(result.target, seed, lines=0).failure:
            return name, result
    return name, None


if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of each set of strings
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
sys.exit(main())
