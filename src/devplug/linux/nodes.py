"""Which hardware a host path stands for, however it is spelt."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from devplug.linux import sysfs

_MEMORY_DRIVER = 1  # null, zero and their like are no hardware, so two such nodes are not one
_NO_NODES = ("/dev/shm", "/dev/hugepages", "/dev/mqueue")
_MAX_LINKS = 40  # the kernel's own limit


def resolve(root: Path, paths: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """The other names of each path that has any.

    A node's name is its type and number, and another file's is its real path. A directory in /dev
    also has the names of all that is in it.
    """
    # Programs are given the path without the root, so what it leads to there counts too.
    views = [_View(top) for top in {str(root).rstrip("/"), ""}]
    found: dict[str, tuple[str, ...]] = {}
    for path in paths:
        for view in views:
            for name in view.names(path):
                if name != path:
                    found[path] = (*found.get(path, ()), name)
    return {path: tuple(sorted({*names})) for path, names in found.items()}


def boot_id(root: Path) -> str:
    return sysfs.read(root / "proc/sys/kernel/random/boot_id")


class _View:
    """The file system below one root, out of which no absolute link leads."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._directories = {"": ""}

    def names(self, path: str) -> Iterator[str]:
        real, facts = self._follow(path, _MAX_LINKS)
        mode = facts.st_mode if facts else 0
        if facts and stat.S_ISBLK(mode):
            yield f"/dev/block/{os.major(facts.st_rdev)}:{os.minor(facts.st_rdev)}"
        elif facts and stat.S_ISCHR(mode) and os.major(facts.st_rdev) != _MEMORY_DRIVER:
            yield f"/dev/char/{os.major(facts.st_rdev)}:{os.minor(facts.st_rdev)}"
        yield real or "/"
        if stat.S_ISDIR(mode) and real.startswith("/dev/") and not real.startswith(_NO_NODES):
            for name in sysfs.names(self._root + real):
                if not os.path.islink(f"{self._root}{real}/{name}"):
                    yield from self.names(f"{real}/{name}")

    def _follow(self, path: str, links: int) -> tuple[str, os.stat_result | None]:
        parent, _, name = path.rpartition("/")
        if parent not in self._directories:
            self._directories[parent] = self._follow(parent, links)[0]
        above = self._directories[parent]
        if name in ("", ".", ".."):
            real = above.rpartition("/")[0] if name == ".." else above
        else:
            real = f"{above}/{name}"
        try:
            facts = os.lstat(self._root + real)
            if not (stat.S_ISLNK(facts.st_mode) and links):
                return real, facts
            target = os.readlink(self._root + real)
        except OSError:
            return real, None
        return self._follow(os.path.join(f"{above}/", target), links - 1)
