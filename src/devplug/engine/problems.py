"""What is wrong right now, for the log, `devplug status` and the probes."""

import logging
from collections.abc import Hashable, Iterator
from typing import Literal, NamedTuple

log = logging.getLogger("devplug")

Fails = Literal["liveness", "readiness", "nothing"]


class Problem(NamedTuple):
    message: str
    fails: Fails


class Problems:
    """Logs a problem when it begins, changes and ends, however often it is reported."""

    def __init__(self) -> None:
        self._current: dict[Hashable, Problem] = {}

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._current.values())

    def report(self, key: Hashable, message: str, fails: Fails = "readiness") -> None:
        problem = Problem(message, fails)
        if self._current.get(key) != problem:
            self._current[key] = problem
            log.log(logging.WARNING if fails == "nothing" else logging.ERROR, "%s", message)

    def forget(self, key: Hashable) -> None:
        """It was not resolved, but no longer matters."""
        self._current.pop(key, None)

    def clear(self, key: Hashable) -> None:
        if problem := self._current.pop(key, None):
            log.info("resolved: %s", problem.message)
