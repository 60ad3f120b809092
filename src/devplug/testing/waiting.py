"""Tests wait for conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait(condition: Callable[[], T], timeout: float = 10.0) -> T:
    """The condition's first true value. Raises TimeoutError."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"the condition did not come true within {timeout:g} s")
        time.sleep(0.002)
    return result
