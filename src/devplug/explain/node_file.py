"""A node's description, as `--node` reads it and `--save-node` writes it."""

import json
from dataclasses import dataclass, field
from typing import NamedTuple

from devplug.config.document import Document
from devplug.config.schema import parse_section
from devplug.model.devices import MAX_IDS
from devplug.model.errors import ConfigError
from devplug.topology import Node, Unit
from devplug.topology.values import Policy, Scope


class Description(NamedTuple):
    node: Node
    notes: list[str]  # what could not be seen, or is not modelled


@dataclass(kw_only=True)
class _Unit:
    id: str
    numa: list[int] | None = None
    healthy: bool = True
    in_use: bool = False
    owner: str = ""
    count: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.count <= MAX_IDS:
            raise ConfigError(f"expected a number from 0 to {MAX_IDS:,}", path=["count"])

    def units(self) -> list[Unit]:
        ids = [self.id] if self.count == 1 else [f"{self.id}-{n}" for n in range(self.count)]
        busy = self.in_use or bool(self.owner)
        return [
            Unit(key, self.numa or None, healthy=self.healthy, in_use=busy, owner=self.owner)
            for key in ids
        ]


@dataclass(kw_only=True)
class _File:
    numa_nodes: list[int]
    policy: Policy = "none"
    scope: Scope = "container"
    resources: dict[str, list[_Unit]] = field(default_factory=dict)
    distances: list[list[int]] | None = None
    prefer_closest: bool = False
    sockets: list[int] | None = None
    device_nodes_only: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        if sum(one.count for units in self.resources.values() for one in units) > MAX_IDS:
            raise ConfigError(f"expected at most {MAX_IDS:,} IDs in all", path=["resources"])


def read(document: Document) -> Description:
    notes = []

    def ignore(error: ConfigError) -> None:
        if "did you mean" in error.message:  # a slip, and not a key of the user's own
            raise error
        notes.append(f"Ignored {document.describe(error)}.")

    with document.locating():
        fields = vars(parse_section(document.data, _File, on_unknown=ignore))
        resources = {
            resource: [unit for one in written for unit in one.units()]
            for resource, written in fields.pop("resources").items()
        }
        notes += fields.pop("notes")
        try:
            node = Node(resources=resources, **fields)
        except ValueError as error:
            raise ConfigError(str(error)) from None
    for resource, units in resources.items():
        if strays := {n for unit in units for n in unit.numa or ()} - set(node.numa_nodes):
            notes.append(f"{resource} names node {min(strays)}, which is not in numaNodes.")
    return Description(node, notes)


def dump(description: Description) -> str:
    """JSON with one line for each key and each unit."""
    node = description.node
    settings = {
        "numaNodes": node.numa_nodes,
        "policy": node.policy,
        "scope": node.scope,
        "distances": node.distances,
        "preferClosest": node.prefer_closest,
        "sockets": node.sockets,
        "deviceNodesOnly": node.device_nodes_only,
        "notes": description.notes,
    }
    lines = [
        f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in settings.items() if value
    ]
    resources = (
        f"    {json.dumps(resource)}: [\n" + ",\n".join(map(_line, units)) + "\n    ]"
        for resource, units in node.resources.items()
    )
    return "\n".join(["{", *lines, '  "resources": {', ",\n".join(resources), "  }", "}", ""])


def _line(unit: Unit) -> str:
    fields = {"id": unit.id, "numa": unit.numa or [], "healthy": unit.healthy, "inUse": unit.in_use}
    return "      " + json.dumps(fields | ({"owner": unit.owner} if unit.owner else {}))
