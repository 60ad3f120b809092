"""Whether a pod still has processes, which the kubelet's APIs do not tell."""

import os
from collections.abc import Iterator
from pathlib import Path

_TIERS = "burstable", "besteffort"


class PodCgroup:
    def __init__(self, root: Path, uid: str) -> None:
        self._counters = [place / "pids.current" for place in _places(root / "sys/fs/cgroup", uid)]

    def in_sight(self) -> bool:
        """Whether the kubelet's cgroups can be seen at all."""
        return any(counter.parent.parent.is_dir() for counter in self._counters)

    def exists(self) -> bool:
        """The kubelet makes it right after the pod's admission."""
        return any(counter.exists() for counter in self._counters)

    def has_processes(self) -> bool:
        """False also where the host's cgroups are out of sight, so False alone proves nothing."""
        for counter in self._counters:
            try:
                processes = int(counter.read_bytes())
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError):  # in doubt, a pod that was seen is still there
                return len(self._counters) == 1
            self._counters = [counter]
            return processes > 0
        return False


def _places(top: Path, uid: str) -> Iterator[Path]:
    unit = f"pod{uid.replace('-', '_')}.slice"
    for pods in _pod_roots(top):
        if pods.suffix == ".slice":  # the systemd driver
            yield pods / f"{pods.stem}-{unit}"
            for tier in _TIERS:
                yield pods / f"{pods.stem}-{tier}.slice" / f"{pods.stem}-{tier}-{unit}"
        else:
            yield from (pods / tier / f"pod{uid}" for tier in ("", *_TIERS))


def _pod_roots(top: Path) -> list[Path]:
    hierarchies = top, top / "pids"  # cgroup v2 and v1
    roots = [one / name for one in hierarchies for name in ("kubepods", "kubepods.slice")]
    if not any(map(os.path.isdir, roots)):  # the kubelet may have a cgroupRoot, as in kind
        for group in (group for one in hierarchies for group in one.glob("*")):
            inner = group / "kubepods", group / f"{group.stem}-kubepods.slice"
            roots += (one for one in inner if os.path.exists(one / "pids.current"))
    return roots
