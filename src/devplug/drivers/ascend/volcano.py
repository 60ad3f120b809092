"""The hand-shake with a scheduler that picks devices itself, as Volcano does.

The scheduler writes its choice and a `predicate-time` on the pod. Allocate names no pod, so the
plugin takes the oldest that fits, and marks it as served. This module knows no hardware.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from devplug import Refusal
from devplug.kube.api import POD, Api, ApiError
from devplug.kube.mirror import Mirror
from devplug.kube.pods import Pod

PREDICATE_TIME = "predicate-time"
MARK = str(2**64 - 1)

_CACHE_WAIT = 2.0  # the kubelet may hear of a pod before the watch does
_PATCH_TRIES, _PATCH_PAUSE = 3, 0.2


class Served(NamedTuple):
    """One container that has had its devices, by pod UID."""

    pod: str  # the true owner once that is known, and until then the guess
    source: str  # whose annotation named the devices


class Mark(NamedTuple):
    """What it takes to undo one."""

    namespace: str
    name: str
    uid: str
    predicate_time: str


class Turn(NamedTuple):
    pod: Pod
    source: Pod  # another pod, if that one was given this one's devices by a wrong guess
    position: int  # among the pod's containers that ask for the resource
    last: bool


class Handshake:
    def __init__(self, api: Api, pods: Mirror[Pod]) -> None:
        self._api, self._pods = api, pods
        self._refused: set[str] = set()

    async def turn(
        self,
        resource: str,
        keys: Sequence[str],
        count: int,
        served: Sequence[Served],
        marked: Mapping[str, str],
        *,
        optional: bool = False,
    ) -> Turn | None:
        """The container that a request for `count` is most likely for. Raises Refusal.

        `keys` are the annotations in which the scheduler may have written its choice. `marked`
        has the earlier predicate-time of each pod that this plugin marked, by UID. With
        `optional`, a miss is None at once.
        """
        deadline, listed = time.monotonic() + _CACHE_WAIT, False
        while True:
            turns, passed = self._candidates(resource, keys, count, served, marked)
            if turns:
                return turns[min(turns)]
            if optional:
                return None
            if listed:
                why = "; ".join(passed[:5]) or "no pod on this node waits for it"
                raise Refusal(f"not get valid pod for {count} of {resource}: {why}")
            if listed := time.monotonic() > deadline:
                await self._pods.relist()
            else:
                await asyncio.sleep(0.02)

    def refused(self, pod: Pod) -> None:
        """The kubelet goes on to the next pod before the API server knows that this one failed."""
        self._refused = {uid for uid in self._refused if uid in self._pods.items} | {pod.uid}

    async def mark(self, pod: Pod) -> None:
        await self._stamp(pod.namespace, pod.name, pod.uid, MARK)

    async def unmark(self, mark: Mark) -> None:
        try:
            await self._stamp(*mark)
        except ApiError as error:
            if error.code not in (404, 409, 422):  # gone, or its name has passed to another pod
                raise

    async def _stamp(self, namespace: str, name: str, uid: str, value: str) -> None:
        change = {"uid": uid, "annotations": {PREDICATE_TIME: value}}
        for tries_left in reversed(range(_PATCH_TRIES)):
            try:
                return self._pods.note(await self._api.patch(POD, name, change, namespace))
            except ApiError as error:
                if not tries_left or error.code in (403, 404, 422):
                    raise
            await asyncio.sleep(_PATCH_PAUSE)
        return None

    def _candidates(
        self,
        resource: str,
        keys: Sequence[str],
        count: int,
        served: Sequence[Served],
        marked: Mapping[str, str],
    ) -> tuple[dict[tuple[bool, bool, int, str], Turn], list[str]]:
        """Turns by rank, and why other pods were passed over."""
        pods, done = self._pods.items, Counter(one.pod for one in served)
        turns, passed = {}, []
        for pod in pods.values():
            askers, position = pod.askers(resource), done[pod.uid]
            if not pod.waiting or position >= len(askers):
                continue
            stamp = marked.get(pod.uid) or pod.annotations.get(PREDICATE_TIME, "")
            if stamp == MARK:
                continue
            if pod.annotations.keys().isdisjoint(keys):
                passed.append(f"{pod} has no annotation {keys[0]}, so Volcano did not place it")
            elif (when := _time(stamp)) is None:
                passed.append(f"{pod} has the {PREDICATE_TIME} {stamp!r:.40}, not nanoseconds")
            elif (asked := askers[position].limits[resource]) != count:
                passed.append(f"{pod} asks for {asked}")
            else:  # admission is serial, so a pod that is half served comes first
                rank = pod.uid in self._refused, not position, when, pod.uid
                source = _source(pod, served, pods)
                turns[rank] = Turn(pod, source, position, position == len(askers) - 1)
        return turns, passed


def _time(stamp: str) -> int | None:
    with contextlib.suppress(ValueError):
        if stamp.isascii() and stamp.isdigit() and int(stamp) < int(MARK):
            return int(stamp)
    return None


def _source(pod: Pod, served: Sequence[Served], pods: Mapping[str, Pod]) -> Pod:
    """Whoever took a pod's devices has left its own, so the two trade."""
    takers = {one.source: one.pod for one in served if one.source != one.pod}
    while (taker := pods.get(takers.pop(pod.uid, ""))) and taker.live:
        pod = taker
    return pod
