"""What clients can ask of the daemon: allocate, release and status."""

import asyncio
import contextlib
import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any

import msgspec

from devplug.engine.core import Engine
from devplug.engine.offers import Offer
from devplug.engine.records import Record
from devplug.engine.tasks import cancel
from devplug.model.errors import Refusal
from devplug.targets.docker import leases, server
from devplug.targets.docker.api import DockerApi
from devplug.targets.docker.containers import Containers
from devplug.targets.docker.delivery import Delivery
from devplug.targets.docker.grants import Grants
from devplug.targets.docker.leases import Caller, Lease, Terms
from devplug.targets.docker.owners import OwnerTracker
from devplug.targets.docker.queue import Queue
from devplug.targets.docker.server import Message
from devplug.targets.docker.settings import DockerSettings
from devplug.targets.docker.supply import Supply

log = logging.getLogger("devplug")

_MAX_RESOURCES = 16
_LASTS = {
    "run": "until the container is removed",
    "process": "until the process ends",
    "runtime": "until the container stops",
}


class DockerTarget:
    def __init__(self, engine: Engine, settings: DockerSettings) -> None:
        self._engine, self._settings = engine, settings
        self._open = contextlib.ExitStack()
        self._was_up = False
        self._tasks: list[asyncio.Task[None]] = []
        api = DockerApi(settings.docker_socket)
        self._containers = Containers(api, engine.runtime, self._changed, self._destroyed)
        self._supply = Supply(engine, self._containers)
        self._owners = OwnerTracker(engine, api, self._containers, settings)
        delivery = Delivery(settings, engine.runtime.root, engine.runtime.state_dir)
        self._grants = Grants(engine, api, self._containers, self._supply, self._owners, delivery)
        self._queue = Queue(engine, self._supply, self._grants, settings)
        self._owners.in_flight = self._queue.in_flight.keys()
        engine.on_change = self._changed
        engine.runtime.in_use = engine.in_use

    async def open(self, status: Callable[[], Message]) -> None:
        self._status, tasks = status, self._engine.runtime.tasks
        listener = server.bind(self._settings, self._open)
        self._tasks = [
            tasks.keep("following Docker", self._containers.follow),
            tasks.keep("tracking owners", self._owners.run),
            tasks.keep("the queue", self._run_queue),
        ]
        self._open.callback((await server.serve(listener, self._handle, tasks)).close)

    async def close(self) -> None:
        await cancel(*self._tasks)  # the queue first, so that its file keeps those who wait
        self._open.close()

    def serves(self, resource: str) -> bool:
        return True

    def offer(self, resource: str) -> Offer:
        return self._supply.offer(resource)

    def describe(self, record: Record) -> Message:
        terms = record.notes["terms"]
        user = record.notes["caller"]["user"]
        return {"id": terms["id"], "user": user, "lasts": _LASTS[terms["route"]]}

    def queue(self) -> list[Message]:
        return [
            {
                "user": ticket.caller.user,
                "pid": ticket.caller.pid,
                "requests": ticket.terms.requests,
                "ageSeconds": max(0, round(time.time() - ticket.since)),
            }
            for ticket in (waiter.ticket for waiter in self._queue.waiters.values())
        ]

    def _changed(self) -> None:
        self._owners.wake.set()
        self._queue.wake.set()

    def _destroyed(self, container: str, label: str) -> None:
        self._owners.destroyed(container, label)

    async def _run_queue(self) -> None:
        await self._started()
        for resource in self._settings.runtime_limits.keys() - self._engine.resources.keys():
            log.warning("--runtime-limit names %s, which no plugin offers now", resource)
        await self._queue.run()

    async def _started(self) -> None:
        """Until the ledgers are open and Docker has been asked, too much would look free."""
        if not self._containers.tried.is_set():
            with contextlib.suppress(TimeoutError):  # an inspect may be waiting for this request
                await asyncio.wait_for(self._containers.tried.wait(), 3)
        while not self._was_up and any(one.starting for one in self._engine.runners.values()):
            await asyncio.sleep(0.02)
        self._was_up = True  # a plugin that a reload adds must not hold the others up

    async def _handle(
        self, question: Message, caller: Caller, tell: Callable[[Message], None]
    ) -> Message:
        verb = question.pop("do", None)
        if verb == "status":
            return self._status()
        await self._started()
        if verb == "release":
            return self._release(
                str(question.get("id")), caller, force=question.get("force") is True
            )
        if verb != "allocate":
            raise Refusal("expected allocate, release or status; is the client a newer devplug?")
        terms = self._terms(question, caller)
        if terms.dry_run:
            return await self._preview(terms)
        renewed = False
        for key, lease in leases.held(self._engine).items():
            if key == terms.id and lease.caller != caller:
                raise Refusal(f"the ID {key} is in use")
            if key == terms.id and lease.edits:  # the answer was lost in a restart
                return await self._grants.deliver(lease)
            if key == terms.id or (terms.container and lease.terms.container == terms.container):
                self._owners.end(lease)  # half-made, or of that container's previous run
                renewed = True  # it has had its turn
        return await self._queue.wait(terms, caller, tell, first=renewed)

    def _terms(self, question: Message, caller: Caller) -> Terms:
        try:
            terms = msgspec.convert(question, Terms)
        except msgspec.ValidationError as error:
            raise Refusal(f"not a valid request: {error}") from None
        if not re.fullmatch("[0-9a-f]{12}", terms.id):
            raise Refusal("not a valid request: its ID must be 12 hex digits")
        if not 0 < len(terms.requests) <= _MAX_RESOURCES or min(terms.requests.values()) < 1:
            raise Refusal(f"ask for 1 to {_MAX_RESOURCES} resources, and at least 1 of each")
        if not caller.fingerprint:
            raise Refusal(
                "the daemon cannot see this process; run both in the host's PID namespace"
            )
        if terms.route != "runtime":
            return msgspec.structs.replace(terms, container="", bundle="")
        if caller.uid != 0 or terms.wait:
            raise Refusal("only root may ask as the runtime, and it cannot wait")
        if not os.path.isdir(terms.bundle):  # its end could not be seen either
            raise Refusal(f"the daemon cannot see {terms.bundle}; run it on the host itself")
        if terms.from_env and not self._settings.env_requests:
            raise Refusal("DEVPLUG_REQUEST is turned off here; use the annotation devplug.request")
        for resource, count in terms.requests.items():
            if count > (most := self._settings.runtime_limits.get(resource, count)):
                raise Refusal(
                    f"--runtime-limit allows a container {most} of {resource}, not {count}"
                )
        return terms

    async def _preview(self, terms: Terms) -> Message:
        self._supply.check_possible(terms.requests)
        for resource, count in terms.requests.items():
            if (free := len(self._supply.free(self.offer(resource)))) < count:
                raise Refusal(f"{count} of {resource} needed, {free} free; see devplug status")
        return await self._grants.preview(terms)

    def _release(self, key: str, caller: Caller, *, force: bool) -> dict[str, Any]:
        held = leases.held(self._engine)
        named = [
            one for one in held.values() if one.owner and key in (one.owner.name, one.owner.id)
        ]
        if not (lease := held.get(key) or next(iter(named), None)):
            raise Refusal(f"no allocation or container is named {key!r:.99}; see devplug status")
        if caller.uid not in (0, lease.caller.uid):
            raise Refusal(
                f"{key} belongs to {lease.caller.user}; only that user or root can end it"
            )
        if lease.terms.id in self._queue.in_flight:
            raise Refusal(f"{key} is still being made; try again")
        if not force and (user := self._live_user(lease)):
            raise Refusal(
                f"{user}; end that first, or give --force to release the devices under it"
            )
        self._owners.end(lease)
        stopped = self._containers.all.get(lease.container) if lease.terms.route == "run" else None
        return {"released": lease.terms.id, "container": stopped and stopped.name}

    def _live_user(self, lease: Lease) -> str:
        if lease.terms.route == "runtime":
            return "its container is running"
        if lease.terms.route == "run" and self._containers.listed_at is None:
            return "Docker does not answer, and its container may be running"
        container = self._containers.all.get(lease.container)
        if container:  # even a stopped one can start again
            return f"the container {container.name} still exists"
        return f"the process {lease.caller.pid} is running" if lease.caller.alive else ""
