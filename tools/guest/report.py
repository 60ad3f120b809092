"""The tool's own messages, as opposed to the command's output."""

import sys


def say(message: object) -> None:
    print(f"guest: {message}", file=sys.stderr, flush=True)
