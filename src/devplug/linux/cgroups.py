"""Whether a pod still has processes, which the kubelet's APIs do not tell."""

from collections.abc import Iterator
from pathlib import Path


def pod_is_running(root: Path, uid: str) -> bool:
    """False also where the host's cgroups are out of sight, so False alone proves nothing."""
    for directory in _places(root / "sys/fs/cgroup", uid):
        try:
            return int((directory / "pids.current").read_bytes()) > 0
        except (OSError, ValueError):
            continue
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
