"""Ends a launch when, and only when, its owner is gone.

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
from devplug.targets.host.launches import Launch
from devplug.targets.host.settings import DockerSettings

log = logging.getLogger("devplug")

_MAX_REMEMBERED = 1000


class OwnerTracker:
    def __init__(
        self, engine: Engine, api: DockerApi, containers: Containers, settings: DockerSettings
    ) -> None:
        self.wake = asyncio.Event()
        self.in_flight: Set[str] = set()  # launches that are being made
        self._engine, self._api, self._containers = engine, api, containers
        self._leases, self._settings = engine.leases, settings
        self._died_at: dict[str, float] = {}
        self._ending: set[str] = set()
        self._never_created: dict[str, None] = {}  # ended without a container
        self._pidfds: dict[str, int] = {}

    async def run(self) -> None:
        try:
            while True:
                held = launches.held(self._engine)
                for key in held.keys() - self.in_flight:
                    self._judge(held[key])
                self._forget(held.keys())
                self._remove_late_containers()
                await woken(self.wake, self._settings.tick if held else None)
        finally:
            self._forget(set())

    def destroyed(self, container: str, label: str) -> None:
        for launch in launches.held(self._engine).values():
            if launch.request.route == "run" and launch.is_for(container, label):
                self.end(launch)

    def is_elsewhere(self, launch: Launch) -> bool:
        """Whether its container is of another Docker engine than the one that has answered."""
        here, known = self._containers.docker, launch.container in self._containers.all
        other = bool(here and launch.docker) and launch.docker != here
        return other and launch.request.route == "run" and not known

    def end(self, launch: Launch) -> None:
        """Its volumes go first, so that they are not forgotten if Docker is away."""
        key, edits = launch.request.id, launch.edits
        if not (doomed := [one.name for one in (edits.volumes if edits else ()) if one.remove]):
            self._leases.end(launch.lease)
        elif key not in self._ending:
            self._ending.add(key)
            self._engine.services.tasks.launch(
                f"ending {key}", self._end_with_volumes(launch, doomed)
            )

    async def _end_with_volumes(self, launch: Launch, doomed: list[str]) -> None:
        key, problems = launch.request.id, self._engine.services.problems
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
                message = f"{error}; allocation {key} is held until it can"
                problems.report("VolumeLeft", key, message, "nothing")
                await asyncio.sleep(4 * self._settings.tick)
        problems.clear("VolumeLeft", key)
        self._leases.end(launch.lease)
        self._ending.discard(key)

    def _judge(self, launch: Launch) -> None:
        request, caller = launch.request, launch.caller
        if request.route == "process":
            self._watch(launch)
            pid, gone = str(caller.pid), not caller.alive
            owner: Owner | None = Owner(kind="process", id=pid, namespace=caller.user, name=pid)
        elif request.route == "runtime":
            owner, containers = self._container(launch, ""), self._containers
            # Docker tries a restart only once, so the devices must not go to a waiter in between.
            restarts = owner and containers.listed_at and containers.all[owner.id].running
            gone = not restarts and _is_removed(request.bundle)
        else:
            owner = self._container(launch, caller.user)
            listed = self._containers.listed_at is not None
            absent = owner is None and listed and not self.is_elsewhere(launch)
            gone = absent and (bool(launch.container) or self._was_never_created(launch))
        if gone:
            self.end(launch)
        elif owner:
            self._leases.assign(launch.lease, owner)
            if request.route == "run":
                self._leases.note(launch.lease, docker=self._containers.docker)

    def _container(self, launch: Launch, user: str) -> Owner | None:
        every, key = self._containers.all, launch.container or launch.request.container
        labelled = (one for one in every.values() if one.label == launch.request.id)
        found = every.get(key) if key else next(labelled, None)
        return found and Owner(kind="container", id=found.id, namespace=user, name=found.name)

    def _was_never_created(self, launch: Launch) -> bool:
        """A request to create the container may outlive its client, so Docker is asked later."""
        key, now = launch.request.id, time.monotonic()
        if launch.caller.alive:
            return False
        due = self._died_at.setdefault(key, now) + self._settings.launch_grace
        if (self._containers.listed_at or 0) > due:
            self._never_created = dict.fromkeys([*self._never_created, key][-_MAX_REMEMBERED:])
            return True
        if now > due:
            self._containers.stale.set()
        return False

    def _remove_late_containers(self) -> None:
        """Such a container has never run, and starting it would give its devices two owners."""
        for one in self._containers.all.values():
            if one.label in self._never_created and one.state == "created":
                del self._never_created[one.label]
                log.warning("removing %s, which was created after its launch had died", one.name)
                removal = self._api.remove("container", one.id)
                self._engine.services.tasks.launch(f"removing {one.name}", removal)

    def _watch(self, launch: Launch) -> None:
        """Hear of the process's end at once. Without pidfds, the next tick finds it."""
        if (key := launch.request.id) not in self._pidfds:
            with contextlib.suppress(OSError, AttributeError):  # an old kernel, a portable Python
                self._pidfds[key] = os.pidfd_open(launch.caller.pid)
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
