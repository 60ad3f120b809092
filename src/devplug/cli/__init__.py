"""The `devplug` command: one module for each subcommand, imported only when it is used."""

import importlib
import sys
from typing import Any

import click

from devplug import __version__
from devplug.daemon.logs import printable
from devplug.model.errors import BadInput, Refusal

_COMMANDS = ("serve", "devices", "status", "demo", "compat")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BadInput, Refusal) as error:
            click.echo(f"devplug: {printable(str(error))}", err=True)
            sys.exit(2 if isinstance(error, BadInput) else 1)


@click.group("devplug", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="devplug %(version)s")
def main() -> None:
    """Hand a machine's hardware to containers."""
