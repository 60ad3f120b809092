"""Host paths, seen through --root."""

import os
from collections.abc import Callable


def follow(root: str, path: str, visit: Callable[[str], None]) -> str | None:
    """Where a host path leads, under the root; None if nowhere.

    A symlink with an absolute target must not lead out of the root. `visit` is told of each
    directory on the way before it is looked at.
    """
    here = root + path
    for _ in range(40):  # the kernel's own limit
        visit(os.path.dirname(here))
        try:
            target = os.readlink(here)
        except OSError:
            return here if os.path.exists(here) else None
        here = root + target if os.path.isabs(target) else f"{os.path.dirname(here)}/{target}"
    return None
