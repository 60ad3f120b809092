"""Reads every chip again and again. One that fails never hides the others."""

import contextlib
import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from devplug import Refusal, Skipped
from devplug.drivers.ascend.chips import Address, Chip, SuperPod, family
from devplug.drivers.ascend.dcmi import Dcmi, DcmiError, Partition
from devplug.linux import pci

T = TypeVar("T")

DROPPED = 0x40F84E00  # the vendor's fault code for a chip that has left the bus

_TOLERATED = 2  # failed readings in a row


class Hardware:
    """`chips`, by physical ID, is replaced and never changed. A chip that vanishes stays in it."""

    def __init__(self, root: Path) -> None:
        self.chips: Mapping[int, Chip] = {}
        self.skipped: list[Skipped] = []
        self._root, self._lock = root, threading.Lock()
        self._dcmi: Dcmi | None = None
        self._failures: Counter[int] = Counter()

    @property
    def dcmi(self) -> Dcmi:
        """Raises Refusal."""
        self._dcmi = self._dcmi or Dcmi()
        return self._dcmi

    def read(self) -> None:
        """Raises Refusal until a first chip has been seen."""
        with self._lock:
            found, errors = self._enumerate()
            if not found and not self.chips:
                self._dcmi = None  # a driver that loads later needs a new init
                why = "; ".join(errors.values()) or "it lists none"
                raise Refusal(f"the Ascend driver shows no chip ({why:.500}); check npu-smi info")
            for phy, chip in self.chips.items():
                if phy not in found:
                    trouble = errors.pop(_where(chip.address), "") or errors.get(
                        f"card {chip.card}"
                    )
                    found[phy] = self._missed(chip, trouble or errors.get("cards", ""))
            self.chips = dict(sorted(found.items()))
            self.skipped = [Skipped(where, why) for where, why in errors.items()]

    def repartitioned(self, phy: int) -> Chip:
        """The chip with its vNPUs as they are now. Raises Refusal."""
        if phy not in self.chips:
            self.read()
        with self._lock:
            if (chip := self.chips.get(phy)) is None:
                raise Refusal(f"the driver does not show chip {phy}; check npu-smi info")
            chip = dataclasses.replace(chip, vnpus=self.dcmi.partition(chip.address).vnpus)
            self.chips = {**self.chips, phy: chip}
            return chip

    def _enumerate(self) -> tuple[dict[int, Chip], dict[str, str]]:
        found, errors, dcmi = {}, {}, self.dcmi
        cards, addresses = [], []
        try:
            cards = dcmi.cards()
        except DcmiError as error:
            errors["cards"] = str(error)
        for card in cards:
            try:
                addresses += dcmi.addresses(card)
            except DcmiError as error:
                errors[f"card {card}"] = str(error)
        known = {chip.address: chip for chip in self.chips.values()}
        for at in addresses:
            try:
                if chip := known.get(at) or self._identify(at):
                    found[chip.phy] = self._update(chip)
                    del self._failures[chip.phy]
            except (DcmiError, LookupError) as error:
                errors[_where(at)] = str(error)
        return found, errors

    def _identify(self, at: Address) -> Chip | None:
        dcmi = self.dcmi
        if not _unless_lacking(dcmi.is_npu, at, True):
            return None
        name, board, logic = dcmi.name(at), _unless_lacking(dcmi.board, at, 0), dcmi.logic_id(at)
        if (kind := family(name, board)) is None:
            raise LookupError(f"devplug does not know the chip {name!r}")
        phy = dcmi.phy_id(logic)
        return Chip(address=at, phy=phy, logic=logic, name=name, family=kind, board=board)

    def _update(self, chip: Chip) -> Chip:
        dcmi, at = self.dcmi, chip.address
        if not dcmi.is_present(at):
            return _dropped(chip)
        codes = dcmi.fault_codes(at)
        partition = _unless_lacking(dcmi.partition, at, Partition(0, ()))
        address = chip.pci_address or _or(dcmi.pci_address, at, "")
        function = pci.PciDevice(self._root, address)
        return dataclasses.replace(
            chip,
            codes=codes,
            unreadable="",
            cores=partition.cores,
            vnpus=partition.vnpus,
            ip=_or(dcmi.ip, at, chip.ip) if chip.has_network or chip.is_duo else "",
            super_pod=_or(dcmi.super_pod, at, chip.super_pod) if chip.has_network else SuperPod(),
            product=chip.product or _or(dcmi.product, at, ""),
            mainboard=chip.mainboard or _or(dcmi.mainboard, at, 0),
            hbm_megabytes=chip.hbm_megabytes or _or(dcmi.hbm_megabytes, at, 0),
            die_id=chip.die_id or _or(dcmi.die_id, at, ""),
            pci_address=address,
            numa=function.numa,
            pcie_root=function.pcie_root,
        )

    def _missed(self, chip: Chip, error: str) -> Chip:
        if not error:
            return _dropped(chip)
        self._failures[chip.phy] += 1
        if self._failures[chip.phy] > _TOLERATED:
            return dataclasses.replace(chip, unreadable=error)
        return chip


def _where(at: Address) -> str:
    return f"chip {'/'.join(map(str, at))}"


def _dropped(chip: Chip) -> Chip:
    return dataclasses.replace(chip, codes=chip.codes | {DROPPED})


def _unless_lacking(read: Callable[[Address], T], at: Address, default: T) -> T:
    try:
        return read(at)
    except DcmiError as error:
        if error.lacking:
            return default
        raise


def _or(read: Callable[[Address], T], at: Address, default: T) -> T:
    """For facts that a chip can be offered without. They are asked for again next time."""
    with contextlib.suppress(DcmiError):
        return read(at)
    return default
