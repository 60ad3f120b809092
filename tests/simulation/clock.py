"""An event loop on a virtual clock, and processes that can be killed between two callbacks."""

import asyncio
import contextvars
import heapq
import itertools
from collections import deque

_PROCESS = contextvars.ContextVar("process", default=None)
_INSTANT = 1e-6  # what a callback takes, so that no two events have one time
_MOST_AT_ONCE = 200_000
_serials = itertools.count()


class Killed(BaseException):
    """Unwinds the call in which its process died."""


class Process:
    """Once it is dead, none of its callbacks runs, and so no `finally` either."""

    def __init__(self):
        self.alive = True
        self._context = contextvars.Context()
        self._context.run(_PROCESS.set, self)

    def spawn(self, work):
        return asyncio.get_running_loop().create_task(work, context=self._context.copy())


class _Numbered:
    """A set of them has the same order in every run, which addresses would not give."""

    def __init__(self, *arguments, **options):
        self._serial = next(_serials)
        super().__init__(*arguments, **options)

    def __hash__(self):
        return self._serial


class Future(_Numbered, asyncio.Future):
    pass


class Task(_Numbered, asyncio.Task):
    pass


class Loop(asyncio.AbstractEventLoop):
    def __init__(self, failed):
        """`failed` is told of each error that no one has handled."""
        self.now, self.stopped, self._failed = 1000.0, False, failed
        self._ready, self._timers = deque(), []
        self._tasks = set()  # collecting a dead process's task would run its `finally`

    def run(self, work):
        asyncio._set_running_loop(self)
        main, ready, at_once = self.create_task(work), self._ready, 0
        while not (self.stopped or main.done()):
            if ready:
                handle, at_once = ready.popleft(), at_once + 1
                if at_once > _MOST_AT_ONCE:
                    self._failed(f"the loop never waits: {handle}")
            else:
                when, _, handle = heapq.heappop(self._timers)
                if not handle._cancelled and when > self.now:
                    self.now, at_once = when, 0
            process = handle._context.get(_PROCESS)
            if not handle._cancelled and (process is None or process.alive):
                self.now += _INSTANT
                handle._run()

    def time(self):
        return self.now

    def call_soon(self, callback, *arguments, context=None):
        self._ready.append(handle := asyncio.Handle(callback, arguments, self, context))
        return handle

    call_soon_threadsafe = call_soon

    def call_at(self, when, callback, *arguments, context=None):
        handle = asyncio.TimerHandle(when, callback, arguments, self, context)
        heapq.heappush(self._timers, (when, next(_serials), handle))
        return handle

    def call_later(self, delay, callback, *arguments, context=None):
        return self.call_at(self.now + delay, callback, *arguments, context=context)

    def create_future(self):
        return Future(loop=self)

    def create_task(self, work, **options):
        self._tasks.add(task := Task(work, loop=self, **options))
        task.add_done_callback(self._tasks.discard)
        return task

    def call_exception_handler(self, context):
        if isinstance(context.get("exception"), Killed):
            return
        self._failed(
            f"{context['message']}: {context.get('exception')!r}", context.get("exception")
        )

    def get_debug(self):
        return False

    def is_closed(self):
        return False

    def _timer_handle_cancelled(self, handle):
        pass


def now():
    return asyncio.get_running_loop().now


async def forever():
    await Future()
