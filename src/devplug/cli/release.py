import click

from devplug.cli import daemon_socket
from devplug.daemon.logs import printable


@click.command("release")
@click.argument("allocation")
@click.option("--force", is_flag=True, help="Even if its container or process is still there.")
@daemon_socket.option
def command(allocation: str, force: bool, socket: str) -> None:
    """End an allocation of the Docker target, named by its ID or its container."""
    answer = daemon_socket.ask(socket, {"do": "release", "id": allocation, "force": force})
    click.echo(f"Released {answer['released']}.")
    if name := answer["container"]:
        warning = f"devplug: {name} can still reach those devices when it runs; remove it"
        click.echo(printable(warning), err=True)
