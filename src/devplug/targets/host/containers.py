"""Docker's containers, followed through its events and listed again after each, and any gap."""

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from devplug.engine.services import Services
from devplug.engine.tasks import back_off, cancel, woken
from devplug.targets.host.docker_api import DockerApi, Unreachable
from devplug_runtime import LABEL


class Container(NamedTuple):
    id: str
    name: str
    state: str
    lease: str  # from its label

    @property
    def running(self) -> bool:
        return self.state in ("running", "paused", "restarting")


class Containers:
    """One task changes all of this, so a list is never older than what was learned before it."""

    def __init__(
        self,
        api: DockerApi,
        services: Services,
        changed: Callable[[], None],
        destroyed: Callable[[str, str], None],
    ) -> None:
        self.all: dict[str, Container] = {}
        self.listed_at: float | None = None  # when `all` was asked for; None while Docker is away
        self.uses: dict[str, set[str]] = {}  # by container: device paths, CDI names and GPU IDs
        self._oci_runtimes: dict[str, list[str]] = {}  # each one's command
        self.tried = asyncio.Event()
        self.stale = asyncio.Event()
        self._api, self._services = api, services
        self._changed, self._destroyed = changed, destroyed

    async def oci_runtime(self, name: str) -> list[str] | None:
        if name not in self._oci_runtimes:  # Docker may have reloaded its config
            with contextlib.suppress(Unreachable):
                await self._read_oci_runtimes()
        return self._oci_runtimes.get(name)

    async def _read_oci_runtimes(self) -> None:
        self._oci_runtimes = _oci_runtimes(await self._api.get("/info") or {})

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
                self._services.problems.report(self, f"{error}; {cure}")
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
                        self.stale.set()
                self.stale.set()

            listening = self._services.tasks.spawn(listen())
            try:
                await self._read_oci_runtimes()
                while not listening.done():
                    await self._list()
                    await woken(self.stale, 60)
            finally:
                await cancel(listening)
        raise Unreachable("Docker has closed its stream of events")

    async def _list(self) -> None:
        asked = time.monotonic()
        if (listed := await self._api.get("/containers/json?all=1")) is None:
            raise Unreachable(f"{self._api.socket} is not Docker's socket")
        self.all = {one["Id"]: _container(one) for one in listed}
        self.uses = {key: uses for key, uses in self.uses.items() if key in self.all}
        self.listed_at = asked
        self._services.problems.clear(self)
        self._changed()
        # Only running ones: Docker blocks an inspect while the runtime creates that container.
        if new := [one.id for one in self.all.values() if one.running and one.id not in self.uses]:
            for key in new:
                self.uses[key] = _uses(await self._api.get(f"/containers/{key}/json") or {})
            self._changed()
        self.tried.set()


def _container(listed: dict[str, Any]) -> Container:
    name = next(iter(listed["Names"] or ()), "").lstrip("/")
    return Container(listed["Id"], name, listed["State"], (listed["Labels"] or {}).get(LABEL, ""))


def _uses(inspected: dict[str, Any]) -> set[str]:
    host = inspected.get("HostConfig") or {}
    paths = [device["PathOnHost"] for device in host.get("Devices") or ()]
    directories = [f"{os.path.realpath(path)}/" for path in paths if os.path.isdir(path)]
    paths += (
        one["Source"] for one in inspected.get("Mounts") or () if one["Source"].startswith("/dev/")
    )
    named = (name for one in host.get("DeviceRequests") or () for name in one["DeviceIDs"] or ())
    return {*map(os.path.realpath, paths), *directories, *named}


def _oci_runtimes(info: dict[str, Any]) -> dict[str, list[str]]:
    listed = (info.get("Runtimes") or {}).items()
    return {
        name: [one["path"], *(one.get("runtimeArgs") or ())]
        for name, one in listed
        if one.get("path")
    }
