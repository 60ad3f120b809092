"""Whether a pod still has processes, which the kubelet's APIs do not tell."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

_TIERS = "burstable", "besteffort"
_MAX_DEPTH = 2  # of a kubelet's cgroupRoot; kind's is /kubelet
_FOREIGN = re.compile(r"kubepods|\.scope$|\.service$|^(docker|lxc)")


class PodCgroup:
    def __init__(self, root: Path, uid: str) -> None:
        self._top, self._uid = f"{root}/sys/fs/cgroup", uid
        self._counter = ""  # once it has been found

    def in_sight(self) -> bool:
        """Whether the pod's absence means anything."""
        return any(_roots(self._top))

    def exists(self) -> bool:
        """The kubelet makes it right after the pod's admission."""
        if self._counter:
            return os.path.exists(self._counter)
        places = (place for pods in _roots(self._top) for place in _places(pods, self._uid))
        self._counter = next(filter(os.path.exists, (f"{one}/pids.current" for one in places)), "")
        return bool(self._counter)

    def has_processes(self) -> bool:
        """False also where the host's cgroups are out of sight, so False alone proves nothing."""
        try:
            return self.exists() and int(Path(self._counter).read_bytes()) > 0
        except FileNotFoundError:
            return False
        except (OSError, ValueError):  # in doubt, it is still there
            return True


def _places(pods: str, uid: str) -> Iterator[str]:
    if pods.endswith(".slice"):  # the systemd driver
        stem, unit = _stem(pods), f"pod{uid.replace('-', '_')}.slice"
        yield f"{pods}/{stem}-{unit}"
        yield from (f"{pods}/{stem}-{tier}.slice/{stem}-{tier}-{unit}" for tier in _TIERS)
    else:
        yield from (f"{pods}/{tier}/pod{uid}" for tier in (".", *_TIERS))


def _roots(top: str) -> Iterator[str]:
    """Each `kubepods`, the usual ones first. An earlier setting may have left an empty one."""
    level = [top, f"{top}/pids"]  # cgroup v2 and v1
    for depth in range(_MAX_DEPTH + 1):
        for group in level:
            prefix = f"{_stem(group)}-" if depth else ""
            yield from filter(
                os.path.isdir, (f"{group}/kubepods", f"{group}/{prefix}kubepods.slice")
            )
        if depth < _MAX_DEPTH:
            level = [child for group in level for child in _children(group)]


def _children(group: str) -> list[str]:
    """Not what holds pods, or a container or service, whose cgroups may be another kubelet's."""
    if not os.path.exists(f"{group}/cgroup.procs"):  # the directory of v1's hierarchies
        return []
    try:
        with os.scandir(group) as entries:  # most are files, and it tells so without a stat
            return [one.path for one in entries if one.is_dir() and not _FOREIGN.search(one.name)]
    except OSError:
        return []


def _stem(group: str) -> str:
    return os.path.basename(group).removesuffix(".slice")
