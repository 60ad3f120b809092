"""Ends a lease when, and only when, its owner is gone.

- run: its container is removed, or its client has died and Docker shows no container for it.
- process: the process ends.
- runtime: containerd has removed its bundle, and Docker is not about to restart the container.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Set

from devplug.engine.core import Engine
from devplug.engine.tasks import woken
from devplug.model.allocations import Owner
from devplug.model.errors import Refusal
from devplug.targets.host import launches
from devplug.targets.host.containers import Containers
from devplug.targets.host.docker_api import DockerApi
from devplug.targets.host.launches import Lease
from devplug.targets.host.settings import DockerSettings

log = logging.getLogger("devplug")

_MAX_REMEMBERED = 1000


class OwnerTracker:
    def __init__(
        self, engine: Engine, api: DockerApi, containers: Containers, settings: DockerSettings
    ) -> None:
        self.wake = asyncio.Event()
        self.in_flight: Set[str] = set()  # leases that are being made
        self._engine, self._api, self._containers, self._settings = (
            engine,
            api,
            containers,
            settings,
        )
        self._died_at: dict[str, float] = {}
        self._ending: set[str] = set()
        self._stillborn: dict[str, None] = {}  # ended without a container
        self._pidfds: dict[str, int] = {}

    async def run(self) -> None:
        try:
            while True:
                held = launches.held(self._engine)
                for key in held.keys() - self.in_flight:
                    with contextlib.suppress(Refusal):  # the ledger cannot be written: next time
                        self._judge(held[key])
                self._forget(held.keys())
                self._remove_latecomers()
                await woken(self.wake, self._settings.tick if held else None)
        finally:
            self._forget(set())

    def destroyed(self, container: str, label: str) -> None:
        for key, lease in launches.held(self._engine).items():
            if lease.terms.route == "run" and (lease.container or key) in (container, label):
                self.end(lease)

    def end(self, lease: Lease) -> None:
        """Its volumes go first, so that they are not forgotten if Docker is away."""
        key, edits = lease.terms.id, lease.edits
        if not (doomed := [one.name for one in (edits.volumes if edits else ()) if one.remove]):
            lease.end()
        elif key not in self._ending:
            self._ending.add(key)
            self._engine.services.tasks.spawn(self._end_with_volumes(lease, doomed))

    async def _end_with_volumes(self, lease: Lease, doomed: list[str]) -> None:
        key, problems = lease.terms.id, self._engine.services.problems
        while doomed:
            others = (
                one.edits
                for name, one in launches.held(self._engine).items()
                if name not in self._ending
            )
            wanted = {volume.name for edits in others if edits for volume in edits.volumes}
            try:
                if doomed[-1] not in wanted:
                    await self._api.remove("volume", doomed[-1])
                doomed.pop()
            except Refusal as error:
                problems.report(key, f"{error}; allocation {key} is held until it can", "nothing")
                await asyncio.sleep(4 * self._settings.tick)
        problems.clear(key)
        lease.end()
        self._ending.discard(key)

    def _judge(self, lease: Lease) -> None:
        terms, caller = lease.terms, lease.caller
        if terms.route == "process":
            self._watch(lease)
            pid, gone = str(caller.pid), not caller.alive
            owner: Owner | None = Owner(kind="process", id=pid, namespace=caller.user, name=pid)
        elif terms.route == "runtime":
            owner, containers = self._container(lease, ""), self._containers
            # Docker tries a restart only once, so the devices must not go to a waiter in between.
            restarts = owner and containers.listed_at and containers.all[owner.id].running
            gone = not restarts and _is_removed(terms.bundle)
        else:
            owner = self._container(lease, caller.user)
            absent = owner is None and self._containers.listed_at is not None
            gone = absent and (bool(lease.container) or self._stillbirth(lease))
        if gone:
            self.end(lease)
        elif owner:
            lease.assign(owner)

    def _container(self, lease: Lease, user: str) -> Owner | None:
        """The label counts only until the container is known: `docker commit` copies labels."""
        every, key = self._containers.all, lease.container or lease.terms.container
        labelled = (one for one in every.values() if one.lease == lease.terms.id)
        found = every.get(key) if key else next(labelled, None)
        return found and Owner(kind="container", id=found.id, namespace=user, name=found.name)

    def _stillbirth(self, lease: Lease) -> bool:
        """A request to create the container may outlive its client, so Docker is asked later."""
        key, now = lease.terms.id, time.monotonic()
        if lease.caller.alive:
            return False
        due = self._died_at.setdefault(key, now) + self._settings.launch_grace
        if (self._containers.listed_at or 0) > due:
            self._stillborn = dict.fromkeys([*self._stillborn, key][-_MAX_REMEMBERED:])
            return True
        if now > due:
            self._containers.stale.set()
        return False

    def _remove_latecomers(self) -> None:
        """Such a container has never run, and starting it would give its devices two owners."""
        for one in self._containers.all.values():
            if one.lease in self._stillborn and one.state == "created":
                del self._stillborn[one.lease]
                log.warning("removing %s, which was created after its launch had died", one.name)
                self._engine.services.tasks.spawn(self._api.remove("container", one.id))

    def _watch(self, lease: Lease) -> None:
        """Hear of the process's end at once. Without pidfds, the next tick finds it."""
        if (key := lease.terms.id) not in self._pidfds:
            with contextlib.suppress(OSError, AttributeError):  # an old kernel, a portable Python
                self._pidfds[key] = os.pidfd_open(lease.caller.pid)
                asyncio.get_running_loop().add_reader(self._pidfds[key], self._exited, key)

    def _exited(self, key: str) -> None:
        asyncio.get_running_loop().remove_reader(self._pidfds[key])
        self.wake.set()

    def _forget(self, kept: Set[str]) -> None:
        self._died_at = {key: when for key, when in self._died_at.items() if key in kept}
        for key in self._pidfds.keys() - kept:
            asyncio.get_running_loop().remove_reader(self._pidfds[key])
            os.close(self._pidfds.pop(key))


def _is_removed(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False
