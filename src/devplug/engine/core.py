"""All plugins of a daemon, and which of them serves which resource."""

import asyncio
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devplug.engine.allocator import Allocator
from devplug.engine.runner import Runner
from devplug.engine.services import Services
from devplug.engine.tasks import cancel
from devplug.ledger.records import Record
from devplug.model.errors import BadInput
from devplug.plugin import Plugin, check_plugin


class Holding(NamedTuple):
    allocator: Allocator
    record: Record


class Engine:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.runners: dict[str, Runner] = {}  # by plugin name
        self.resources: dict[str, Runner] = {}
        self.on_change: Callable[[], None] = lambda: None  # the target's
        self.exclude: Callable[[], None] = lambda: None  # updates `services.excluded`
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._clashes: set[tuple[str, str]] = set()
        self._wanted: dict[str, Plugin] = {}

    def load(self, plugins: Sequence[Plugin]) -> None:
        """Serve exactly these. One that replaces its namesake takes over pools and ledger."""
        self._wanted = by_name(plugins)
        self.services.plugins = self._wanted.keys() | self.runners.keys()
        for name, runner in self.runners.items():
            runner.replace(self._wanted.get(name))
        for name, plugin in self._wanted.items():
            if name not in self.runners:
                self._add(plugin)

    def holdings(self) -> list[Holding]:
        """Every plugin's allocations, in any state. Safe from any thread."""
        return [
            Holding(runner.allocator, record)
            for runner in list(self.runners.values())
            for record in runner.allocator.ledger.records()
        ]

    def in_use(self, running: bool) -> dict[str, set[str]]:
        """`Context.in_use`, for a target that keeps every allocation."""
        ids: dict[str, set[str]] = {}
        for _, record in self.holdings():
            ids.setdefault(record.allocation.resource, set()).update(record.allocation.ids)
        return ids

    async def close(self) -> None:
        await cancel(*self._tasks.values())
        await asyncio.gather(*(runner.stop() for runner in self.runners.values()))
        await self.services.tasks.close()
        for runner in self.runners.values():
            runner.allocator.ledger.close()

    def _add(self, plugin: Plugin) -> None:
        name, tasks = plugin.name, self.services.tasks
        runner = self.runners[name] = Runner(plugin, self.services, self.changed)
        releasing = tasks.keep(f"releasing for {name}", runner.allocator.keep_releasing)

        async def run() -> None:
            await runner.run()
            releasing.cancel()
            runner.allocator.ledger.close()
            del self.runners[name], self._tasks[name]
            if name in self._wanted:  # put back while it was stopping
                self._add(self._wanted[name])
            self.changed()

        self._tasks[name] = tasks.keep(f"the plugin {name}", run)

    def changed(self) -> None:
        """A resource stays with the plugin that had it first."""
        offered = {runner: runner.resources() for runner in self.runners.values()}
        self.resources = {
            resource: runner
            for resource, runner in self.resources.items()
            if resource in offered.get(runner, ())
        }
        clashes = set()
        for runner, resources in offered.items():
            for resource in sorted(resources):
                if (first := self.resources.setdefault(resource, runner)) is not runner:
                    clashes.add((resource, runner.name))
                    self.services.problems.report(
                        (resource, runner.name),
                        f"{runner.name} offers {resource}, which {first.name} serves already; "
                        "rename one of them",
                    )
        for clash in self._clashes - clashes:
            self.services.problems.clear(clash)
        self._clashes = clashes
        self.exclude()
        self.on_change()


def by_name(plugins: Sequence[Plugin]) -> dict[str, Plugin]:
    named: dict[str, Plugin] = {}
    for plugin in map(check_plugin, plugins):
        if named.setdefault(plugin.name, plugin) is not plugin:
            raise BadInput(f"two plugins are named {plugin.name!r}; set another `name` on one")
    return named
