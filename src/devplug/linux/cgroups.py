"""Whether a pod still has processes, which the kubelet's APIs do not tell."""

import os
from collections.abc import Iterator
from pathlib import Path

_TIERS = "burstable", "besteffort"


class PodCgroup:
    def __init__(self, root: Path, uid: str) -> None:
        hierarchies = root / "sys/fs/cgroup", root / "sys/fs/cgroup/pids"  # cgroup v2 and v1
        self._usual = [one / name for one in hierarchies for name in ("kubepods", "kubepods.slice")]
        roots = list(self._usual)
        if not self.in_sight():
            roots += (pods for one in hierarchies for pods in _nested_roots(one))
        self._counters = [place / "pids.current" for pods in roots for place in _places(pods, uid)]

    def in_sight(self) -> bool:
        """Whether the pod's absence means anything. Nested cgroups may be another kubelet's."""
        return any(map(os.path.isdir, self._usual))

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


def _places(pods: Path, uid: str) -> Iterator[Path]:
    if pods.suffix == ".slice":  # the systemd driver
        unit = f"pod{uid.replace('-', '_')}.slice"
        yield pods / f"{pods.stem}-{unit}"
        for tier in _TIERS:
            yield pods / f"{pods.stem}-{tier}.slice" / f"{pods.stem}-{tier}-{unit}"
    else:
        yield from (pods / tier / f"pod{uid}" for tier in ("", *_TIERS))


def _nested_roots(hierarchy: Path) -> list[Path]:
    """Those of kubelets with a cgroupRoot, as in kind."""
    try:
        with os.scandir(hierarchy) as entries:  # most are files, and it tells so without a stat
            groups = [Path(one) for one in entries if one.is_dir()]
    except OSError:
        return []
    return [
        pods
        for group in groups
        for pods in (group / "kubepods", group / f"{group.stem}-kubepods.slice")
        if os.path.exists(pods / "pids.current")
    ]
