"""What is wrong right now, for the log, `devplug status` and the probes."""

import logging
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

log = logging.getLogger("devplug")

Fails = Literal["liveness", "readiness", "nothing"]


class Problem(NamedTuple):
    reason: str  # a code, such as NotRegistered
    subject: str  # a resource, plugin, allocation or path
    message: str
    fails: Fails


class Problems:
    """Logs a problem when it begins, changes and ends, however often it is reported."""

    def __init__(self) -> None:
        self._current: dict[tuple[str, str], Problem] = {}

    def __iter__(self) -> Iterator[Problem]:
        return iter(self._current.values())

    def report(self, reason: str, subject: str, message: str, fails: Fails = "readiness") -> None:
        """An empty message ends the problem."""
        if not message:
            self.clear(reason, subject)
        elif self._current.get((reason, subject)) != (reason, subject, message, fails):
            self._current[reason, subject] = Problem(reason, subject, message, fails)
            log.log(logging.WARNING if fails == "nothing" else logging.ERROR, "%s", message)

    def replace(self, reason: str, messages: Mapping[str, str], fails: Fails = "readiness") -> None:
        """Report exactly these for the reason, by subject."""
        earlier = {subject: "" for code, subject in self._current if code == reason}
        for subject, message in {**earlier, **messages}.items():
            self.report(reason, subject, message, fails)

    def forget(self, reason: str, subject: str) -> None:
        """It was not resolved, but no longer matters."""
        self._current.pop((reason, subject), None)

    def clear(self, reason: str, subject: str) -> None:
        if problem := self._current.pop((reason, subject), None):
            log.info("resolved: %s", problem.message)
