"""A running QEMU, with its monitor and the channel to the guest."""

import contextlib
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..realnode.failure import Failure
from ..realnode.syscalls import die_with_parent
from . import initramfs, qemu
from .channel import Channel
from .layout import LAYOUT

PATIENCE_SECONDS = 300


class Machine:
    def __init__(self, monitor: socket.socket, agent: socket.socket) -> None:
        for connection in (monitor, agent):
            connection.settimeout(PATIENCE_SECONDS)
        self._agent_socket = agent
        self._monitor = Channel(monitor.makefile("rb"), monitor.makefile("wb"))
        self.agent = Channel(agent.makefile("rb"), agent.makefile("wb"))
        self._monitor.receive()  # the greeting
        self.ask("qmp_capabilities")

    def wait_without_limit(self) -> None:
        """A boot that stays silent has hung, but a command may."""
        self._agent_socket.settimeout(None)

    def ask(self, command: str, /, **arguments: object) -> Any:
        """Run a QMP command."""
        self._monitor.send(execute=command, arguments=arguments)
        while "event" in (reply := self._monitor.receive()):
            pass
        if "error" in reply:
            raise Failure(reply["error"]["desc"])
        return reply["return"]

    def addresses(self) -> dict[str, str]:
        """Each card's PCI address. Buses have no numbers until the guest has booted."""
        found = {}
        devices = [device for bus in self.ask("query-pci") for device in bus["devices"]]
        while devices:
            device = devices.pop()
            devices += device.get("pci_bridge", {}).get("devices", [])
            found[device["qdev_id"]] = "0000:{bus:02x}:{slot:02x}.{function}".format(**device)
        return {card.id: found[card.id] for card in LAYOUT.cards}


@contextlib.contextmanager
def boot(scratch: Path, with_vdpa: bool) -> Iterator[Machine]:
    """Yield the machine once the guest waits for its plan. A failure quotes the logs."""
    (scratch / "out").mkdir()
    image = initramfs.build(scratch, with_vdpa)
    (monitor, their_monitor), (agent, their_agent) = socket.socketpair(), socket.socketpair()
    with their_monitor, their_agent, open(scratch / "qemu.log", "w") as log:
        descriptors = (their_monitor.fileno(), their_agent.fileno())
        process = subprocess.Popen(
            qemu.command(scratch, image, *descriptors),
            env=qemu.ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=descriptors,
            preexec_fn=die_with_parent,  # noqa: PLW1509 - this process has no threads
        )
    try:
        machine = Machine(monitor, agent)
        machine.agent.receive()
        yield machine
    except (Failure, TimeoutError, ConnectionResetError) as error:
        tails = (
            f"\n--- the end of {path.name}\n{path.read_text(errors='replace')[-4000:]}"
            for path in sorted(scratch.glob("*.log"))
        )
        raise Failure(f"{error}{''.join(tails)}") from error
    finally:
        process.kill()  # the guest has no disk to shut down for
        process.wait()
        monitor.close()
        agent.close()
