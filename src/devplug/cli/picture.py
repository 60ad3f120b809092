"""A node and its verdicts, for the terminal."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from devplug.cli.tables import say, table
from devplug.explain.node_file import Description
from devplug.topology import Node, Unit

_MAX_MARKS = 16


def show(described: Description, reports: list[dict[str, Any]]) -> None:
    draw(described.node)
    for report in reports:
        for line in verdict(report):
            say(line)
        say("")
    for note in described.notes:
        say(f"Note: {note}")


def draw(node: Node) -> None:
    fancy = "utf" in (sys.stdout.encoding or "").lower()
    marks = dict(zip(("free", "busy", "unhealthy"), "○●✗" if fancy else "o#x", strict=True))
    legend = "  ".join(f"{mark} {state}" for state, mark in marks.items())
    say(f"Policy {node.policy}, scope {node.scope}.    {legend}")
    places: dict[tuple[int, ...], dict[str, list[Unit]]] = {(one,): {} for one in node.numa_nodes}
    for resource, units in node.resources.items():
        for unit in units:
            place = places.setdefault(tuple(sorted(unit.numa or ())), {})
            place.setdefault(resource, []).append(unit)
    bare = [place[0] for place, held in places.items() if not held]
    rows = [
        (
            "+".join(map(str, place)) or "none",
            *(_cell(held.get(one, []), marks) for one in node.resources),
        )
        for place, held in sorted(places.items(), key=lambda item: (len(item[0]) != 1, item[0]))
        if held or len(bare) < 4
    ]
    if len(bare) >= 4:
        rows.append((f"{len(bare)} others", *["-"] * len(node.resources)))
    table(("NUMA NODE", *node.resources), rows)


def _cell(units: Sequence[Unit], marks: dict[str, str]) -> str:
    states = Counter(
        "unhealthy" if not one.healthy else "busy" if one.in_use else "free" for one in units
    )
    if len(units) > _MAX_MARKS:
        return " ".join(f"{states[state]}{mark}" for state, mark in marks.items() if states[state])
    return "".join(mark * states[state] for state, mark in marks.items()) or "-"


def verdict(report: dict[str, Any]) -> Iterator[str]:
    if report["admit"] and report["mayVary"]:
        yield f"{report['pod']} is admitted for each pick that was tried, but there were too many."
    elif report["admit"]:
        yield f"{report['pod']} is admitted."
    else:
        verb = "may be" if report["mayVary"] else "is"
        yield f"{report['pod']} {verb} refused with {report['reason']}: {report['cause']}."
    if report["mayVary"] and not report["admit"]:
        yield "  The outcome may vary: it depends on which devices the kubelet picks."
    for container in report["containers"] if report["admit"] else ():
        given = ", ".join(f"{len(ids)} of {name}" for name, ids in container["ids"].items() if ids)
        numa = container["numa"]
        where = (
            f"NUMA node{'s' * (len(numa) > 1)} {'+'.join(map(str, numa))}"
            if numa
            else "any NUMA node"
        )
        caveat = ", which is not a preferred placement; devices may lie outside it"
        placed = f"{given} on {where}{caveat * bool(numa and not container['preferred'])}"
        yield f"  {container['name']}: {placed if given else 'no devices or exclusive CPUs'}"
    if report["remedies"]:
        yield "  Any one of these would get it admitted:"
        yield from (f"    - {remedy['text']}" for remedy in report["remedies"])
    elif not report["admit"]:
        yield "  No single small change was found that gets it admitted."
    yield from (f"  Warning: {warning}" for warning in report["warnings"])
