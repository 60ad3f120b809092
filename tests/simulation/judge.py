"""Knows the hardware, what each owner was given, and the hooks' calls. It reads no engine state."""

import asyncio
import contextlib
import weakref
from dataclasses import dataclass
from typing import NamedTuple

from simulation.clock import now

_USES = "WHOLE", "SHARED", "TWIN"
_WRITTEN = 4.0  # from a discovery until the ledger surely has what it found
_COPIED = 1.2  # from an answer until its copy is surely written
_SILENCE = 15.0


class Access(NamedTuple):
    node: str
    use: str  # one of _USES
    since: float  # when the link that leads to the node was made


class Grant(NamedTuple):
    """One answer of devplug's."""

    uses: dict[str, str]  # by host path
    tokens: list[int]

    @classmethod
    def of(cls, env):
        named = [(*name.split("_", 1), value) for name, value in sorted(env.items())]
        uses = {path: use for use, _, path in named if use in _USES}
        return cls(uses, [int(token) for kind, token, _ in named if kind == "TOKEN"])


@dataclass(eq=False)
class Preparation:
    """One call of `allocate`."""

    token: int
    allocation: str
    began: float
    remembered: bool = False
    undone: bool = False  # a `release` has begun


class Owner:
    """A pod, a claim, a container or a process. It lives from its first grant to `Judge.end`."""

    def __init__(self, name, hardware):
        self.name, self._hardware = name, hardware
        self.grants, self.asked, self.opened = [], [], []
        self.may_start = True  # with what it was given, and no word to devplug
        self.unrecorded = False  # devplug can learn its nodes, but not that it has them alone

    def ask(self):
        self.asked.append(now())

    def start(self):
        """As a runtime does, it resolves the paths once. False if one is missing."""
        paths = (path for grant in self.grants for path in grant.uses)
        if there := all(map(self._hardware.exists, paths)):
            self.opened = list(self.resolved(self.grants))
        return there

    def open(self, node, use, path):
        """For a runtime that is given the node to which the path had led."""
        found = self._hardware.resolve(path)
        self.opened.append(Access(node, use, found[1] if found and found[0] == node else 0.0))

    def stop(self):
        self.opened = []

    def reach(self):
        every = [*self.opened, *self.resolved(self.grants if self.may_start else ())]
        alone = "SHARED" if self.unrecorded else "WHOLE"
        return [one._replace(use=alone) if one.use == "WHOLE" else one for one in every]

    def resolved(self, grants):
        for grant in grants:
            for path, use in grant.uses.items():
                if found := self._hardware.resolve(path):
                    yield Access(found[0], use, found[1])


class Judge:
    def __init__(self, world):
        self.owners = []
        self.unreleased = []
        self.seen_until = 0.0  # a discovery has had the chance to see each link older than this
        self._world, self._preparations = world, []
        self._discovered = weakref.WeakSet()
        self._silent_since = {}
        self._resetting = {}  # the process and the nodes of each `release` that runs

    def give(self, owner, env):
        """An answer has reached its owner."""
        grant, world = Grant.of(env), self._world
        world.note(f"{owner.name} is given {grant.uses} {grant.tokens}")
        world.counts["grants"] += 1
        made = [self._preparations[token] for token in grant.tokens]
        for one in made:
            if one.undone:
                world.fail("early release", f"{owner.name} is given {one.allocation} after it")
        # Left out: a link that moves after the request, since it could as well after the answer.
        began = min((one.began for one in made), default=0)
        asked = max((when for when in owner.asked if when < began), default=owner.asked[0])
        for access in owner.resolved([grant]):
            if other := self._rival(access, asked, but=owner):
                world.fail("second holder", f"{owner.name} and {other.name} have {access.node}")
            for process, other in self._resetting.values():
                if process.alive and self._clash(access, other, asked):
                    world.fail("early release", f"{owner.name} is given {access.node} during it")
        owner.grants.append(grant)
        owner.answered = now()
        if owner not in self.owners:
            self.owners.append(owner)

    def end(self, owner):
        owner.grants, owner.opened = [], []
        if owner in self.owners:
            self.owners.remove(owner)
            self._world.note(f"{owner.name} has ended")

    def crashed(self):
        """Left out: a device that becomes shared, if a crash has lost the copy of its holder."""
        for owner in self.owners if self._world.target == "kubelet" else ():
            ledgerless = any(not grant.tokens for grant in owner.grants)
            owner.unrecorded |= ledgerless and now() - owner.answered < _COPIED

    def discovered(self, plugin):
        self._discovered.add(plugin)
        asyncio.get_running_loop().call_later(_WRITTEN, self._seen, now())

    def hook_called(self, plugin, hook):
        if plugin not in self._discovered:
            self._world.fail("early hook", f"{plugin.name}.{hook} comes before its first discovery")

    def allocating(self, allocation):
        self._preparations.append(one := Preparation(len(self._preparations), allocation.id, now()))
        self.unreleased.append(one)
        self._world.note(f"allocate {_told(allocation)} [{one.token}]")
        return one

    @contextlib.contextmanager
    def releasing(self, allocation):
        world = self._world
        world.note(f"release {_told(allocation)}")
        world.counts["releases"] += 1
        undone = [one for one in self.unreleased if one.allocation == allocation.id]
        for one in undone:
            one.undone = True
            if one.remembered and allocation.memo.get("token") != one.token:
                world.fail("leak", f"the release of {allocation.id} lacks what was remembered")
            for owner in self.owners:
                if any(one.token in grant.tokens for grant in owner.grants):
                    world.fail("early release", f"{owner.name} still has {allocation.id}")
        # A plugin resets what its paths lead to now.
        reset = list(Owner("", world.hardware).resolved([Grant.of(allocation.edits.env)]))
        self._resetting[allocation.id] = world.daemon.process, reset
        for access in reset:
            if other := self._rival(access, self.seen_until):
                world.fail("early release", f"{other.name} can open {access.node}")
        try:
            yield
        finally:
            del self._resetting[allocation.id]
        self.unreleased = [one for one in self.unreleased if one not in undone]

    def check_told(self, silent):
        """`silent` has the resources with no capacity, of which `status` tells no problem."""
        self._silent_since = {one: self._silent_since.get(one, now()) for one in silent}
        for resource, since in self._silent_since.items():
            if now() - since > _SILENCE:
                self._world.fail("silent zero", f"{resource}, for {now() - since:.0f} s")

    def _seen(self, when):
        if self._world.disk.sound_since < when:
            self.seen_until = when

    def _rival(self, access, before, but=None):
        others = (one for one in self.owners if one is not but)
        return next((one for one in others if self._clash(access, one.reach(), before)), None)

    def _clash(self, access, others, before):
        same = (one for one in others if one.node == access.node and one.since < before)
        return access.since < before and not all(self._on_purpose(access, one) for one in same)

    def _on_purpose(self, one, other):
        uses = {one.use, other.use}
        return "WHOLE" not in uses or ("TWIN" in uses and self._world.target != "docker")


def _told(allocation):
    return f"{allocation.id} {allocation.resource} {' '.join(allocation.ids)}"
