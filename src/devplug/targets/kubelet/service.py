"""The DevicePlugin service of one resource."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import grpc

from devplug.engine.allocator import Brief
from devplug.engine.core import Engine
from devplug.engine.offers import Offer
from devplug.engine.preference import prefer
from devplug.engine.records import Record
from devplug.engine.runner import Runner
from devplug.model.allocations import Request
from devplug.model.devices import Pool
from devplug.model.edits import Edits
from devplug.model.errors import HookFailed, Refusal
from devplug.plugin import defines
from devplug.targets.kubelet import messages
from devplug.targets.kubelet.handover import Handover
from devplug.targets.kubelet.podresources import PodResources
from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire import rpc

log = logging.getLogger("devplug")

_BRIEF = Brief(messages.ACCEPTS)
_MAX_CONTAINERS = 100  # the kubelet sends one, and each costs the ledger two syncs

Call = grpc.aio.ServicerContext[Any, Any]


class Options(NamedTuple):
    pre_start_required: bool = False
    get_preferred_allocation_available: bool = False


class Ownership(NamedTuple):
    """The parts that all resources share."""

    pod_resources: PodResources
    handover: Handover
    allocated: Callable[[], None]
    groups: Callable[[Edits], Edits] | None


class Service:
    def __init__(self, resource: str, engine: Engine, ownership: Ownership) -> None:
        self.resource = resource
        self.options = Options()
        self._engine, self._ownership = engine, ownership
        self._metrics = engine.runtime.metrics
        self._offer: Offer | None = None
        self._list = b""
        self._streams: set[asyncio.Event] = set()
        self._resent: set[asyncio.Event] = set()
        for counter in (self._metrics.allocations, self._metrics.refusals):
            counter[resource,] += 0

    def handlers(self, on_stream: Callable[[], Callable[[], None]]) -> "grpc.GenericRpcHandler":
        """`on_stream` is called when a stream opens, and what it returns when that one ends."""

        async def list_and_watch(_: pb.Empty, call: Call) -> None:
            ended = on_stream()
            try:
                await self._stream(call)
            finally:
                ended()

        return rpc.handlers(
            pb.DESCRIPTOR.services_by_name["DevicePlugin"],
            {
                "GetDevicePluginOptions": self._options,
                "ListAndWatch": list_and_watch,
                "GetPreferredAllocation": self._prefer,
                "Allocate": self._allocate,
                "PreStartContainer": self._pre_start,
            },
        )

    def update(self) -> None:
        """Follow the engine. Streams hear of it only if the list differs."""
        runner, problems = self._engine.resources.get(self.resource), self._engine.runtime.problems
        offer = runner.offer(self.resource) if runner else Offer(Pool(self.resource, ()))
        if runner:
            plugin = runner.hooks.plugin
            chooses = offer.pool.policy or defines(plugin, "prefer")
            self.options = Options(
                defines(plugin, "pre_start"), bool(chooses) or runner.allocator.ledger.durable
            )
        if offer == self._offer:
            return
        self._offer = offer
        try:
            self._list = messages.device_list(offer)
            problems.clear(self)
        except Refusal as error:
            self._list = messages.keep_listed(self._list, offer)
            problems.report(self, str(error))
        for stream in self._streams:
            stream.set()

    def resend(self) -> bool:
        """Send the same list again, which makes the kubelet write its checkpoint."""
        self._resent = set(self._streams)
        for stream in self._streams:
            stream.set()
        return bool(self._streams)

    async def _stream(self, call: Call) -> None:
        changed, sent = asyncio.Event(), None
        self._streams.add(changed)
        try:
            while True:
                if sent != self._list or changed in self._resent:
                    self._resent.discard(changed)
                    await call.write(sent := self._list)
                await changed.wait()
                changed.clear()
        finally:
            self._streams.discard(changed)

    async def _options(self, _: pb.Empty, call: Call) -> pb.DevicePluginOptions:
        return pb.DevicePluginOptions(**self.options._asdict())

    async def _prefer(
        self, request: pb.PreferredAllocationRequest, call: Call
    ) -> pb.PreferredAllocationResponse:
        response = pb.PreferredAllocationResponse()
        with self._ownership.pod_resources.admission():
            for container in request.container_requests:
                answer = response.container_responses.add()
                try:
                    answer.ids.extend(await self._choose(container))
                except Exception:  # an error would reject the pod; no preference costs nothing
                    log.exception("no preference for %s", self.resource)
        return response

    async def _choose(self, container: pb.ContainerPreferredAllocationRequest) -> list[str]:
        if not (runner := self._engine.resources.get(self.resource)):
            return []
        request = Request(
            pool=runner.offer(self.resource).pool,
            available=list(container.available_ids),
            required=list(container.must_include_ids),
            count=container.allocation_size,
        )
        if runner.allocator.ledger.durable:
            with contextlib.suppress(Refusal):  # Allocate will say what is wrong
                request = await self._ownership.handover.narrow(request)
        return await prefer(runner.hooks, request)

    async def _allocate(self, request: pb.AllocateRequest, call: Call) -> pb.AllocateResponse:
        wanted = [list(container.ids) for container in request.container_requests]
        try:
            with self._ownership.pod_resources.admission():
                return await self._allocate_all(self._runner(), wanted)
        except Refusal as error:
            self._metrics.refusals[self.resource,] += 1
            await _fail(call, error)

    async def _allocate_all(self, runner: Runner, wanted: list[list[str]]) -> pb.AllocateResponse:
        allocator, resource, ownership = runner.allocator, self.resource, self._ownership
        tracked = allocator.ledger.durable
        response = pb.AllocateResponse()
        made: list[Record] = []
        if tracked:
            if len(wanted) > _MAX_CONTAINERS:
                raise Refusal(f"a request may have {_MAX_CONTAINERS} containers, not {len(wanted)}")
            for ids in wanted:
                runner.offer(resource).devices(ids)  # a bad request must end no allocation
            await ownership.handover.clear(resource, [key for ids in wanted for key in ids])
        try:
            for ids in wanted:
                record, edits = await allocator.allocate(resource, ids, _BRIEF)
                made.append(record)
                messages.add_edits(response, ownership.groups(edits) if ownership.groups else edits)
        except BaseException:
            for record in made:  # the kubelet will hear of none of them
                allocator.end(record)
            raise
        for ids in wanted:
            ownership.pod_resources.answered(resource, ids)
            log.log(logging.INFO if tracked else logging.DEBUG, "allocated %s %s", resource, ids)
        self._metrics.allocations[resource,] += len(wanted)
        if tracked:
            ownership.allocated()
        return response

    async def _pre_start(
        self, request: pb.PreStartContainerRequest, call: Call
    ) -> pb.PreStartContainerResponse:
        try:
            allocator = self._runner().allocator
            await allocator.pre_start(self.resource, list(request.ids), messages.ACCEPTS)
        except Refusal as error:
            await _fail(call, error)
        return pb.PreStartContainerResponse()

    def _runner(self) -> Runner:
        if not (runner := self._engine.resources.get(self.resource)):
            raise Refusal(f"{self.resource} is no longer offered")
        return runner


async def _fail(call: Call, error: Refusal) -> NoReturn:
    log.warning("refused: %s", error)
    hook = isinstance(error, HookFailed)
    code = grpc.StatusCode.INTERNAL if hook else grpc.StatusCode.FAILED_PRECONDITION
    # The text travels percent-encoded, in a header that clients limit to 8 KiB.
    await call.abort(code, str(error).encode(errors="replace")[:2000].decode(errors="ignore"))
