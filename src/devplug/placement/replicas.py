"""Go from offered IDs to physical devices and back, so that no policy has to know of replicas."""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set

from devplug.model.devices import Pool
from devplug.placement.choice import Choice, Policy


def choose_ids(
    pool: Pool, available: Set[str], required: Sequence[str], count: int, policy: Policy
) -> list[str]:
    """Return `count` available IDs to add to the required ones."""
    free = available - set(required) if required else available
    chosen = list({pool.by_id[each].id: pool.by_id[each] for each in required}.values())
    if not any(device.replica_ids for device in pool.devices):
        candidates = [device for device in pool.devices if device.id in free]
        return [device.id for device in policy(Choice(pool, available, chosen, candidates, count))]

    # A second replica of a device gives a container nothing new, so every device has its first
    # turn before any has a second. Within a turn, the tiers go from least used to most.
    held = Counter(pool.by_id[each].id for each in required)
    tiers: dict[tuple[int, int], list[str]] = defaultdict(list)
    for device in pool.devices:
        spare = [each for each in device.ids if each in free]
        used = len(device.ids) - len(spare) - held[device.id]
        for turn, each in enumerate(spare[:count], held[device.id]):
            tiers[turn, used].append(each)

    ids: list[str] = []
    for (turn, _), tier in sorted(tiers.items()):
        wanted = count - len(ids)
        if turn == 0 and wanted <= len(tier):
            chosen += [pool.by_id[each] for each in ids]
            candidates = [pool.by_id[each] for each in tier]
            replica = {device.id: each for device, each in zip(candidates, tier, strict=True)}
            picked = policy(Choice(pool, available, chosen, candidates, wanted))
            return ids + [replica[device.id] for device in picked]
        ids += tier[:wanted]
        if len(ids) == count:
            break
    return ids
