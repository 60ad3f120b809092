"""What the engine is given: its target, and the machine."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import Any, NamedTuple, Protocol

from devplug.engine.holds import Hold
from devplug.ledger.records import Record
from devplug.model.footprint import Footprint, Resolved


class Use(NamedTuple):
    """Hardware that is in use with no allocation of this daemon."""

    who: Record | Footprint
    reason: str
    # Asked only while the use holds a device back, and then again and again.
    lasts: Callable[[], bool] | None = None


class Target:
    """Translates a protocol, and judges when an owner is gone."""

    keeps_count = False  # it remembers which IDs are taken, so a plugin may do without a ledger
    shares_nodes = False  # a node that two resources offer at once may go out under both

    async def open(self, status: Callable[[], dict[str, Any]]) -> None:
        """Start to serve."""

    async def close(self) -> None:
        """Take no more calls, and let those in flight finish."""

    def review(self) -> None:
        """Adopt and end what the evidence at hand calls for. The offers are made after it."""

    def changed(self) -> None:
        """The offers or the leases may have changed."""

    def renew(self) -> None:
        """Register everything again."""

    def serves(self, resource: str) -> bool:
        raise NotImplementedError

    def doubt(self) -> Hold | None:
        """Why no device can be known to be free."""
        return None

    def uses(self) -> Iterable[Use]:
        return ()

    def in_use(self, running: bool) -> Mapping[str, Set[str]] | None:
        """`Context.in_use`, for any thread. None if the ledger knows it."""
        return None

    def describe(self, record: Record) -> dict[str, Any]:
        """What `status` should add about an allocation."""
        return {}

    def queue(self) -> list[dict[str, Any]]:
        return []


class Machine(Protocol):
    """Its device nodes, and the other daemons on it."""

    boot: str
    has_rivals: bool  # daemons of other targets have been here

    def close(self) -> None: ...

    def resolve(self, paths: Iterable[str], *, quick: bool = False) -> Resolved:
        """With `quick`, a directory that was no link the last time is taken to be none."""

    def exclusions(self, offered: Collection[str], held: Collection[str]) -> Mapping[str, str]:
        """Why some of the offered resources must not be given out here."""

    def uses(self) -> Iterable[Use]:
        """As last read."""

    def look(self) -> None:
        """Read the other daemons' uses again."""
