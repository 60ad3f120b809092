import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from devplug.cli import daemon_socket
from devplug.cli.docker_command import DockerCommand
from devplug.daemon.logs import printable
from devplug.model.errors import BadInput, Refusal
from devplug_runtime import client


@click.command("run", context_settings={"allow_interspersed_args": False})
@click.option("--request", "requested", multiple=True, metavar="RES=N", help="May be repeated.")
@click.option("--wait", is_flag=True, help="Queue until the devices are free.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 1e8, min_open=True),
    metavar="SECONDS",
    help="Queue, but give up after this long.",
)
@click.option("--dry-run", is_flag=True, help="Print the command, and hold nothing.")
@daemon_socket.option
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(
    requested: Sequence[str],
    wait: bool,
    timeout: float | None,
    dry_run: bool,
    socket: str,
    words: Sequence[str],
) -> None:
    """Give devices to `docker run`, or to any other command.

    A container holds them until it is removed; another command, until it ends.
    """
    try:
        requests = client.parse_requests(list(requested))
    except ValueError as error:
        raise BadInput(f"--request: {error}") from None
    words, env = list(words), {}
    if requests:
        docker = DockerCommand.recognise(words)
        question: dict[str, Any] = {
            "do": "allocate",
            "id": os.urandom(6).hex(),
            "requests": requests,
        }
        question |= {"route": "run" if docker else "process", "dry_run": dry_run}
        answer = _allocate(socket, question | {"wait": wait or timeout is not None}, timeout)
        if docker:
            try:
                groups = answer.get("groups", ())  # an older daemon sends none
                words = docker.with_edits(
                    str(question["id"]), answer["edits"], answer["engine"], groups
                )
            except Refusal:
                with contextlib.suppress(Refusal):  # or else, when the daemon sees this process end
                    daemon_socket.ask(
                        socket, {"do": "release", "id": question["id"], "force": True}
                    )
                raise
        else:
            env = answer["edits"]["env"]
            if "docker" in map(os.path.basename, words) and "run" in words:
                _say("only a command that starts with `docker run` gets devices added to it")
        for plugin in answer.get("partial", ()):
            _say(f"{plugin}'s allocate was not called, and may add more")
    if dry_run:
        import shlex

        click.echo(shlex.join([*["env"] * bool(env), *map("=".join, env.items()), *words]))
    else:
        _become(words, env)


def _allocate(socket: str, question: dict[str, Any], timeout: float | None) -> dict[str, Any]:
    def waiting(news: dict[str, Any]) -> None:
        _say(f"waiting at place {news['place']} in the queue: {news['why']}")

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it as it would the command
    try:
        return client.ask(socket, question, timeout=timeout, patience=2, progress=waiting)
    except client.Refused as error:
        raise Refusal(str(error)) from None
    except TimeoutError:
        raise Refusal(
            f"the devices were not free within {timeout:g} s; see devplug status"
        ) from None


def _become(words: list[str], env: dict[str, str]) -> NoReturn:
    """With exec, the terminal, signals and exit status are the command's own."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    added = {name.encode(): value.encode() for name, value in env.items()}  # in any locale
    try:
        os.execvpe(words[0], words, os.environb | added)
    except (OSError, ValueError) as error:
        _say(f"cannot run {words[0]!r}: {getattr(error, 'strerror', error)}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)


def _say(text: str) -> None:
    click.echo(f"devplug: {printable(text)}", err=True)
