"""Start daemons, wait for them and notice when one dies."""

import os
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from .failure import Failure
from .state import STATE

PATIENCE_SECONDS = int(os.environ.get("REALNODE_PATIENCE", "120"))


class Daemons:
    """The daemons that should be running, by program name. They end with the pid namespace."""

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def start(self, name: str, *flags: str | Path) -> None:
        with open(self.log(name), "a") as log:
            self._processes[name] = subprocess.Popen(
                [name, *flags],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # out of reach of signals to the command's group
                env={"PATH": os.environ["PATH"], "HOME": str(STATE)},  # no proxy settings
                cwd=STATE,
            )

    def stop(self, name: str, how: signal.Signals) -> None:
        """End a daemon on purpose, so that `check` does not count it as a failure."""
        if process := self._processes.get(name):
            process.send_signal(how)
            process.wait()
            del self._processes[name]

    def is_running(self, name: str) -> bool:
        process = self._processes.get(name)
        return process is not None and process.poll() is None

    def check(self) -> None:
        for name, process in list(self._processes.items()):  # the control thread changes it
            if process.poll() is not None:
                tail = self.log(name).read_text(errors="replace")[-1500:]
                raise Failure(f"{name} exited with status {process.returncode}:\n{tail}")

    def wait(self, what: str, ready: Callable[[], object]) -> None:
        """Poll until `ready` returns something true. An error from it means "not yet"."""
        deadline, problem = time.monotonic() + PATIENCE_SECONDS, ""
        while time.monotonic() < deadline:
            self.check()
            try:
                if ready():
                    return
            except (OSError, Failure) as error:
                problem = str(error)
            time.sleep(0.1)
        raise Failure(f"gave up waiting for {what} after {PATIENCE_SECONDS} s. {problem}")
