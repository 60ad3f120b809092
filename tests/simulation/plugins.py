"""Plugins with no guard of their own, whose hooks are slow or fail when the world says so."""

import asyncio

from devplug import Edits, Plugin
from simulation.clock import Killed, forever


class Bare(Plugin):
    """Only discovers, so the kubelet target keeps no ledger for it and allocates at once."""

    def __init__(self, world, name, sections):
        self.name, self.sections, self._world = name, sections, world
        self._listed = set()

    async def start(self):
        await self._trouble("start")

    async def discover(self):
        world = self._world
        pools = [pool for one in self.sections for pool in one.pools(world.hardware)]
        if world.omits_empty_pools:
            pools = [pool for pool in pools if pool.devices]
        await self._trouble("discover")
        self._listed.update(pool.resource for pool in pools)
        world.judge.discovered(self)
        return pools

    def resources(self):
        """Those that devplug can know of."""
        return sorted(self._listed)

    async def _trouble(self, hook):
        world = self._world
        if world.chance.random() < world.hook_trouble:
            if world.chance.random() < 0.5:
                world.note(f"{self.name}.{hook} fails")
                raise OSError("the firmware is asleep")
            seconds = world.chance.choice([0.3, 1, 3, 3, 12, 25])
            world.note(f"{self.name}.{hook} takes {seconds} s")
            await asyncio.sleep(seconds)


class Untracked(Bare):
    """Has no `release`, and so no ledger on the kubelet."""

    async def prefer(self, request):
        self._world.judge.hook_called(self, "prefer")
        await self._trouble("prefer")
        free = sorted({*request.available} - {*request.required})
        needed = request.count - len(request.required)
        return [*request.required, *self._world.chance.sample(free, needed)]

    async def allocate(self, allocation):
        self._world.judge.hook_called(self, "allocate")
        await self._trouble("allocate")
        return allocation.edits

    async def pre_start(self, allocation):
        self._world.judge.hook_called(self, "pre_start")
        await self._trouble("pre_start")


class Tracked(Untracked):
    """Prepares its devices, and needs what it has remembered to undo that."""

    async def allocate(self, allocation):
        world = self._world
        world.judge.hook_called(self, "allocate")
        preparation = world.judge.allocating(allocation)
        try:
            if world.chance.random() < 0.5:
                self.context.remember(allocation, token=preparation.token)
                preparation.remembered = True
            world.crash_point("allocate")
        except Killed:
            await forever()
        await self._trouble("allocate")
        return allocation.edits.merge(Edits(env={f"TOKEN_{preparation.token}": "1"}))

    async def assigned(self, allocation):
        self._world.judge.hook_called(self, "assigned")
        await self._trouble("assigned")

    async def release(self, allocation):
        with self._world.judge.releasing(allocation):
            try:
                self._world.crash_point("release")
            except Killed:
                await forever()
            await self._trouble("release")
