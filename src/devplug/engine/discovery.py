"""The checks on what `discover` gives."""

from collections.abc import Iterable
from typing import NamedTuple

from devplug.model.devices import Pool, Skipped
from devplug.model.errors import HookFailed


class Inventory(NamedTuple):
    pools: dict[str, Pool]
    skipped: list[Skipped]


def inventory(plugin: str, found: object) -> Inventory:
    pools: dict[str, Pool] = {}
    skipped = []
    for item in found if isinstance(found, Iterable) else [found]:
        if isinstance(item, Skipped):
            skipped.append(item)
        elif not isinstance(item, Pool):
            raise HookFailed(
                f"{plugin}.discover must give Pool and Skipped values, not {type(item).__name__}; "
                "yield Pool(resource, devices)"
            )
        elif item.resource in pools:
            raise HookFailed(f"{plugin}.discover gave {item.resource} twice; join them in one Pool")
        else:
            pools[item.resource] = item
    return Inventory(pools, skipped)
