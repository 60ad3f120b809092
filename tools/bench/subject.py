"""One program under measurement, with a kubelet of its own."""

import json
import re
import subprocess
import time
from collections import defaultdict
from pathlib import Path

from tools.bench.kubelet import Kubelet


class Subject:
    def __init__(self, command: list[str], directory: Path, devices: Path, size: int) -> None:
        self.size = size
        self.kubelet = Kubelet(directory)
        self.samples: defaultdict[str, list[float]] = defaultdict(list)
        self.ids: list[str] = []
        device = {"name": "bench", "groups": [{"paths": [{"path": f"{devices}/*"}]}]}
        self._command = [*command, "--device", json.dumps(device), "--domain", "example.com"]
        self._command += ["--plugin-directory", str(directory), "--listen", "127.0.0.1:0"]
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> float:
        """Seconds to the first list."""
        self.stop()
        began = time.perf_counter()
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        when, self.ids = self.kubelet.next_list(self.size)
        return when - began

    def stop(self) -> None:
        if self._process:
            self._process.terminate()
            self._process.wait()

    def cpu_seconds(self) -> float:
        assert self._process
        return time.clock_gettime(~self._process.pid << 3 | 2)  # as clock_getcpuclockid makes it

    def private_mib(self) -> float:
        assert self._process
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"RssAnon:\s+(\d+)", status)[0]) / 1024
