"""Paths that two plugins both list, which may be on purpose or a matter of timing.

After a renumbering, one plugin's list is older than the other's. So a path counts as shared only
when both plugins have discovered again, and still list it.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Collection
from typing import TYPE_CHECKING

from devplug.model.device_index import host_paths

if TYPE_CHECKING:
    from devplug.engine.runner import Runner


class Overlaps:
    def __init__(self) -> None:
        self.confirmed = frozenset[str]()
        self.asked: set[Runner] = set()  # the plugins that list an unconfirmed path
        self.round = 0  # a discovery confirms only if it began in this one
        self._unconfirmed: dict[str, set[Runner]] = {}
        self._settled = asyncio.Event()

    def update(self, runners: Collection["Runner"]) -> None:
        listing: dict[str, set[Runner]] = defaultdict(set)
        for runner in runners if len(runners) > 1 else ():
            for pool in runner.inventory.pools.values() if runner.inventory else ():
                for device in pool.devices:
                    for path in (*host_paths(device), *device.edits.cdi):
                        listing[path].add(runner)
        twice = {path: who for path, who in listing.items() if len(who) > 1}
        self.confirmed = self.confirmed.intersection(twice)
        unconfirmed = {path: who for path, who in twice.items() if path not in self.confirmed}
        self.asked = set().union(*unconfirmed.values())
        if unconfirmed != self._unconfirmed:
            self._unconfirmed, self.round = unconfirmed, self.round + 1
            for runner in runners:
                if runner in self.asked:
                    runner.wake.set()
        elif all(runner.round == self.round and runner.is_current for runner in self.asked):
            self.confirmed, self._unconfirmed, self.asked = frozenset(twice), {}, set()
        (self._settled.clear if self.asked else self._settled.set)()

    async def settle(self, timeout: float) -> None:
        """An owner that comes sooner has its nodes alone."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._settled.wait(), timeout)
