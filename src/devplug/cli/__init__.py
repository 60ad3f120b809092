"""The `devplug` command: one module for each subcommand."""

import sys
from typing import Any

import click

from devplug import __version__
from devplug.cli.lazy import LazyGroup
from devplug.daemon.logs import printable
from devplug.model.errors import BadInput, Refusal


class _Commands(LazyGroup):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BadInput, Refusal) as error:
            click.echo(f"devplug: {printable(str(error))}", err=True)
            sys.exit(2 if isinstance(error, BadInput) else 1)


@click.group(
    "devplug",
    cls=_Commands,
    package=__name__,
    modules=(
        "serve",
        "devices",
        "status",
        "classes",
        "explain",
        "check",
        "run",
        "release",
        "demo",
        "compat",
    ),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, message="devplug %(version)s")
def main() -> None:
    """Hand a machine's hardware to containers."""
