"""Which hardware a host path stands for, however it is spelt."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from devplug.linux import sysfs

_MEMORY_DRIVER = 1  # null, zero and their like are no hardware, so two such nodes are not one
_NO_NODES = ("/dev/shm", "/dev/hugepages", "/dev/mqueue")
_MAX_LINKS = 40  # the kernel's own limit


def resolve(root: Path, paths: Iterable[str], plain: set[str]) -> dict[str, tuple[str, ...]]:
    """The other names of each path that has any.

    A node's name is its type and number, and another file's is its real path. A directory in /dev
    also has the names of all that is in it. `plain` collects the directories that are no links,
    which a later call need not look at again.
    """
    found: dict[str, tuple[str, ...]] = {}
    paths = list(paths)
    # Programs are given the path without the root, so what it leads to there counts too.
    for top in {str(root).rstrip("/"), ""}:
        view = _View(top, plain)
        for path in paths:
            if names := {*view.names(path), *found.get(path, ())} - {path}:
                found[path] = tuple(sorted(names))
    return found


def boot_id(root: Path) -> str:
    return sysfs.read(root / "proc/sys/kernel/random/boot_id")


class _View:
    """The file system below one root, out of which no absolute link leads."""

    def __init__(self, root: str, plain: set[str]) -> None:
        self._root, self._plain = root, plain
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
        above = parent if self._root + parent in self._plain else self._directories.get(parent)
        if above is None:
            above, facts = self._follow(parent, links)
            self._directories[parent] = above
            if facts and above == parent:
                self._plain.add(self._root + parent)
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
