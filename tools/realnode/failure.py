"""How realnode reports its own failures, as opposed to the command's."""

import sys
from collections.abc import Callable

FAILED = 125


class Failure(Exception):
    """The node cannot be brought up; the message says why."""


def say(message: object) -> None:
    print(f"realnode: {message}", file=sys.stderr, flush=True)


def exit_status(main: Callable[[], int]) -> int:
    """Call `main`, turning an expected failure into a message and FAILED."""
    try:
        return main()
    except (Failure, OSError) as error:
        say(error)
        return FAILED
