"""The `context` that a plugin is given."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from devplug.engine.ledger import Ledger
from devplug.engine.services import Services
from devplug.model.allocations import Allocation


class PluginContext:
    def __init__(self, name: str, services: Services, ledger: Ledger, wake: asyncio.Event) -> None:
        self.root, self.target, self.dry_run = services.root, services.target, services.dry_run
        self.hook_timeout = services.timing.hook_timeout
        self._topics: set[str] | None = set()
        self._state_dir = services.state_dir / "plugins" / name
        self._services, self._ledger, self._wake = services, ledger, wake
        self._loop = asyncio.get_running_loop()

    @property
    def state_dir(self) -> Path:
        for directory in (self._state_dir.parent.parent, self._state_dir.parent, self._state_dir):
            if not self.dry_run:
                directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self._state_dir

    def refresh(self) -> None:
        self._on_loop(self._wake.set)

    def report(self, topic: str, problem: str | None) -> None:
        self._on_loop(lambda: self._report(topic, problem))

    def close(self) -> None:
        """An instance that has stopped leaves no problem behind, and can report none."""
        for topic in self._topics or ():
            self._services.problems.forget((self, topic))
        self._topics = None

    def allocations(self) -> Sequence[Allocation]:
        return [record.allocation for record in self._ledger.records()]

    def in_use(self, *, running: bool = False) -> Mapping[str, Set[str]]:
        return self._services.in_use(running)

    def remember(self, allocation: Allocation, /, **values: Any) -> None:
        self._ledger.remember(allocation.id, values)

    def _report(self, topic: str, problem: str | None) -> None:
        if self._topics is None:
            return
        if problem:
            self._topics.add(topic)
            self._services.problems.report((self, topic), str(problem), "nothing")
        else:
            self._topics.discard(topic)
            self._services.problems.clear((self, topic))

    def _on_loop(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # a plugin's thread may outlive the loop
            self._loop.call_soon_threadsafe(work)
