"""Keeps the devices of several requests near each other."""

import dataclasses

from devplug.model.allocations import Request


def on_one_node(asks: list[Request]) -> list[Request]:
    """The NUMA node with the least to spare, so that roomy ones are kept for larger requests."""

    def near(ask: Request, node: int) -> Request:
        places = ((key, ask.pool.by_id[key].numa_nodes) for key in ask.available)
        return dataclasses.replace(
            ask, available=[key for key, own in places if node in own or not own]
        )

    nodes = {node for ask in asks for device in ask.pool.devices for node in device.numa_nodes}
    options = ([near(ask, node) for ask in asks] for node in sorted(nodes))
    enough = (one for one in options if all(len(ask.available) >= ask.count for ask in one))
    return min(enough, key=lambda one: sum(len(ask.available) for ask in one), default=asks)
