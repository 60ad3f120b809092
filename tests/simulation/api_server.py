"""Stands in for `kube.api.Api`, with the claims and slices of one node."""

import asyncio

from devplug.kube.api import ApiError
from simulation.clock import now

NODE = "node"


class ApiServer:
    def __init__(self, world):
        self.claims = {}  # by name
        self._world, self._slices, self._version = world, {}, 0
        self._away_until, self._events = 0.0, asyncio.Queue()

    def devices(self, driver):
        specs = (one["spec"] for one in self._slices.values())
        return [
            one["name"] for spec in specs if spec["driver"] == driver for one in spec["devices"]
        ]

    def is_up_since(self, when):
        return self._away_until < when

    def go_away(self):
        self._world.note("the API server is away")
        self._away_until = now() + self._world.chance.uniform(0, 20)
        self._events.put_nowait(None)

    async def get(self, kind, name, namespace=None):
        await self._reach()
        if kind.name == "Node":
            return {"metadata": {"uid": NODE}}
        if not (claim := self.claims.get(name)):
            raise ApiError("not found", 404)
        status = {
            "allocation": {"devices": {"results": claim.results}},
            "reservedFor": [{"uid": uid} for uid in claim.reserved],
        }
        await asyncio.sleep(self._world.chance.choice([0.002, 0.002, 0.2]))
        return {"metadata": {"uid": claim.uid}, "status": status}

    async def list(self, *_):
        await self._reach()
        self._events = asyncio.Queue()
        return list(self._slices.values()), str(self._version)

    async def watch(self, *_):
        while event := await self._events.get():
            yield event
        raise ApiError("no answer from the API server")

    async def put(self, kind, body):
        await self._reach()
        name, self._version = body["metadata"]["name"], self._version + 1
        there = self._slices.get(name, {"metadata": {"resourceVersion": "", "uid": self._version}})
        if there["metadata"]["resourceVersion"] != body["metadata"]["resourceVersion"]:
            raise ApiError("a conflict", 409)
        metadata = there["metadata"] | {"name": name, "resourceVersion": str(self._version)}
        self._slices[name] = body | {"metadata": metadata}
        self._events.put_nowait(("MODIFIED", self._slices[name]))
        return self._slices[name]

    async def delete(self, kind, name):
        await self._reach()
        if gone := self._slices.pop(name, None):
            self._version += 1
            metadata = gone["metadata"] | {"resourceVersion": str(self._version)}
            self._events.put_nowait(("DELETED", {"metadata": metadata}))

    async def close(self):
        pass

    async def _reach(self):
        await asyncio.sleep(0.002)
        if now() < self._away_until:
            raise ApiError("no answer from the API server")
