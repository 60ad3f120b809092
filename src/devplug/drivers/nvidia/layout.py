"""Sorts cards and slices into resources, by the MIG strategy, the patterns and the sharing."""

import fnmatch
import glob
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from devplug import Refusal, Skipped
from devplug.drivers.nvidia.cards import Card, Slice
from devplug.drivers.nvidia.schema import DOMAIN, MAX_IDS, Pattern, Replicated, Section

GPU = f"{DOMAIN}/gpu"


@dataclass(frozen=True)
class Gpu:
    """A card, or a slice of it, as one device."""

    card: Card
    mig: Slice | None = None
    replicas: int = 0

    @property
    def uuid(self) -> str:
        return (self.mig or self.card).uuid

    @property
    def index(self) -> str:
        return f"{self.card.index}:{self.mig.index}" if self.mig else str(self.card.index)


class Layout(NamedTuple):
    resources: dict[str, list[Gpu]]
    skipped: list[Skipped]


def arrange(cards: Collection[Card], config: Section) -> Layout:
    """Raises Refusal for a MIG layout or a sharing that cannot be offered."""
    layout, single = Layout({}, []), config.flags.mig_strategy == "single"
    if single:
        _check_uniform(cards)
    for card in cards:
        if card.slices is None or config.flags.mig_strategy == "none":
            resource = _named(card.product, config.resources.gpus) or GPU
            layout.resources.setdefault(resource, []).append(Gpu(card))
            continue
        if not card.slices:
            layout.skipped.append(Skipped(card.uuid, "MIG is on, and it has no slices"))
        for mig in card.slices:
            own = GPU if single else f"{DOMAIN}/mig-{mig.profile.replace('+', '.')}"
            if (named := _named(mig.profile, config.resources.mig)) or single or "c." not in own:
                layout.resources.setdefault(named or own, []).append(Gpu(card, mig))
            else:
                why = f"{mig.profile} is only a part of a GPU instance; name it in resources.mig"
                layout.skipped.append(Skipped(mig.uuid, why))
    _share(layout, config.sharing.time_slicing.resources)
    return layout


def _check_uniform(cards: Collection[Card]) -> None:
    kinds: dict[str, int] = {}
    for card in cards:
        if card.slices == ():
            raise Refusal(
                f"migStrategy single: GPU {card.index} has MIG on and no slices; make some"
            )
        for mig in card.slices or [None]:
            kinds.setdefault(f"a {mig.profile} slice" if mig else "MIG off", card.index)
    if len(kinds) > 1:
        found = ", and ".join(f"GPU {index} has {kind}" for kind, index in kinds.items())
        raise Refusal(
            f"migStrategy single needs equal slices on every card, but {found}; use mixed"
        )


def _named(text: str, patterns: Sequence[Pattern]) -> str | None:
    """Only * is special, as upstream has it."""
    for one in patterns:
        if fnmatch.fnmatchcase(text, "*".join(map(glob.escape, one.pattern.split("*")))):
            return one.name
    return None


def _share(layout: Layout, entries: Sequence[Replicated]) -> None:
    shared: dict[str, list[Gpu]] = {}
    for entry in entries:
        unshared = layout.resources.get(entry.name, [])
        for gpu in list(_selected(entry, unshared, layout.skipped)):
            unshared.remove(gpu)
            shared.setdefault(entry.rename, []).append(replace(gpu, replicas=entry.replicas))
    for resource in [name for name, gpus in layout.resources.items() if not gpus]:
        del layout.resources[resource]
    if both := sorted(shared.keys() & layout.resources.keys()):
        raise Refusal(
            f"{both[0]} would have whole and shared devices; give the shared another name"
        )
    for resource, gpus in shared.items():
        if (count := sum(gpu.replicas for gpu in gpus)) > MAX_IDS:
            raise Refusal(
                f"{resource} would have {count:,} IDs, and may have {MAX_IDS:,}; lower `replicas`"
            )
    layout.resources.update(shared)


def _selected(entry: Replicated, gpus: list[Gpu], skipped: list[Skipped]) -> Iterator[Gpu]:
    """A card that is missing must not take the others down, so it is only reported."""
    if not gpus:
        skipped.append(Skipped(entry.name, "timeSlicing names it, and no such device is left"))
    elif isinstance(entry.devices, list):
        yield from (gpu for gpu in gpus if {gpu.uuid, gpu.index} & {*entry.devices})
        for name in set(entry.devices) - {key for gpu in gpus for key in (gpu.uuid, gpu.index)}:
            skipped.append(Skipped(name, f"timeSlicing names it, and {entry.name} lacks it"))
    else:
        yield from gpus[: None if entry.devices == "all" else entry.devices]
