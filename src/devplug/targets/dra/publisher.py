"""Keeps the node's ResourceSlices equal to what is offered, and writes nothing while they are."""

import asyncio
import json
import random
from collections.abc import Callable, Mapping
from typing import NamedTuple

from devplug.engine.holds import Offer
from devplug.engine.problems import Problems
from devplug.engine.tasks import back_off, woken
from devplug.kube.api import NODE, Api, ApiError, Kind, Object
from devplug.kube.mirror import Mirror
from devplug.targets.dra.names import slice_name
from devplug.targets.dra.slices import Entry, layout

SLICE = Kind("resource.k8s.io", "ResourceSlice", False)

_NO_DRA = (
    "this cluster has no DRA (resource.k8s.io/v1), which needs Kubernetes 1.34 or later; "
    "use --target kubelet"
)
_PAUSE = 0.1  # after writing, so that a flapping device or a rival cannot flood the API server


class _Seen(NamedTuple):
    """Without the devices, since the watch also brings other drivers' slices."""

    name: str
    version: str
    driver: str
    pool: Object
    digest: int


class _Wanted(NamedTuple):
    offer: Offer | None
    slices: list[list[Entry]]
    digests: list[int]


class Publisher:
    def __init__(
        self,
        api: Api,
        node: str,
        problems: Problems,
        offers: Callable[[], Mapping[str, Offer | None]],
    ) -> None:
        """`offers` is by driver name, with None for a driver that must have no slices."""
        self.wake, self.published = asyncio.Event(), set[str]()
        self._api, self._node, self._problems, self._offers = api, node, problems, offers
        fields = {"spec.nodeName": node}
        self.mirror = Mirror(api, SLICE, fields, parse=_seen, on_change=self.wake.set)
        self._wanted: dict[str, _Wanted] = {}
        self._generations: dict[str, int] = {}

    async def run(self) -> None:
        delays = back_off(0.2, 15)
        while True:
            await woken(self.wake, None)
            errors = [self.mirror.error] if self.mirror.error else []
            for driver, offer in self._offers().items() if self.mirror.synced else ():
                try:
                    await self._publish(driver, offer)
                except ApiError as error:
                    errors.append(error)
            grave = (f"{one}; retrying" for one in errors if one.code != 409)  # the watch is behind
            absent = self.mirror.error and self.mirror.error.code == 404
            why = _NO_DRA if absent else next(grave, "")
            self._problems.report("SlicesUnpublished", self._node, why)
            if errors and errors != [self.mirror.error]:
                await asyncio.sleep(next(delays) * random.uniform(0.5, 1))
                self.wake.set()
            else:
                delays = back_off(0.2, 15)

    async def _publish(self, driver: str, offer: Offer | None) -> None:
        there = {one.name: one for one in self.mirror.items.values() if one.driver == driver}
        _, slices, digests = self._layout(driver, offer)
        names = [slice_name(self._node, driver, index) for index in range(len(slices))]
        generation = max((one.pool.get("generation", 0) for one in there.values()), default=0)
        pool = {"name": self._node, "generation": generation, "resourceSliceCount": len(names)}
        found = {name: (one.pool, one.digest) for name, one in there.items()}
        if found != {name: (pool, digest) for name, digest in zip(names, digests, strict=True)}:
            # It must rise even past slices that were deleted: a scheduler may still have those.
            generation = max(generation, self._generations.get(driver, 0)) + 1
            pool["generation"] = self._generations[driver] = generation
            spec, owner = (
                {"driver": driver, "nodeName": self._node, "pool": pool},
                await self._owner(),
            )
            for index, name in enumerate(names):
                metadata: Object = {"name": name, "ownerReferences": [owner]}
                metadata["resourceVersion"] = there[name].version if name in there else ""
                body = {"metadata": metadata, "spec": spec | {"devices": slices[index]}}
                self.mirror.note(written := await self._api.put(SLICE, body))
                digests[index] = _seen(written).digest  # a webhook may have changed it
            for name in there.keys() - {*names}:
                await self._api.delete(SLICE, name)
            await asyncio.sleep(_PAUSE)
        self.published.add(driver)

    async def _owner(self) -> Object:
        """So that the slices go when the node does. A node that is made anew has another UID."""
        uid = (await self._api.get(NODE, self._node))["metadata"]["uid"]
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "name": self._node,
            "uid": uid,
            "controller": True,
        }

    def _layout(self, driver: str, offer: Offer | None) -> _Wanted:
        if driver not in self._wanted or self._wanted[driver].offer != offer:
            slices, dropped = layout(offer, driver) if offer else ([], {})
            self._wanted[driver] = _Wanted(offer, slices, list(map(_digest, slices)))
            why = "; ".join(f"{name!r:.100} ({rule})" for name, rule in [*dropped.items()][:5])
            message = why and f"{driver} leaves out {why}"
            self._problems.report("AttributesDropped", driver, message, "nothing")
        return self._wanted[driver]


def _seen(one: Object) -> _Seen:
    metadata, spec = one["metadata"], one["spec"]
    digest = _digest(spec.get("devices") or [])
    return _Seen(
        metadata["name"], metadata["resourceVersion"], spec["driver"], spec["pool"], digest
    )


def _digest(devices: list[Entry]) -> int:
    return hash(json.dumps(devices, sort_keys=True))
