"""python -m simulation, with tests/ on the path."""

import argparse
import os
import sys
import time
from collections import Counter

from simulation import runs
from simulation.world import STEPS, TARGETS


def main():
    parser = argparse.ArgumentParser(prog="simulation")
    parser.add_argument("--steps", type=int, default=1, help="in all; by default, one run")
    parser.add_argument("--seed", type=int, default=0, help="the first")
    parser.add_argument("--target", choices=TARGETS, action="append")
    parser.add_argument("--lines", type=int, default=60, help="of a failure's trace")
    options = parser.parse_args()
    return simulate(options.target or list(TARGETS), options)


def simulate(targets, options):
    began, counts, failures = time.monotonic(), Counter(), 0
    for seed in range(options.seed, options.seed - options.steps // -(STEPS * len(targets))):
        for target in targets:
            result = runs.run(target, seed, lines=options.lines)
            counts += result.counts
            if result.failure:
                failures += 1
                print(*result.trace, f"--target {target} --seed {seed}: {result.failure}", sep="\n")
    print(", ".join(f"{count:,} {name}" for name, count in counts.most_common()))
    print(f"{failures} runs failed, in {time.monotonic() - began:.0f} s")
    return bool(failures)


if os.environ.get("PYTHONHASHSEED") != "0":  # it decides the order of each set of strings
    os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
sys.exit(main())
