"""Short-lived child processes."""

import subprocess
from pathlib import Path

from .failure import Failure


def run(*argv: str | Path, cwd: Path | None = None) -> str:
    """Return a program's output, or raise Failure with the end of it."""
    words = [str(word) for word in argv]
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=cwd, check=False
    )
    if done.returncode:
        raise Failure(f"{' '.join(words)} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stdout


def shell_status(returncode: int) -> int:
    """Report death by signal N as 128 + N, as a shell does."""
    return returncode if returncode >= 0 else 128 - returncode
