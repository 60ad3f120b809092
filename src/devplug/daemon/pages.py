"""What the daemon answers over HTTP."""

import dataclasses
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from devplug.daemon import report
from devplug.daemon.http import Page, Routes
from devplug.engine.core import Engine
from devplug.engine.metrics import family


class Pages:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._target, self._serves = engine, engine.target, engine.target.serves
        self.more_metrics: list[Callable[[Engine], Iterable[str]]] = []

    @property
    def public(self) -> Routes:
        return {
            "/metrics": self._metrics,
            "/healthz": lambda: _verdict(self._failures("liveness")),
            "/readyz": lambda: _verdict(self._unready()),
            "/health": lambda: _verdict(self._unready()),  # generic-device-plugin's name
            "/": lambda: _verdict(self._failures("liveness")),  # the Ascend plugin's
        }

    @property
    def private(self) -> Routes:
        """Names pods and devices, so it is not served over TCP."""
        return {
            **self.public,
            "/status": lambda: Page(200, json.dumps(self.status()), "application/json"),
        }

    def _failures(self, *kinds: str) -> list[str]:
        return [one.message for one in self._engine.services.problems if one.fails in kinds]

    def _unready(self) -> list[str]:
        """A standby counts as ready: a rolling update ends the old pod only after that."""
        engine = self._engine
        starting = (
            f"{name} has not discovered its devices yet"
            for name, runner in engine.runners.items()
            if runner.inventory is None and not runner.standby
        )
        waiting = (f"{one} is not registered" for one in engine.resources if not self._serves(one))
        return self._failures("liveness", "readiness") or [*starting, *waiting]

    def status(self) -> dict[str, Any]:
        engine = self._engine
        runners = engine.runners.values()
        return {
            "pid": os.getpid(),
            "target": engine.services.target,
            "ready": not self._unready(),
            "problems": [one.message for one in engine.services.problems] or self._unready(),
            "pools": [
                report.pool(self._engine.offer(resource), runner.name)
                | {"registered": self._serves(resource)}
                for resource, runner in sorted(engine.resources.items())
            ],
            "skipped": [
                dataclasses.asdict(skipped)
                for runner in runners
                if runner.inventory
                for skipped in runner.inventory.skipped
            ],
            "allocations": [
                report.allocation(record) | self._target.describe(record)
                for record in engine.leases.records()
                if record.durable
            ],
            "queue": self._target.queue(),
        }

    def _metrics(self) -> Page:
        lines = [*self._gauges(), *self._engine.services.metrics.lines()]
        lines += (line for more in self.more_metrics for line in more(self._engine))
        return Page(200, "\n".join(lines) + "\n", "text/plain; version=0.0.4; charset=utf-8")

    def _gauges(self) -> Iterator[str]:
        resources = self._engine.resources
        devices = {
            (resource, health): count
            for resource in resources
            for health, count in report.health(self._engine.offer(resource)).items()
        }
        held = {
            (resource,): len(self._engine.leases.records(resource))
            for resource, runner in resources.items()
            if runner.durable
        }
        registered = {(resource,): int(self._serves(resource)) for resource in resources}
        problems = len(list(self._engine.services.problems))
        with open("/proc/self/statm", "rb") as pages:  # devplug's own, so not under --root
            resident = int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        yield from family("devplug_devices", "IDs offered.", ("resource", "health"), devices)
        yield from family("devplug_allocations_held", "In the ledger.", ("resource",), held)
        yield from family("devplug_registered", "1 while served.", ("resource",), registered)
        yield from family("devplug_problems", "As devplug status lists them.", (), {(): problems})
        yield from family("process_cpu_seconds_total", "CPU time.", (), {(): time.process_time()})
        yield from family("process_resident_memory_bytes", "Resident memory.", (), {(): resident})


def _verdict(failures: list[str]) -> Page:
    return Page(503, "\n".join(failures) + "\n") if failures else Page(200, "ok\n")
