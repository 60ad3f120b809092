"""Runs a module's cases at the same time, since each mostly waits for the kubelet."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from e2e.worlds import WORLDS

_AT_ONCE = 12


@contextlib.contextmanager
def started(request, tmp_path_factory, play):
    """A future for each selected test of the module, by its name.

    `play` gets a world on the test's `target`, and the test's other parameters.
    """

    def run(directory, target, **parameters):
        world = WORLDS[target](directory)
        try:
            with contextlib.closing(world):
                play(world, **parameters)
        except Exception as error:
            error.add_note(f"The daemon's log:\n{world.logs()}")
            raise

    pool = ThreadPoolExecutor(_AT_ONCE)
    try:
        yield {
            item.name: pool.submit(run, tmp_path_factory.mktemp("world"), **item.callspec.params)
            for item in request.session.items
            if item.module is request.module
        }
    finally:
        pool.shutdown(cancel_futures=True)
