"""What the embedded kubelet tells a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from devplug.model.edits import Edits


class Rejected(Exception):
    """The kubelet did not admit the pod; the text is what its status would say."""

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
