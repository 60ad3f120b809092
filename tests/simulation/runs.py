"""Makes each run in a child process, which it may patch and leave in any state."""

import gc
import os
import pickle
import shutil
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from simulation.world import World

_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Result(NamedTuple):
    target: str
    seed: int
    failure: str
    trace: list[str]
    counts: Counter


def run(target, seed, *, lines=60, prepare=None):
    """`prepare` is called first, in the child."""
    reading, writing = os.pipe()
    top = tempfile.mkdtemp(prefix="sim", dir=_IN_MEMORY)
    gc.freeze()  # or the child's collector would copy every page
    if not (pid := os.fork()):
        try:
            gc.disable()  # when it runs, it could close a coroutine
            if prepare:
                prepare()
            world = World(target, seed, Path(top), lines)
            world.run()
            world.counts["seconds"] = round(world.loop.now)
            trace = [f"{when:9.3f} {text}".replace(top, "") for when, text in world.trace]
            with open(writing, "wb") as pipe:
                pickle.dump(Result(target, seed, world.failure, trace, world.counts), pipe)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe:
            return pickle.load(pipe)
    finally:
        os.waitpid(pid, 0)
        shutil.rmtree(top)
