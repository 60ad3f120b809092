"""Reports for people. rich is imported on use, since --help loads every command."""

import sys
from collections.abc import Iterable, Sequence
from itertools import starmap
from typing import Any

import click

from devplug.daemon.logs import printable
from devplug.model.allocations import Owner

Report = dict[str, Any]


def devices(found: Report, *, why: bool) -> None:
    for pool in found["pools"]:
        say(f"{pool['resource']}: {pool['healthy']} healthy, {pool['unhealthy']} unhealthy")
        table(("ID", "REPLICAS", "HEALTH", "NUMA", "GIVES"), map(_device_row, pool["devices"]))
    if not found["pools"]:
        say("No resource is offered.")
    if why and (found["skipped"] or not found["problems"]):
        say("Left out:" if found["skipped"] else "Nothing was left out.")
        _skipped(found["skipped"])
    elif found["skipped"]:
        say(f"{len(found['skipped'])} left out; --why shows the reasons.")
    for problem in found["problems"]:
        click.echo(f"devplug: {printable(problem)}", err=True)


def status(daemon: Report) -> None:
    verdict = "ready" if daemon["ready"] else "NOT READY"
    say(f"devplug (pid {daemon['pid']}) on the {daemon['target']} target: {verdict}")
    for problem in daemon["problems"]:
        say(f"  problem: {problem}")
    pools = daemon["pools"]
    table(("RESOURCE", "PLUGIN", "REGISTERED", "HEALTHY", "UNHEALTHY"), map(_pool_row, pools))
    table(
        ("RESOURCE", "UNHEALTHY", "WHY"),
        (
            (pool["resource"], device["id"], device["reason"])
            for pool in pools
            for device in pool["devices"]
            if not device["healthy"]
        ),
    )
    filled = {pool["resource"] for pool in pools if pool["devices"]}
    _skipped([one for one in daemon["skipped"] if one["resource"] not in filled])
    more = ("ALLOCATION", "USER", "LASTS") if daemon["target"] == "docker" else ()
    table(
        ("RESOURCE", "IDS", "OWNER", "STATE", "AGE", *more),
        map(_holding_row, daemon["allocations"]),
    )
    table(
        ("QUEUE", "USER", "PID", "WANTS", "AGE"), starmap(_queue_row, enumerate(daemon["queue"], 1))
    )


def _device_row(device: Report) -> Sequence[object]:
    gives = (" -> ".join(dict.fromkeys(path.values())) for path in device["paths"])
    health = "healthy" if device["healthy"] else f"unhealthy: {device['reason']}"
    numa = ",".join(map(str, device["numa"])) or "-"
    return device["id"], device["replicas"], health, numa, ", ".join(gives) or "-"


def _pool_row(pool: Report) -> Sequence[object]:
    registered = "yes" if pool["registered"] else "no"
    return pool["resource"], pool["plugin"], registered, pool["healthy"], pool["unhealthy"]


def _holding_row(held: Report) -> Sequence[object]:
    who = str(Owner(**held["owner"])) if held["owner"] else "not known yet"
    if container := held["owner"] and held["owner"]["container"]:
        who += f" ({container})"
    more = (held["id"], held["user"], held["lasts"]) if "lasts" in held else ()
    return held["resource"], " ".join(held["ids"]), who, held["state"], _age(held), *more


def _queue_row(place: int, waiter: Report) -> Sequence[object]:
    wants = " ".join(f"{resource}={count}" for resource, count in waiter["requests"].items())
    return place, waiter["user"], waiter["pid"], wants, _age(waiter)


def _age(entry: Report) -> str:
    seconds, units = entry["ageSeconds"], ((86400, "d"), (3600, "h"), (60, "m"))
    found = (f"{seconds // size}{unit}" for size, unit in units if seconds >= 2 * size)
    return next(found, f"{seconds}s")


def _skipped(skipped: list[Report]) -> None:
    rows = ((one["resource"] or "-", one["id"], one["reason"]) for one in skipped)
    table(("RESOURCE", "LEFT OUT", "WHY"), sorted(rows, key=lambda row: row[0]))


def say(text: str) -> None:
    click.echo(printable(text))


def table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(head, overflow="fold") for head in heads), box=None, padding=(0, 0, 0, 2)
    )
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))  # Text: never markup
    if table.row_count:
        console = Console(width=None if sys.stdout.isatty() else 100_000)  # whole lines for grep
        with console.capture() as captured:
            console.print(table)
        click.echo("".join(f"{line.rstrip()}\n" for line in captured.get().splitlines()))
