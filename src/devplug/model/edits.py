"""What a container is given so that it can use a device."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TypeVar

from devplug.model.frozen import mapping, nothing, put, sequence
from devplug.model.joined import Joined, join
from devplug.model.names import check_cdi_name, check_path, check_text

T = TypeVar("T")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, slots=True, init=False)
class DeviceNode:
    """A device file, which appears at `container_path` (by default, its host path)."""

    host_path: str
    container_path: str
    permissions: str

    def __init__(
        self,
        host_path: PathLike,
        *,
        container_path: PathLike | None = None,
        permissions: str = "rw",
    ) -> None:
        _put_paths(self, host_path, container_path)
        if not check_text("permissions", permissions) or permissions.strip("rwm"):
            raise ValueError(f"permissions {permissions!r} must be letters of 'rwm'")
        put(self, "permissions", permissions)


@dataclass(frozen=True, slots=True, init=False)
class Mount:
    """A host file or directory, bound at `container_path` (by default, its host path)."""

    host_path: str
    container_path: str
    read_only: bool

    def __init__(
        self,
        host_path: PathLike,
        *,
        container_path: PathLike | None = None,
        read_only: bool = False,
    ) -> None:
        _put_paths(self, host_path, container_path)
        put(self, "read_only", bool(read_only))


@dataclass(frozen=True, slots=True, init=False)
class Volume:
    """A named Docker volume, made with `driver`. With `remove`, it is deleted at release."""

    name: str
    container_path: str
    driver: str
    read_only: bool
    remove: bool

    def __init__(
        self,
        name: str,
        container_path: PathLike,
        *,
        driver: str = "local",
        read_only: bool = False,
        remove: bool = False,
    ) -> None:
        if not check_text("a volume's name", name):
            raise ValueError("a volume's name must not be empty")
        put(self, "name", name)
        put(self, "container_path", check_path("container_path", container_path))
        put(self, "driver", check_text("a volume's driver", driver))
        put(self, "read_only", bool(read_only))
        put(self, "remove", bool(remove))


@dataclass(frozen=True, slots=True, kw_only=True)
class Edits:
    """Changes to one container. Identical ones collapse, and conflicting ones are an error."""

    nodes: Sequence[DeviceNode] = ()
    mounts: Sequence[Mount] = ()
    env: Mapping[str, str] = field(default_factory=nothing, hash=False)
    annotations: Mapping[str, str] = field(default_factory=nothing, hash=False)
    cdi: Sequence[str] = ()
    volumes: Sequence[Volume] = ()
    runtime: str | None = None

    def __post_init__(self) -> None:
        # Most fields are left empty, and a pool may hold thousands of these values.
        if self.nodes != ():
            put(self, "nodes", _one_per_path(sequence("nodes", self.nodes, DeviceNode)))
        if self.mounts != ():
            put(self, "mounts", _one_per_path(sequence("mounts", self.mounts, Mount)))
        if self.volumes != ():
            put(self, "volumes", _one_per_path(sequence("volumes", self.volumes, Volume)))
            placed: tuple[Mount | Volume, ...] = (*self.mounts, *self.volumes)
            _one_per_path(placed)
        if self.cdi != ():
            names = map(check_cdi_name, sequence("cdi", self.cdi, str))
            put(self, "cdi", tuple(dict.fromkeys(names)))
        put(self, "env", _pairs("env", self.env))
        put(self, "annotations", _pairs("annotations", self.annotations))
        if self.runtime is not None:
            put(self, "runtime", check_text("runtime", self.runtime) or None)

    @property
    def kinds(self) -> frozenset[str]:
        """The names of the fields in use, to compare with `Allocation.accepts`."""
        return frozenset([kind for kind in _KINDS if getattr(self, kind)])

    def merge(self, *others: "Edits") -> "Edits":
        """Combine edits in order. A conflict raises a ValueError that names both sides.

        The `Joined` values of one variable are joined.
        """
        parts = [part for part in (self, *others) if part is not NO_EDITS]
        if len(parts) == 1:
            return parts[0]
        runtimes = _unite("the", (("runtime", part.runtime) for part in parts if part.runtime))
        return Edits(
            nodes=[node for part in parts for node in part.nodes],
            mounts=[mount for part in parts for mount in part.mounts],
            env=_unite_env([pair for part in parts for pair in part.env.items()]),
            annotations=_unite(
                "annotation", (pair for part in parts for pair in part.annotations.items())
            ),
            cdi=[name for part in parts for name in part.cdi],
            volumes=[volume for part in parts for volume in part.volumes],
            runtime=runtimes.get("runtime"),
        )


Placed = TypeVar("Placed", bound=DeviceNode | Mount | Volume)


def _put_paths(value: object, host_path: PathLike, container_path: PathLike | None) -> None:
    host = check_path("host_path", host_path)
    put(value, "host_path", host)
    inside = host if container_path is None else check_path("container_path", container_path)
    put(value, "container_path", inside)


def _unite(what: str, pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    united: dict[str, T] = {}
    for key, value in pairs:
        if (first := united.setdefault(key, value)) != value:
            raise ValueError(f"conflicting edits for {what} {key}: {first!r} and {value!r}")
    return united


def _unite_env(pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    items: dict[str, list[Joined]] = {}
    for name, value in pairs:
        if isinstance(value, Joined):
            items.setdefault(name, []).append(value)
            if (first := items[name][0]).separator != value.separator:
                raise ValueError(
                    f"conflicting edits for env {name}: {first!r} and {value!r}; use one separator"
                )
    if not items:
        return _unite("env", pairs)
    joined = {name: join(values, values[0].separator) for name, values in items.items()}
    whole = ((name, joined[name] if isinstance(value, Joined) else value) for name, value in pairs)
    # A plain value fixes the variable, so an equal one stays plain, whichever came first.
    return _unite("env", whole) | {key: one for key, one in pairs if not isinstance(one, Joined)}


def _one_per_path(items: tuple[Placed, ...]) -> tuple[Placed, ...]:
    if len(items) < 2:
        return items
    return tuple(_unite("container path", ((item.container_path, item) for item in items)).values())


def _pairs(what: str, pairs: Mapping[str, str]) -> Mapping[str, str]:
    pairs = mapping(what, pairs)
    for key, value in pairs.items():
        if not check_text(f"a name in {what}", key) or "=" in key:
            raise ValueError(f"{what} name {key!r} must not be empty or contain '='")
        check_text(f"{what}[{key!r}]", value)
    return pairs


_KINDS = tuple(entry.name for entry in fields(Edits))
NO_EDITS = Edits()
