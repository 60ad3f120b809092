"""Whether a pod still has processes, which the kubelet's APIs do not tell."""

from collections.abc import Iterator
from pathlib import Path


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
    for hierarchy in (top, top / "pids"):  # cgroup v2 and v1
        cgroupfs, systemd = hierarchy / "kubepods", hierarchy / "kubepods.slice"
        yield cgroupfs / f"pod{uid}"
        yield systemd / f"kubepods-{unit}"
        for tier in ("burstable", "besteffort"):
            yield cgroupfs / tier / f"pod{uid}"
            yield systemd / f"kubepods-{tier}.slice" / f"kubepods-{tier}-{unit}"
