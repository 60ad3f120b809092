"""The entry point of `python -m tools.guest`."""

import signal
import sys

from ..realnode.failure import FAILED, Failure
from . import options, outside
from .report import say


def main() -> int:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))  # runs the clean-up
    try:
        return outside.main(options.parse())
    except (Failure, OSError) as error:
        say(error)
        return FAILED


if __name__ == "__main__":
    sys.exit(main())
