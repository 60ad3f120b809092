"""`guest-link` and `guest-usb`, with which the command changes the hardware.

The programs only send their arguments over a socket. They are passed on to the host, which
alone can reach QEMU's monitor; see `hotplug`.
"""

import contextlib
import os
import socket
import sys
import threading
from pathlib import Path

from ..realnode.state import write
from .channel import Channel

BIN = Path("/run/guest/bin")
SOCKET = Path("/run/guest/control.sock")

# Under emulation, importing `site` and `socket` would take most of the program's time.
CLIENT = f"""\
#!{sys.executable} -IS
import _socket, sys
words = [sys.argv[0].rpartition("/")[2], *sys.argv[1:]]
control = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
control.connect("{SOCKET}")
control.send("\\0".join(words).encode())
answer = control.recv(4096).decode()
sys.exit(0 if answer == "ok" else answer)
"""


def serve(host: Channel) -> None:
    """Put the programs in BIN and answer them in the background."""
    for name in ("guest-link", "guest-usb"):
        write(BIN / name, CLIENT).chmod(0o755)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(str(SOCKET))
    server.listen()
    threading.Thread(target=_answer, args=(server, host), daemon=True).start()


def _answer(server: socket.socket, host: Channel) -> None:
    while True:
        with server.accept()[0] as client, contextlib.suppress(ConnectionError):  # it was killed
            host.send(request=os.fsdecode(client.recv(4096)).split("\0"))
            client.send(host.receive()["answer"].encode())
