"""Run the caller's command in the guest and send its output to the host as it comes."""

import base64
import os
import select
import subprocess
from pathlib import Path

from ..realnode.process import shell_status
from ..realnode.syscalls import mount
from . import control
from .channel import Channel
from .plan import Plan

CANNOT_RUN = 127
PIPE_BYTES = 1 << 16


def run(plan: Plan, host: Channel) -> int:
    _mount_scratch(needed=[Path(plan.directory), Path(__file__)])
    control.serve(host)
    path = [str(control.BIN), plan.environment.get("PATH", ""), os.environ["PATH"]]
    try:
        process = subprocess.Popen(
            plan.command,
            cwd=plan.directory,
            env=plan.environment | {"PATH": os.pathsep.join(filter(None, path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        _send(host, "stderr", f"guest: {error}\n".encode())
        return CANNOT_RUN
    _relay(process, host)
    return shell_status(process.wait())


def _mount_scratch(needed: list[Path]) -> None:
    """Hide what the host's programs keep in these places, unless the checkout is there too."""
    for directory in ("/tmp", "/var/lib", "/dev/shm"):
        if not any(path.is_relative_to(directory) for path in needed):
            os.makedirs(directory, exist_ok=True)
            mount("tmpfs", directory, "tmpfs")


def _relay(process: subprocess.Popen[bytes], host: Channel) -> None:
    """Stop when the command ends: a daemon that it leaves behind may hold the pipes open."""
    assert process.stdout
    assert process.stderr
    pipes = {process.stdout.fileno(): "stdout", process.stderr.fileno(): "stderr"}
    while True:
        is_last = process.poll() is not None  # then one read empties each pipe
        for pipe in select.select(list(pipes), [], [], 0 if is_last else 0.1)[0]:
            if data := os.read(pipe, PIPE_BYTES):
                _send(host, pipes[pipe], data)
            else:
                del pipes[pipe]
        if is_last:
            return


def _send(host: Channel, stream: str, data: bytes) -> None:
    host.send(stream=stream, data=base64.b64encode(data).decode())
