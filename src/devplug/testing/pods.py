"""What the fixtures tell a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from devplug.model.edits import Edits


class Rejected(Exception):
    """The pod or container did not start; the text is what its user would be told."""

    def __init__(self, message: str, reason: str = "UnexpectedAdmissionError") -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Listed:
    """One ID of a plugin's latest list. `numa` is None if no topology was sent."""

    healthy: bool
    numa: Sequence[int] | None = None


@dataclass(eq=False)
class Container:
    name: str
    limits: Mapping[str, int]
    kind: Literal["app", "init", "sidecar"] = "app"
    numa: Sequence[int] | None = None  # its merged hint
    ids: dict[str, list[str]] = field(default_factory=dict)  # by resource
    edits: Edits = field(default_factory=Edits)


@dataclass(eq=False)
class Pod:
    name: str
    uid: str
    containers: Sequence[Container]  # init containers first
    namespace: str = "default"

    @property
    def ids(self) -> list[str]:
        """Every device ID that the pod holds, sorted."""
        return sorted({key for one in self.containers for ids in one.ids.values() for key in ids})

    @property
    def edits(self) -> Edits:
        """What its last container, usually the only one, was given."""
        return self.containers[-1].edits


def check_limits(limits: Mapping[str, int]) -> None:
    if not isinstance(limits, Mapping) or not all(type(n) is int for n in limits.values()):
        raise TypeError(f'expected limits such as {{"example.com/gpu": 1}}, not {limits!r}')
