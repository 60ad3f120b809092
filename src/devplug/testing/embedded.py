"""The real daemon, inside the test's process."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from devplug.daemon.process import running
from devplug.daemon.settings import Settings
from devplug.engine.core import Engine
from devplug.kubelet.timeouts import Timeouts
from devplug.plugin import Plugin

T = TypeVar("T")

# The embedded kubelet has no containers that outlive their pods, so little waiting is needed.
HASTY = Timeouts(
    tick=0.02,
    quiet=0.03,
    unrecorded=1,
    settle=0.05,
    relist=0.05,
    poll=0.1,
    ended=0.05,
    vanished=0.1,
)


class EmbeddedDaemon:
    def __init__(self, settings: Settings, plugins: Sequence[Plugin]) -> None:
        self._stack = contextlib.AsyncExitStack()
        self._engine = _run(self._stack.enter_async_context(running(settings, plugins)))

    def inspect(self, look: Callable[[Engine], T]) -> T:
        """The engine may be touched only on its own loop."""

        async def on_loop() -> T:
            return look(self._engine)

        return _run(on_loop())

    def stop(self) -> None:
        _run(self._stack.aclose())


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for the whole process, since grpc.aio does not work across loops."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True, name="devplug").start()
    return loop


def _run(work: Coroutine[Any, Any, T]) -> T:
    return asyncio.run_coroutine_threadsafe(work, _loop()).result(60)
