"""Capacity must not drop, or stay at zero, without a word."""

from collections import Counter

from devplug.engine.discovery import Inventory
from devplug.engine.problems import Problems


def tell_of_capacity(before: Inventory | None, after: Inventory, problems: Problems) -> None:
    for resource in before.pools.keys() - after.pools.keys() if before else ():
        problems.clear(("health", resource))
    for resource, pool in after.pools.items():
        sick = Counter(one.reason or "no reason given" for one in pool.devices if not one.healthy)
        if sick:
            reasons = "; ".join(reason for reason, _ in sick.most_common(3))
            message = f"{sick.total()} of {len(pool.devices)} {resource} are unhealthy: {reasons}"
            problems.report(("health", resource), message, "nothing")
        elif not pool.devices and not any(one.resource == resource for one in after.skipped):
            message = f"{resource} has no devices; in a pod, check that they are mounted"
            problems.report(("health", resource), message, "nothing")
        else:
            problems.clear(("health", resource))
