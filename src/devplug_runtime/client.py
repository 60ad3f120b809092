"""Talks to the Docker target: one JSON line asks, and lines come back until the answer."""

import json
import socket
import time
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:  # typing takes longer to import than all the rest
    from typing import Any

_RESTART = 30.0  # how long a daemon that has answered before may stay away


class Refused(ValueError):
    """The daemon said no, or could not be reached."""


def parse_requests(texts: list[str]) -> dict[str, int]:
    """Each is RESOURCE=COUNT, or several with commas. A bare resource means one."""
    requests: dict[str, int] = {}
    for term in filter(None, (term.strip() for text in texts for term in text.split(","))):
        resource, equals, count = (part.strip() for part in term.partition("="))
        if not resource or (equals and not (count.isdecimal() and len(count) < 7)):
            raise ValueError(
                f"expected RESOURCE=COUNT, such as example.com/gpu=2, not {term!r:.99}"
            )
        if resource in requests:
            raise ValueError(f"{resource!r:.99} is asked for twice; give one count")
        requests[resource] = int(count) if equals else 1
    return {resource: count for resource, count in requests.items() if count}


def ask(
    path: str,
    question: "dict[str, Any]",
    *,
    timeout: float | None = 60.0,
    patience: float = 0.0,
    progress: "Callable[[dict[str, Any]], None] | None" = None,
) -> "dict[str, Any]":
    """Asks again if the daemon restarts, so the question must bear repeating.

    `patience` is how long a daemon that is not there yet is waited for. Raises TimeoutError.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    give_up = time.monotonic() + patience
    while True:
        with socket.socket(socket.AF_UNIX) as connection:
            try:
                connection.connect(path)
            except PermissionError:
                raise Refused(f"no permission to use {path}; join the daemon's --group") from None
            except OSError as error:
                if time.monotonic() >= give_up:
                    cure = "start `devplug serve --target docker`, or give its --socket"
                    why = error.strerror or error
                    raise Refused(f"no daemon answers at {path} ({why}); {cure}") from None
            else:
                if (answer := _exchange(connection, question, deadline, progress)) is not None:
                    return answer
                give_up = time.monotonic() + _RESTART
        if deadline is not None and time.monotonic() > deadline:
            raise TimeoutError("the daemon did not answer in time")
        time.sleep(0.05)


def _exchange(
    connection: socket.socket,
    question: "dict[str, Any]",
    deadline: float | None,
    progress: "Callable[[dict[str, Any]], None] | None",
) -> "dict[str, Any] | None":
    try:
        connection.sendall(json.dumps(question).encode() + b"\n")
        with connection.makefile("rb") as lines:
            while True:
                connection.settimeout(deadline and max(deadline - time.monotonic(), 0.001))
                if not (line := lines.readline()).endswith(b"\n"):
                    return None
                message: dict[str, Any] = json.loads(line)
                if "error" in message:
                    raise Refused(message["error"])
                if "place" not in message:
                    return message
                if progress:
                    progress(message)
    except ConnectionError:
        return None
