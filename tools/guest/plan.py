"""What the host tells the guest once it has booted."""

from dataclasses import dataclass
from pathlib import Path

OUT = Path("/run/out")  # in the guest: the one directory whose files reach the host
ARCHIVE = "snapshot.tar"
TRUTH = "truth.json"


@dataclass(frozen=True)
class Plan:
    """Only JSON types, because it crosses the channel."""

    addresses: dict[str, str]  # each card's PCI address, by id
    vdpa: bool
    command: list[str]  # empty to take a snapshot
    directory: str
    environment: dict[str, str]
