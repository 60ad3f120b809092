"""Calls a plugin's code, which may block, hang or raise anything."""

import asyncio
import functools
import inspect
import logging
import opcode
import time
from collections import Counter
from collections.abc import AsyncIterable, Callable, Iterator
from types import CodeType
from typing import Any

from devplug.engine import tasks
from devplug.engine.services import Services
from devplug.model.errors import BadInput, HookFailed, Refusal
from devplug.plugin import Plugin, defines

log = logging.getLogger("devplug")

MAX_LATE_CALLS = 8  # of one hook; each holds a thread
_MAX_MESSAGE = 1000  # gRPC carries an error's text in a header of limited size


class Hooks:
    """A hook is never cancelled at its deadline: stopping it half-way could leave anything."""

    def __init__(self, plugin: Plugin, services: Services) -> None:
        self.plugin = plugin
        self._services = services
        self._late: Counter[str] = Counter()
        self._last_error: dict[str, str] = {}

    def is_immediate(self, hook: str) -> bool:
        """Whether it runs on the loop and never awaits, so that it can never be late."""
        method = getattr(self.plugin, hook)
        return not defines(self.plugin, hook) or _never_awaits(getattr(method, "__code__", None))

    async def call(self, hook: str, *arguments: object) -> Any:
        """The hook's result, or HookFailed by the deadline."""
        if self._late[hook] >= MAX_LATE_CALLS:
            raise HookFailed(
                f"{self.plugin.name}.{hook} has {MAX_LATE_CALLS} calls that never returned; "
                "restart the daemon"
            )
        task = self._services.tasks.spawn(self.finish(hook, *arguments))
        await asyncio.wait([task], timeout=self._services.timing.hook_timeout)
        if not task.done():
            raise self.lateness(hook)
        return task.result()

    async def finish(
        self, hook: str, *arguments: object, on_late: Callable[[HookFailed], None] | None = None
    ) -> Any:
        """The hook's result, or HookFailed, however long it takes."""
        name, services, loop = self.plugin.name, self._services, asyncio.get_running_loop()
        began, late, timer = time.monotonic(), False, None

        def deadline_passed() -> None:
            nonlocal late, timer
            late = True
            self._late[hook] += 1
            services.metrics.hook_failures[name, hook] += 1
            stuck = f"{name}.{hook} is stuck; restart the daemon"
            report = functools.partial(services.problems.report, "HookStuck", f"{name}.{hook}")
            timer = loop.call_later(services.timing.stuck, report, stuck, "liveness")
            if on_late:
                on_late(self.lateness(hook))

        if not self.is_immediate(hook):
            timer = loop.call_later(services.timing.hook_timeout, deadline_passed)
        try:
            return await self._invoke(hook, arguments)
        except BaseException as error:  # sys.exit() in one plugin must not end the others
            task = asyncio.current_task()
            if task is None or task.cancelling() or isinstance(error, GeneratorExit):
                raise
            services.metrics.hook_failures[name, hook] += not late
            raise self._failure(hook, error) from error
        finally:
            if timer:
                timer.cancel()
            services.metrics.time_hook(name, hook, time.monotonic() - began)
            if late:
                self._late[hook] -= 1
                if not self._late[hook]:
                    services.problems.clear("HookStuck", f"{name}.{hook}")

    def lateness(self, hook: str) -> HookFailed:
        return HookFailed(
            f"{self.plugin.name}.{hook} did not return within "
            f"{self._services.timing.hook_timeout:g} s; if it needs longer, raise --hook-timeout"
        )

    async def _invoke(self, hook: str, arguments: tuple[object, ...]) -> Any:
        method = getattr(self.plugin, hook)
        if not defines(self.plugin, hook):
            return method(*arguments)
        if _never_awaits(getattr(method, "__code__", None)) or inspect.iscoroutinefunction(method):
            result = await method(*arguments)
        elif inspect.isawaitable(
            result := await tasks.in_thread(lambda: _unroll(method(*arguments)))
        ):
            result = await result  # an async hook behind a plain decorator
        result = _unroll(result)
        if isinstance(result, AsyncIterable):
            result = [item async for item in result]
        return result

    def _failure(self, hook: str, error: BaseException) -> HookFailed:
        foreseen = isinstance(error, Refusal | BadInput)
        text = f"{error}" if foreseen else f"{type(error).__name__}: {error}".removesuffix(": ")
        text = text[:_MAX_MESSAGE].encode(errors="replace").decode()
        if not foreseen and self._last_error.get(hook) != text:  # a retry would fill the log
            self._last_error[hook] = text
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename == __file__:
                frames = frames.tb_next  # the author's own frames are the ones of use
            log.error("%s.%s raised", self.plugin.name, hook, exc_info=(type(error), error, frames))
        return HookFailed(f"{self.plugin.name}.{hook} failed: {text}")


@functools.cache
def _never_awaits(code: CodeType | None) -> bool:
    if not (code and code.co_flags & inspect.CO_COROUTINE):
        return False
    return opcode.opmap["YIELD_VALUE"] not in code.co_code[::2]


def _unroll(result: object) -> object:
    """A generator's body runs only when it is read, and that must happen inside the hook."""
    return list(result) if isinstance(result, Iterator) else result
