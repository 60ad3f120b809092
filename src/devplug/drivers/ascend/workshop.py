"""Makes and unmakes what a holding needs: a vNPU, or a quota's files.

Each step is in the memo before it is taken, so whatever a crash leaves can be undone.
"""

import contextlib
from dataclasses import replace

from devplug import Allocation, Context, Edits, Refusal
from devplug.drivers.ascend.catalogue import Part
from devplug.drivers.ascend.dcmi import DcmiError
from devplug.drivers.ascend.hardware import Hardware
from devplug.drivers.ascend.holdings import Holding, remembered
from devplug.drivers.ascend.soft_share import ShareFiles


class Workshop:
    def __init__(self, context: Context, hardware: Hardware, files: ShareFiles) -> None:
        self._context, self._hardware, self._files = context, hardware, files

    def make_vnpu(self, allocation: Allocation, phy: int, template: str) -> Part:
        chip = self._hardware.repartitioned(phy)
        self._context.remember(allocation, making=[phy, template, [one.vdev for one in chip.vnpus]])
        try:
            vdev = self._hardware.dcmi.create_vnpu(chip.address, template)
        except DcmiError as error:
            raise Refusal(
                f"NPUSegmentFailed: cannot make a {template} on chip {phy}, which has "
                f"{len(chip.vnpus)} vNPUs: {error}; see npu-smi info -t info-vnpu"
            ) from None
        self._hardware.repartitioned(phy)
        return Part(phy, vdev)

    def equip(self, allocation: Allocation, holding: Holding) -> Edits:
        """Record the holding, and write its files."""
        if holding.quota and holding.vid is None:
            holding = replace(holding, vid=self._files.next_vid(next(iter(holding.parts)).phy))
        self._context.remember(allocation, **holding.memo, making=None)
        return self.write_files(holding)

    def write_files(self, holding: Holding) -> Edits:
        if not (holding.quota and holding.parts and holding.vid is not None):
            return Edits()
        chip = self._hardware.chips[next(iter(holding.parts)).phy]
        return self._files.write(chip, holding.quota, holding.vid)

    def dismantle(self, allocation: Allocation) -> None:
        """Spares what another allocation names too: an init container's, or an ID used again."""
        own, memo = remembered(allocation), allocation.memo
        others = [remembered(one) for one in self._context.allocations() if one.id != allocation.id]
        vnpus = {part for part in own.parts if part.vdev is not None}
        if memo.get("making"):
            phy, template, before = memo["making"]
            made = (
                one for one in self._hardware.repartitioned(phy).vnpus if one.vdev not in before
            )
            vnpus |= {Part(phy, one.vdev) for one in made if one.template == template}
        for part in vnpus - {part for other in others for part in other.parts}:
            self._destroy(part)
        if own.quota and own.parts:
            phy = next(iter(own.parts)).phy
            peers = [one for one in others if one.quota and one.quota.job == own.quota.job]
            if own.vid is None:  # adopted: which of the job's directories is its own is unknown
                if not peers:
                    self._files.remove_job(own.quota)
            elif not any(one.vid == own.vid and Part(phy) in one.parts for one in peers):
                self._files.remove(phy, own.quota, own.vid)
        with contextlib.suppress(LookupError):  # released meanwhile
            self._context.remember(allocation, parts=[], quota=None, making=None)

    def _destroy(self, part: Part) -> None:
        chip = self._hardware.repartitioned(part.phy)
        if vnpu := chip.vnpu(part.vdev):
            self._hardware.dcmi.destroy_vnpu(chip.address, vnpu.vdev)
            self._hardware.repartitioned(part.phy)
