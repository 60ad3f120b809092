import errno
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from socket import AF_UNIX
from socket import socket as Socket
from typing import Any

import click

from devplug.cli import daemon_socket, options, tables
from devplug.daemon import defaults
from devplug.kubelet.directories import plugin_dir
from devplug.model.errors import Refusal


@click.command("status")
@options.kubelet_dir
@options.state_dir
@daemon_socket.option
@options.output
def command(kubelet_dir: str | None, state_dir: str | None, socket: str, output: str) -> None:
    """Show the pools, health and owners of this machine's daemons. Exits 1 unless all are ready."""
    plugins = plugin_dir(defaults.path("kubelet_dir", kubelet_dir))
    directories = defaults.status_dirs(plugins, defaults.path("state_dir", state_dir))
    answers: list[Any] = []
    stuck: list[Refusal] = []
    private: list[Refusal] = []
    askers: list[Callable[[], Any]] = []
    for directory in set(directories):
        try:
            askers += (
                partial(_ask, one) for one in directory.iterdir() if one.match("status-*.sock")
            )
        except PermissionError:
            private.append(Refusal(f"{directory} is private; run this as the daemon's user"))
        except OSError:
            continue
    if os.path.exists(socket):
        askers.append(partial(_ask_docker, socket, private))
    for ask in askers:  # one that is stuck must not hide the others
        try:
            answers += filter(None, [ask()])
        except Refusal as error:
            stuck.append(error)
    if not answers and (refusals := [*private, *stuck]):
        raise refusals[-1]
    if not (daemons := sorted(answers, key=lambda daemon: daemon["pid"])):
        raise Refusal(
            f"no daemon answers in {' or '.join(map(str, (*directories, socket)))}; start one, "
            "or give the --kubelet-dir and --state-dir, or the --socket, that it uses"
        )
    if output == "json":
        click.echo(json.dumps({"daemons": daemons}, indent=2))
    else:
        for daemon in daemons:
            tables.status(daemon)
    if stuck:
        raise stuck[0]
    sys.exit(0 if all(daemon["ready"] for daemon in daemons) else 1)


def _ask_docker(socket: str, passed_over: list[Refusal]) -> Any:
    """A socket that is private, or that a dead daemon left, says nothing of the daemons here."""
    try:
        return daemon_socket.ask(socket, {"do": "status"}, timeout=10)
    except Refusal as error:
        with Socket(AF_UNIX) as probe:
            probe.setblocking(False)
            if probe.connect_ex(socket) in (0, errno.EAGAIN):
                raise
        passed_over.append(error)
        return None


def _ask(path: Path) -> Any:
    with Socket(AF_UNIX) as connection:
        connection.settimeout(10)
        try:
            connection.connect(os.fspath(path))
            connection.sendall(b"GET /status HTTP/1.0\r\n\r\n")
            answer = b"".join(iter(lambda: connection.recv(1 << 16), b""))
            return json.loads(answer.partition(b"\r\n\r\n")[2])
        except (ConnectionRefusedError, FileNotFoundError):  # left by a daemon that was killed
            return None
        except (OSError, ValueError) as error:
            raise Refusal(f"the daemon at {path} does not answer ({error}); see its log") from None
