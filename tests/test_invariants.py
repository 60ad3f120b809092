"""The soak's invariants, under any order of events that Hypothesis can find."""

import contextlib
import shutil
import sqlite3
import tempfile
import threading
from pathlib import Path
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from machines import Machine
from stand_ins import RESOURCE, Embedded, wait

from devplug import Device, Edits, Plugin, Pool, Refusal
from devplug.ledger.store import Store
from devplug.testing import Kubelet, Rejected

IDS = ("a", "b", "c", "d")
HOOKS = st.sampled_from(["allocate", "release"])


class World:
    """What outlives the daemon."""

    def __init__(self):
        self.sick, self.failing, self.hanging = set(), set(), threading.Event()
        self.running = {}  # IDs by pod UID, for as long as it has processes
        self.prepared, self.violations, self.full = set(), [], False


class Checked(Plugin):
    poll_interval = 0.02

    def __init__(self, world):
        self.world = world

    def discover(self):
        yield Pool(RESOURCE, [Device(key, healthy=key not in self.world.sick) for key in IDS])

    def allocate(self, allocation):
        self.world.prepared.add(allocation.id)
        self.visit("allocate", allocation)
        return Edits(env={"ALLOCATION": allocation.id})

    def release(self, allocation):
        self.visit("release", allocation)
        self.world.prepared.discard(allocation.id)

    def visit(self, hook, allocation):
        if any({*ids} & {*allocation.ids} for ids in list(self.world.running.values())):
            self.world.violations.append(f"{hook} of {allocation.ids} under a live pod")
        wait(lambda: not self.world.hanging.is_set(), 60)
        if hook in self.world.failing:
            raise Refusal("it was asked to fail")


class Node(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.world, self.pods, self.stack = World(), [], contextlib.ExitStack()
        self.machine = Machine(Path(tempfile.mkdtemp()))
        self.stack.callback(shutil.rmtree, self.machine.root)
        self.kubelet, write = self.stack.enter_context(Kubelet()), Store._write

        def unless_full(store, *arguments):
            with store._explained("write", ""):
                if self.world.full:
                    raise sqlite3.OperationalError("database or disk is full")
            write(store, *arguments)

        self.stack.enter_context(mock.patch.object(Store, "_write", unless_full))
        self.start()

    def start(self):
        lists = self.kubelet._manager.lists.total()
        self.daemon = Embedded(
            self.kubelet, self.machine, [Checked(self.world)], hook_timeout=0.2, rewrite=0.2
        )
        wait(lambda: self.kubelet._manager.lists.total() > lists)

    @rule(init=st.integers(0, 2), counts=st.lists(st.integers(1, 2), min_size=1, max_size=2))
    def admit(self, init, counts):
        with contextlib.suppress(Rejected):
            pod = self.kubelet.admit(
                *({RESOURCE: one} for one in counts), init=[{RESOURCE: init}] * bool(init)
            )
            self.machine.run_pod(pod.uid)
            self.world.running[pod.uid] = pod.ids
            self.pods.append(pod)
            wait(lambda: self.world.full or self.has_seen(pod))

    def has_seen(self, pod):
        held = self.daemon.inspect(lambda engine: engine.holdings())
        return any(one.allocation.owner and one.allocation.owner.id == pod.uid for _, one in held)

    @precondition(lambda self: self.pods)
    @rule(which=st.integers(0, 9), force=st.booleans())
    def delete(self, which, force):
        pod = self.pods.pop(which % len(self.pods))
        if not force:
            self.stop_processes(pod.uid)
        self.kubelet.delete(pod)

    @rule()
    def force_delete_a_pod_and_want_its_devices(self):
        """Chance alone seldom gets this far."""
        self.admit(0, [1])
        if self.pods:
            self.delete(len(self.pods) - 1, force=True)
            self.admit(0, [max(1, len(IDS) - sum(len(pod.ids) for pod in self.pods))])

    @rule()
    def force_deleted_pods_stop(self):
        for uid in self.world.running.keys() - {pod.uid for pod in self.pods}:
            self.stop_processes(uid)

    def stop_processes(self, uid):
        del self.world.running[uid]
        self.machine.end_pod(uid)

    @rule(key=st.sampled_from(IDS))
    def flap(self, key):
        self.world.sick ^= {key}

    @rule(hook=HOOKS)
    def fail_or_mend(self, hook):
        self.world.failing ^= {hook}

    @rule()
    def hang_an_allocate(self):
        self.world.hanging.set()
        self.admit(0, [1])
        self.world.hanging.clear()

    @rule()
    def fill_or_clear_the_disk(self):
        self.world.full ^= True

    @rule()
    def restart_the_kubelet(self):
        self.kubelet.stop()
        self.kubelet.start()
        wait(lambda: self.kubelet.devices(RESOURCE))

    @rule()
    def restart_the_daemon(self):
        self.daemon.stop()
        self.start()

    @invariant()
    def no_device_has_two_owners_or_is_touched_under_one(self):
        held = [key for ids in self.world.running.values() for key in ids]
        assert (len(held), self.world.violations) == (len({*held}), [])

    def teardown(self):
        with self.stack:
            self.stack.callback(lambda: self.daemon.stop())  # noqa: PLW0108 - it may be a new one
            self.world.sick, self.world.failing, self.world.full = set(), set(), False
            while self.pods:
                self.delete(0, force=False)
            self.force_deleted_pods_stop()
            wait(lambda: not self.world.prepared and self.kubelet.allocatable(RESOURCE) == len(IDS))
            assert self.world.violations == []


TestNode = Node.TestCase
TestNode.settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
)
