"""`realnode-kubelet`, with which the command stops and starts the kubelet.

The program only sends its verb over a socket. The kubelet thus stays realnode's child, and a
requested stop can be told from a crash.
"""

import contextlib
import signal
import socket
import sys
import threading

from . import kubelet
from .daemons import Daemons
from .failure import Failure
from .options import Options
from .state import BIN, STATE, write

SOCKET = STATE / "control.sock"

CLIENT = f"""\
#!{sys.executable}
import socket, sys
control = socket.socket(socket.AF_UNIX)
control.connect("{SOCKET}")
control.sendall(" ".join(sys.argv[1:]).encode() + b"\\n")
answer = control.makefile().read()
sys.exit(0 if answer == "ok" else answer)
"""


def serve(daemons: Daemons, options: Options) -> None:
    """Put the program on PATH and answer it in the background."""
    server = socket.create_server(str(SOCKET), family=socket.AF_UNIX)
    write(BIN / "realnode-kubelet", CLIENT).chmod(0o755)
    threading.Thread(target=_answer, args=(server, daemons, options), daemon=True).start()


def _answer(server: socket.socket, daemons: Daemons, options: Options) -> None:
    while True:
        with server.accept()[0] as client:
            try:
                _obey(client.recv(256).decode().strip(), daemons, options)
                answer = "ok"
            except Failure as error:
                answer = str(error)
            with contextlib.suppress(OSError):  # the caller stopped waiting
                client.sendall(answer.encode())


def _obey(verb: str, daemons: Daemons, options: Options) -> None:
    if verb not in ("stop", "kill", "start", "restart"):
        raise Failure("usage: realnode-kubelet stop|kill|start|restart")
    if verb != "start":
        daemons.stop(kubelet.NAME, signal.SIGKILL if verb == "kill" else signal.SIGTERM)
    if verb in ("start", "restart") and not daemons.is_running(kubelet.NAME):
        kubelet.start(daemons, options)
