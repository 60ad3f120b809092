"""`realnode-kubelet` and `realnode-dockerd`, with which the command stops and starts them.

Each program only sends its verb over a socket. The daemon thus stays realnode's child, and a
requested stop can be told from a crash.
"""

import contextlib
import signal
import socket
import sys
import threading
from collections.abc import Callable

from .daemons import Daemons
from .failure import Failure
from .state import BIN, STATE, write

CLIENT = """\
#!{python}
import socket, sys
control = socket.socket(socket.AF_UNIX)
control.connect("{socket}")
control.sendall(" ".join(sys.argv[1:]).encode() + b"\\n")
answer = control.makefile().read()
sys.exit(0 if answer == "ok" else answer)
"""


def serve(daemons: Daemons, name: str, start: Callable[[], None]) -> None:
    """Put the program on PATH and answer it in the background."""
    path = STATE / f"{name}-control.sock"
    server = socket.create_server(str(path), family=socket.AF_UNIX)
    write(BIN / f"realnode-{name}", CLIENT.format(python=sys.executable, socket=path)).chmod(0o755)

    def obey(verb: str) -> None:
        if verb not in ("stop", "kill", "start", "restart"):
            raise Failure(f"usage: realnode-{name} stop|kill|start|restart")
        if verb != "start":
            daemons.stop(name, signal.SIGKILL if verb == "kill" else signal.SIGTERM)
        if verb in ("start", "restart") and not daemons.is_running(name):
            start()

    threading.Thread(target=_answer, args=(server, obey), daemon=True).start()


def _answer(server: socket.socket, obey: Callable[[str], None]) -> None:
    while True:
        with server.accept()[0] as client:
            try:
                obey(client.recv(256).decode().strip())
                answer = "ok"
            except Failure as error:
                answer = str(error)
            with contextlib.suppress(OSError):  # the caller stopped waiting
                client.sendall(answer.encode())
