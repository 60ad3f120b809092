"""What plugins are served to."""

from collections.abc import Callable
from typing import Any, Protocol

from devplug.engine.holds import Offer
from devplug.ledger.records import Record


class Target(Protocol):
    """What the daemon needs of a target."""

    async def open(self, status: Callable[[], dict[str, Any]]) -> None: ...

    async def close(self) -> None: ...

    def serves(self, resource: str) -> bool: ...

    def offer(self, resource: str) -> Offer:
        """One of the engine's resources, with the target's own reasons to hold devices back."""

    def describe(self, record: Record) -> dict[str, Any]:
        """What `status` should add about an allocation."""

    def queue(self) -> list[dict[str, Any]]: ...
