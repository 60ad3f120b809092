"""Docker's containers, followed through its events and listed again after each, and any gap."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from devplug.engine.core import Engine
from devplug.engine.tasks import back_off, cancel, woken
from devplug.targets.host.docker_api import DockerApi, Unreachable
from devplug_runtime import LABEL


class Container(NamedTuple):
    id: str
    name: str
    state: str
    label: str  # the ID of its launch

    @property
    def running(self) -> bool:
        return self.state in ("running", "paused", "restarting")


class Inspected(NamedTuple):
    names: set[str]  # of the nodes that it was given, as they resolved at its last start
    ids: set[str]  # CDI names and GPU IDs
    variables: dict[str, str]  # those that devplug sets
    started: str


class Containers:
    """One task changes all of this, so a list is never older than what was learned before it."""

    def __init__(
        self, api: DockerApi, engine: Engine, destroyed: Callable[[str, str], None]
    ) -> None:
        self.all: dict[str, Container] = {}
        self.listed_at: float | None = None  # when `all` was asked for; None while Docker is away
        self.inspected: dict[str, Inspected] = {}
        self.docker = ""  # tells this Docker engine from others, once it has answered
        self.heard = False  # its containers have been known, or the host has no Docker
        self._restarted: set[str] = set()  # Docker has resolved their paths anew
        self._oci_runtimes: dict[str, list[str]] = {}  # each one's command
        self.tried = asyncio.Event()
        self.stale = asyncio.Event()
        self._api, self._engine, self._services = api, engine, engine.services
        self._destroyed = destroyed

    def uses(self, container: Container) -> bool:
        return any(self.inspected.get(container.id, ())[:2])

    async def oci_runtime(self, name: str) -> list[str] | None:
        if name not in self._oci_runtimes:  # Docker may have reloaded its config
            with contextlib.suppress(Unreachable):
                await self._read_info()
        return self._oci_runtimes.get(name)

    async def _read_info(self) -> str:
        self._oci_runtimes = _oci_runtimes(info := await self._api.get("/info") or {})
        return str(info.get("ID") or self._api.socket)

    async def follow(self) -> None:
        delays = back_off(0.05, 2)
        while True:
            try:
                await self._connected()
            except Unreachable as error:
                if self.listed_at is not None:
                    delays = back_off(0.05, 2)
                self.listed_at = None
                cure = "containers keep their devices until it does; see --docker-socket"
                self._services.problems.report("DockerAway", "docker", f"{error}; {cure}")
                if not self.heard and isinstance(error.__cause__, FileNotFoundError):
                    self.heard = True
                    self._engine.changed()
            self.tried.set()
            await asyncio.sleep(next(delays))

    async def _connected(self) -> None:
        async with self._api.events() as events:

            async def listen() -> None:
                with contextlib.suppress(OSError, ValueError):
                    async for event in events:
                        if event.get("Action") == "destroy":  # a waiter need not wait for a list
                            actor = event["Actor"]
                            self._destroyed(actor["ID"], actor["Attributes"].get(LABEL, ""))
                        elif event.get("Action") == "start":
                            self._restarted.add(event["Actor"]["ID"])
                        self.stale.set()
                self.stale.set()

            self._restarted.update(self.inspected)  # events may have been missed
            listening = self._services.tasks.spawn(listen())
            try:
                docker = await self._read_info()
                while not listening.done():
                    await self._list(docker)
                    await woken(self.stale, 60)
            finally:
                await cancel(listening)
        raise Unreachable("Docker has closed its stream of events")

    async def _list(self, docker: str) -> None:
        asked, restarted, self._restarted = time.monotonic(), self._restarted, set()
        if (listed := await self._api.get("/containers/json?all=1")) is None:
            raise Unreachable(f"{self._api.socket} is not Docker's socket")
        self.all = {one["Id"]: _container(one) for one in listed}
        self.inspected = {key: one for key, one in self.inspected.items() if key in self.all}
        first, self.docker, self.listed_at = self.docker != docker, docker, asked
        self.heard &= not first
        self._services.problems.clear("DockerAway", "docker")
        self._engine.changed()
        # Docker blocks an inspect while the runtime starts that container, so few stopped ones.
        wanted = (one for one in self.all.values() if one.running or (one.label and not self.heard))
        new = [one.id for one in wanted if one.id not in self.inspected or one.id in restarted]
        for key in new:
            found = self._inspect(await self._api.get(f"/containers/{key}/json") or {})
            if self.inspected.setdefault(key, found).started != found.started:
                self.inspected[key] = found
        if new or not self.heard:
            self.heard = True
            self._engine.changed()
        self.tried.set()

    def _inspect(self, found: dict[str, Any]) -> Inspected:
        host = found.get("HostConfig") or {}
        sources = (one["Source"] for one in found.get("Mounts") or ())
        mounted = {path for path in sources if path.startswith("/dev/")}
        paths = {device["PathOnHost"] for device in host.get("Devices") or ()}
        paths.update(path for path in mounted if not os.path.isdir(path))  # which opens no node
        resolved = self._engine.machine.resolve(paths).values()
        ids = {key for one in host.get("DeviceRequests") or () for key in one["DeviceIDs"] or ()}
        pairs = (one.partition("=") for one in (found.get("Config") or {}).get("Env") or ())
        variables = {name: value for name, _, value in pairs if name.startswith("DEVPLUG_")}
        started = (
            state.get("StartedAt", "") if isinstance(state := found.get("State"), dict) else ""
        )
        return Inspected(paths.union(mounted, *resolved), ids, variables, started)


def _container(listed: dict[str, Any]) -> Container:
    name = next(iter(listed["Names"] or ()), "").lstrip("/")
    return Container(listed["Id"], name, listed["State"], (listed["Labels"] or {}).get(LABEL, ""))


def _oci_runtimes(info: dict[str, Any]) -> dict[str, list[str]]:
    listed = (info.get("Runtimes") or {}).items()
    return {
        name: [one["path"], *(one.get("runtimeArgs") or ())]
        for name, one in listed
        if one.get("path")
    }
