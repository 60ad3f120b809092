"""Allocates what Volcano chose: find the pod, check its choice, prepare, and only then mark it."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from devplug import Allocation, Context, Edits, Refusal
from devplug.drivers.ascend import scheduler_choice
from devplug.drivers.ascend.assignments import Assignment, pair
from devplug.drivers.ascend.catalogue import Part
from devplug.drivers.ascend.cluster import Cluster
from devplug.drivers.ascend.provisioning import Provisioner
from devplug.drivers.ascend.scheduler_choice import Choice
from devplug.drivers.ascend.schema import PERCENT
from devplug.drivers.ascend.snapshot import Snapshot
from devplug.drivers.ascend.volcano import PREDICATE_TIME, Mark, Served, Turn
from devplug.linux.cgroups import PodCgroup

Deliver = Callable[[Sequence[Part]], Edits]

_UNDO_SECONDS = 2.0  # due releases run before the next allocate, and must not hold it up


class Scheduled:
    def __init__(
        self,
        context: Context,
        cluster: Cluster,
        provisioner: Provisioner,
        look: Callable[[], Snapshot],
    ) -> None:
        self._context, self._cluster, self._provisioner, self._look = (
            context,
            cluster,
            provisioner,
            look,
        )

    def allocate(self, allocation: Allocation, deliver: Deliver) -> Edits:
        deadline = time.monotonic() + 0.8 * self._context.hook_timeout
        self._context.remember(allocation, guess="")  # tells it from an adopted one
        turn = self._whose_turn(allocation, deadline)
        try:
            if turn:
                assignment = self._fulfil(allocation, turn, deadline)
            else:
                assignment = self._whole_node(allocation, deadline)
            edits = deliver(list(assignment.parts)).merge(
                self._provisioner.provision(allocation, assignment)
            )
            if turn and turn.last:
                self._mark(allocation, turn, deadline)
        except Exception:
            if turn:
                self._cluster.handshake.refused(turn.pod)
            raise
        return edits

    def undo_mark(self, allocation: Allocation) -> None:
        """For an allocation that reached no container: the pod may still be waiting."""
        if allocation.owner or not (mark := _mark_of(allocation)):
            return
        later = (one for one in self._context.allocations() if one.id != allocation.id)
        if not any(_mark_of(one) == mark and one.memo["parts"] for one in later):
            self._cluster.wait(self._cluster.handshake.unmark(mark), _UNDO_SECONDS)

    def _whose_turn(self, allocation: Allocation, deadline: float) -> Turn | None:
        """None for a request for the whole node that no annotation speaks of."""
        now, tokens = self._look(), allocation.ids
        catalogue, config = now.catalogue, now.catalogue.config
        offered = catalogue.offered[allocation.resource]
        whole_node = len(tokens) == len(offered) and not (config.dynamic or config.soft_share)
        search = self._cluster.handshake.turn(
            allocation.resource,
            catalogue.annotation_keys,
            len(tokens),
            [
                Served(one.pod, one.source)
                for one in now.held
                if one.resource == allocation.resource
            ],
            self._marked(),
            optional=whole_node,
        )
        if turn := self._cluster.wait(search, deadline - time.monotonic()):
            self._context.remember(allocation, guess=turn.pod.uid)
        return turn

    def _whole_node(self, allocation: Allocation, deadline: float) -> Assignment:
        offered = self._look().catalogue.offered[allocation.resource]
        parts = {offered[token]: [token] for token in allocation.ids}
        self._clear_the_way(Choice(list(parts), 1), "", deadline)
        return Assignment(resource=allocation.resource, parts=parts)

    def _fulfil(self, allocation: Allocation, turn: Turn, deadline: float) -> Assignment:
        now, resource, pod = self._look(), allocation.resource, turn.pod
        # A pod that reads its own annotation would use those chips whatever it is given.
        source = pod if scheduler_choice.reads_own_annotation(pod, now.catalogue) else turn.source
        if not (written := scheduler_choice.as_written(source, now.catalogue)):
            raise Refusal(f"{source}, which Volcano did not place, has the devices of {pod}")
        choice = scheduler_choice.read(source, now.catalogue)
        each, askers = choice.tokens_each, pod.askers(resource)
        if pod.demand(resource) != each * len(choice.parts):
            raise Refusal(
                f"{pod} asks for {pod.demand(resource)} of {resource}, and its annotations "
                f"are for {each * len(choice.parts)}"
            )
        if any(one.limits[resource] % each for one in askers):
            raise Refusal(f"{pod} cannot split a device between containers; ask {each} in one")
        earlier = [one for one in now.held if (one.pod, one.resource) == (pod.uid, resource)]
        if earlier and (choice.template or choice.quota):  # taken over from an init container
            return replace(earlier[-1], parts=pair(list(earlier[-1].parts), allocation.ids))
        kept = (one for one, asker in zip(earlier, askers, strict=False) if asker.lasting)
        spoken_for = {part for one in kept for part in one.parts}
        parts = _slice(
            [one for one in choice.parts if one not in spoken_for], allocation, each, earlier
        )
        self._clear_the_way(choice._replace(parts=list(parts)), pod.uid, deadline)
        if choice.template:
            self._provisioner.restore_vnpus(self._reread(choice.parts[0].phy))
            vnpu = self._provisioner.make_vnpu(allocation, choice.parts[0].phy, choice.template)
            parts = pair([vnpu], allocation.ids)
        return Assignment(
            resource=resource,
            parts=parts,
            source=source.uid,
            choice=written,
            template=choice.template,
            quota=choice.quota,
        )

    def _reread(self, phy: int) -> Snapshot:
        self._provisioner.hardware.repartitioned(phy)
        return self._look()

    def _clear_the_way(self, choice: Choice, own: str, deadline: float) -> None:
        """The scheduler hands a chip on as soon as its pod has ended, ahead of the release."""
        now = self._look()
        for part in choice.parts:
            if trouble := now.verdicts[part.phy].trouble:
                raise Refusal(f"{trouble}; create the pod again")
            rivals = [one for one in now.held if one.pod != own and _meets(one, part)]
            for rival in rivals:
                if self._has_ended(rival, deadline) and rival.allocation:
                    self._provisioner.deprovision(rival.allocation)
            if rivals:
                now = self._look()
            _check_room(choice, part, own, now)

    def _has_ended(self, assignment: Assignment, deadline: float) -> bool:
        pod = self._cluster.pods.items.get(assignment.pod)
        if not assignment.pod or (pod and pod.live) or not self._cluster.pods.synced:
            return False
        cgroup = PodCgroup(self._context.root, assignment.pod)
        # A force-deleted pod leaves the API server while its containers still run.
        if assignment.pod not in self._cluster.seen_to_end and not cgroup.in_sight():
            return False
        while cgroup.has_processes():
            if time.monotonic() > deadline - 1:
                return False
            time.sleep(0.05)
        return True

    def _marked(self) -> dict[str, str]:
        marks = filter(None, map(_mark_of, self._context.allocations()))
        return {mark.uid: mark.predicate_time for mark in marks}

    def _mark(self, allocation: Allocation, turn: Turn, deadline: float) -> None:
        pod = turn.pod
        stamp = self._marked().get(pod.uid) or pod.annotations[PREDICATE_TIME]
        self._context.remember(allocation, marked=Mark(pod.namespace, pod.name, pod.uid, stamp))
        self._cluster.wait(self._cluster.handshake.mark(pod), deadline - time.monotonic())


def _mark_of(allocation: Allocation) -> Mark | None:
    return Mark(*allocation.memo["marked"]) if "marked" in allocation.memo else None


def _slice(
    free: list[Part], allocation: Allocation, each: int, earlier: Sequence[Assignment]
) -> dict[Part, list[str]]:
    """The next chips in the annotation's order. A token from an init container keeps its chip."""
    known = {tokens[0]: part for one in earlier for part, tokens in one.parts.items() if each == 1}
    parts = {known[key]: [key] for key in allocation.ids if known.get(key) in free}
    if rest := [key for key in allocation.ids if [key] not in parts.values()]:
        unused = sorted(
            (one for one in free if one not in parts), key=lambda one: one in known.values()
        )
        parts |= pair(unused[: len(rest) // each], rest)
    return parts


def _meets(assignment: Assignment, part: Part) -> bool:
    return any((one.phy, one.share) == (part.phy, part.share) for one in assignment.parts)


def _check_room(choice: Choice, part: Part, own: str, now: Snapshot) -> None:
    chip = now.catalogue.chips[part.phy]
    rivals = {one.pod: one for one in now.held if one.pod != own and _meets(one, part)}
    if choice.quota:
        quotas = [choice.quota, *(one.quota for one in rivals.values() if one.quota)]
        percent, megabytes = (
            sum(column) for column in zip(*(one[1:3] for one in quotas), strict=True)
        )
        if percent > PERCENT or megabytes > (chip.hbm_megabytes or megabytes):
            raise Refusal(
                f"chip {chip.phy} has no room: its pods' quotas would come to {percent}% of its "
                f"cores and {megabytes} of its {chip.hbm_megabytes} MB; create the pod again"
            )
    for uid, rival in rivals.items():
        shares = rival.quota if choice.quota else choice.template and part not in rival.parts
        if not shares:
            holder = now.pods.get(uid) or f"the pod {uid}, which has not stopped"
            raise Refusal(f"chip {chip.phy} is held by {holder}; create the pod again")
    if chip.vnpus and not choice.template:
        vdevs = ", ".join(str(one.vdev) for one in chip.vnpus)
        raise Refusal(f"chip {chip.phy} is not whole: it has the vNPUs {vdevs}")
