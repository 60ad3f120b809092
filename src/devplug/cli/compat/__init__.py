import click

from devplug.cli.compat import generic


@click.group("compat", commands=[generic.command])
def command() -> None:
    """Run the daemon with a replaced program's own flags and files."""
