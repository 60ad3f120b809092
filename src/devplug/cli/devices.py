import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from devplug.cli import options, tables
from devplug.daemon import defaults, logs
from devplug.daemon.settings import machine_root
from devplug.daemon.survey import survey
from devplug.engine.runtime import Runtime, Timing


@click.command("devices")
@options.config
@options.plugin
@click.option("--why", is_flag=True, help="Also show what was left out, and by which rule.")
@options.root
@options.state_dir
@options.hook_timeout
@options.output
def command(
    config: Path | None,
    references: Sequence[str],
    why: bool,
    root: str | None,
    state_dir: str | None,
    hook_timeout: float,
    output: str,
) -> None:
    """Show what would be offered, without serving it."""
    logs.configure("text", "warn")
    file, build = options.sources(config, references)
    runtime = Runtime(
        root=machine_root(root),
        state_dir=defaults.path("state_dir", state_dir),
        target="kubelet",
        dry_run=True,
        timing=Timing(hook_timeout=hook_timeout),
    )
    found = asyncio.run(survey(build(file.document if file else None), runtime))
    if output == "json":
        click.echo(json.dumps(found, indent=2))
    else:
        tables.devices(found, why=why)
    sys.exit(1 if found["problems"] else 0)
