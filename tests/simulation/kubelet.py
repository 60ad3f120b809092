"""The kubelet's device manager and its pods, with the habits of devplug.testing.manager."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
from collections import defaultdict
from typing import NamedTuple

import grpc

from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire import podresources_pb2 as list_pb
from simulation.clock import now
from simulation.judge import Grant, Owner
from simulation.plugins import Tracked
from simulation.sockets import Call, Failed, replace_grpc


class Entry(NamedTuple):
    pod: str
    container: str
    resource: str
    ids: list[str]
    answer: pb.ContainerAllocateResponse


class Client(NamedTuple):
    server: object
    options: pb.DevicePluginOptions


class Pod(Owner):
    def __init__(self, uid, name, containers, hardware):
        super().__init__(uid, hardware)
        self.uid, self.pod_name = uid, name
        self.containers = containers  # each one's limits, by name
        self.admitted = False
        self.worker = None


class Kubelet:
    def __init__(self, world):
        self.owners = {}  # by UID, with those that are deleted and still stop
        self._world, self._chance, self._cgroups = world, world.chance, world.kernel.cgroups
        self._settings, self._numbers = world.settings.kubelet, itertools.count()
        self._active, self._entries, self._written = {}, [], []
        world.kernel.cgroups_in_sight = world.chance.random() < 0.8
        replace_grpc(world, lambda server: None, self._answer)
        self._tasks, self._runs = [], 0
        self._is_old = world.chance.random() < 0.3  # up to 1.31, it keeps the pod admitted last
        self._last_admitted = None
        self._start(self._runs)

    def steps(self):
        return self._create, self._delete, self._restart_container

    def faults(self):
        faults = {self._restart: 0.5, self._list_by_another: 2}
        # Left out: without the cgroups, nothing tells that a force-deleted pod still runs.
        return faults | ({self._force_delete: 3} if self._world.kernel.cgroups_in_sight else {})

    def capacity(self, resource):
        """None of devplug's business while the kubelet is away."""
        return len(self._healthy[resource]) if self._up else 1

    def free(self, resource):
        return len(self._healthy[resource])

    def calm(self):
        pass

    def end_owners(self):
        self._last_admitted = None  # as when any other pod is admitted
        for pod in list(self._active.values()):
            self._end(pod, 0)

    def reboot(self):
        for pod in [one for one in self.owners.values() if one.uid not in self._active]:
            self._remove(pod)
        self._restart(rebooted=True)

    # The kubelet's own life.

    def _restart(self, rebooted=False):
        self._world.note("the kubelet stops")
        self._up, self._runs, self._last_admitted = False, self._runs + 1, None
        for task in self._tasks:
            task.cancel()
        self._entries = self._written
        for pod in self._active.values():  # what it had not written down is asked for again
            recorded = (one for one in self._entries if one.pod == pod.uid)
            pod.grants = [Grant.of(one.answer.envs) for one in recorded]
            pod.admitted &= not rebooted
        self._world.later(self._chance.uniform(0.1, 4), self._start, self._runs)

    def _start(self, run):
        if run != self._runs:
            return
        self._world.note("the kubelet starts")
        self._up, self._clients, self._healthy = True, {}, defaultdict(set)
        self._admission, self._tasks = asyncio.Lock(), []
        self._knows_pods_at = now() + self._chance.uniform(0, 5) * bool(run)
        self._recount()
        for path in self._settings.plugin_dir.glob("*.sock"):
            path.unlink()
        self._settings.kubelet_socket.write_text("")
        self._world.files_changed(str(self._settings.kubelet_socket))
        self._write_checkpoint()
        for pod in self._active.values():
            if not pod.opened:
                pod.worker = self._spawn(self._run(pod))

    def _spawn(self, work):
        self._tasks = [one for one in self._tasks if not one.done()]
        self._tasks.append(task := self._world.spawn(work))
        return task

    async def _answer(self, path, method, request, timeout):
        await asyncio.sleep(0.001)
        if not self._up:
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, None, None)
        if method.endswith("/List"):
            return self._list().SerializeToString()
        request = pb.RegisterRequest.FromString(request)
        servers = self._world.daemon.servers
        server = next(one for one in reversed(servers) if one.path.name == request.endpoint)
        self._spawn(self._follow(request.resource_name, server))
        return b""

    async def _follow(self, resource, server):
        async def listed(encoded):
            devices = pb.ListAndWatchResponse.FromString(encoded).devices
            self._world.later(0.001, take, {one.id for one in devices if one.health == "Healthy"})

        def take(healthy):
            if self._up and resource in self._clients and self._clients[resource].server is server:
                self._healthy[resource] = healthy
                self._write_checkpoint()

        with contextlib.suppress(Failed):
            options = await server.call("GetDevicePluginOptions", pb.Empty(), Call())
            self._clients[resource] = Client(server, pb.DevicePluginOptions.FromString(options))
            await server.call("ListAndWatch", pb.Empty(), Call(listed))
        self._clients.pop(resource, None)  # whichever client has the resource now
        self._healthy[resource] = set()

    def _list(self):
        self._reclaim()
        answer = list_pb.ListPodResourcesResponse()
        for pod in self._active.values() if now() >= self._knows_pods_at else ():
            listed = answer.pod_resources.add(name=pod.pod_name, namespace="default")
            for name in (one for one in pod.containers if one != "init"):
                container = listed.containers.add(name=name)
                for entry in self._entries:
                    if (entry.pod, entry.container) == (pod.uid, name):
                        container.devices.add(resource_name=entry.resource, device_ids=entry.ids)
        return answer

    def _list_by_another(self):
        """Left out: one during an admission, unless a ledger can show whom the kubelet forgot."""
        ledgers = all(kind is Tracked for kind in self._world.kinds.values())
        if ledgers or not self._admission.locked():
            self._reclaim()

    def _reclaim(self):
        """Anyone's List does it too, and forgets the devices that are on their way to a pod."""
        kept = [one for one in self._entries if one.pod in (*self._active, self._last_admitted)]
        if self._up and now() >= self._knows_pods_at and len(kept) < len(self._entries):
            self._world.note("the kubelet reclaims devices")
            self._entries = kept
            self._recount()

    def _recount(self):
        self._in_use = {(one.resource, key) for one in self._entries for key in one.ids}

    def _write_checkpoint(self):
        self._written = list(self._entries)
        entries = [
            {
                "PodUID": one.pod,
                "ContainerName": one.container,
                "ResourceName": one.resource,
                "DeviceIDs": {"-1": one.ids},
                "AllocResp": base64.b64encode(one.answer.SerializeToString()).decode(),
            }
            for one in self._entries
        ]
        with open(staged := f"{self._settings.checkpoint}.new", "w") as file:
            file.write(json.dumps({"Data": {"PodDeviceEntries": entries or None}}))
        os.replace(staged, self._settings.checkpoint)

    # Pods.

    def _create(self):
        chance = self._chance
        resources = [one for one in self._world.resources() if self._healthy[one]]
        if (
            not (self._up and resources)
            or sum(not one.admitted for one in self._active.values()) > 1
        ):
            return
        containers = {
            name: {
                resource: chance.choice([1, 1, 1, 1, 1, 2])
                for resource in chance.sample(resources, chance.choice([1, 1, 1, len(resources)]))
            }
            for name in chance.choice([["app"]] * 4 + [["init", "app"], ["app", "other"]])
        }
        names = {"a", "b", "c", "d", "e", "f"} - {one.pod_name for one in self._active.values()}
        if names:  # they pass from pod to pod, as in a StatefulSet
            uid = f"pod-{next(self._numbers)}"
            pod = Pod(uid, chance.choice(sorted(names)), containers, self._world.hardware)
            self._world.note(f"{uid} ({pod.pod_name}) wants {containers}")
            self.owners[uid] = pod
            pod.worker = self._spawn(self._run(pod))
            self._active[uid] = pod

    async def _run(self, pod):
        if not pod.admitted:
            async with self._admission:
                await asyncio.sleep(max(0, self._knows_pods_at - now()))
                try:
                    await self._admit(pod)
                except Failed as error:
                    self._world.note(f"{pod.uid} is rejected: {error}")
                    del self._active[pod.uid]
                    return self._remove(pod)
                pod.admitted = True
                self._world.later(0.01, self._make_cgroup, pod)
            await asyncio.sleep(self._chance.choice([0.05, 0.05, 1, 15]))  # it pulls its image
        while not await self._start_containers(pod):
            await asyncio.sleep(10)
        return None

    def _make_cgroup(self, pod):
        if pod.uid in self.owners:
            self._cgroups.setdefault(pod.uid, False)

    async def _admit(self, pod):
        self._last_admitted = pod.uid if self._is_old else None
        self._reclaim()
        reusable = set()
        for container, limits in pod.containers.items():
            for resource, count in limits.items():
                key = pod.uid, container, resource
                if not (entry := next((one for one in self._entries if one[:3] == key), None)):
                    reused = sorted(key for of, key in reusable if of == resource)[:count]
                    entry = await self._allocate(pod, container, resource, count, reused)
                elif not self._healthy[resource].issuperset(entry.ids):
                    raise Failed("the devices that it had are not healthy")
                taken = {(resource, key) for key in entry.ids}
                reusable = reusable | taken if container == "init" else reusable - taken
            self._write_checkpoint()

    async def _allocate(self, pod, container, resource, count, ids):
        free = sorted(key for key in self._healthy[resource] if (resource, key) not in self._in_use)
        free = self._chance.sample(free := [key for key in free if key not in ids], len(free))
        if len(ids) + len(free) < count or not (client := self._clients.get(resource)):
            raise Failed(f"too few of {resource}")
        pod.ask()
        if len(ids) < count and client.options.get_preferred_allocation_available:
            request = pb.PreferredAllocationRequest()
            request.container_requests.add(
                available_ids=[*ids, *free], must_include_ids=ids, allocation_size=count
            )
            answer = await client.server.call("GetPreferredAllocation", request, Call())
            answer = pb.PreferredAllocationResponse.FromString(answer)
            free.sort(key=lambda key: key not in answer.container_responses[0].ids)
        ids = [*ids, *free][:count]
        self._in_use.update((resource, key) for key in ids)
        self._world.note(f"{pod.uid} asks for {resource} {ids}")
        request = pb.AllocateRequest(container_requests=[{"ids": ids}])
        pod.asked = [now()]
        try:
            encoded = await client.server.call("Allocate", request, Call())
        except Failed:
            self._recount()
            raise
        (answer,) = pb.AllocateResponse.FromString(encoded).container_responses
        self._world.judge.give(pod, answer.envs)
        self._entries = [*self._entries, Entry(pod.uid, container, resource, ids, answer)]
        return self._entries[-1]

    async def _start_containers(self, pod):
        for entry in [one for one in self._entries if one.pod == pod.uid]:
            if not (client := self._clients.get(entry.resource)):
                return False
            if client.options.pre_start_required:
                request = pb.PreStartContainerRequest(ids=entry.ids)
                try:
                    await client.server.call("PreStartContainer", request, Call())
                except Failed:
                    return False
        if started := pod.start():
            self._world.note(f"{pod.uid} runs")
            self._cgroups[pod.uid] = True
        return started

    def _restart_container(self):
        if (pod := self._any_admitted()) and pod.opened:
            self._world.note(f"{pod.uid} restarts its containers")
            pod.stop()
            self._cgroups[pod.uid] = self._chance.random() < 0.7  # unless its sandbox has died too
            pod.worker = self._spawn(self._run(pod))

    def _delete(self):
        if pod := self._any_admitted():
            self._end(pod, 0)

    def _force_delete(self):
        # Left out: a pod that leaves the checkpoint before devplug can have read it there.
        if (pod := self._any_admitted()) and pod.asked[-1] < self._world.judge.seen_until:
            self._end(pod, self._chance.choice([0.5, 2, 30]) if pod.opened else 0)

    def _any_admitted(self):
        pods = [one for one in self._active.values() if one.admitted and self._up]
        return self._chance.choice(pods) if pods else None

    def _end(self, pod, stopping):
        if pod.admitted:
            self._world.note(f"{pod.uid} is deleted, and runs for {stopping} s more")
            pod.worker.cancel()
            pod.may_start = False
            del self._active[pod.uid]
            self._world.later(stopping, self._remove, pod)

    def _remove(self, pod):
        self._world.judge.end(pod)
        self.owners.pop(pod.uid, None)
        if pod.uid in self._cgroups:
            self._cgroups[pod.uid] = False
            self._world.later(self._chance.uniform(0, 2), self._cgroups.pop, pod.uid, None)
