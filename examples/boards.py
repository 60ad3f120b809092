"""A plugin with settings and state: each pod gets a serial board and a scratch directory.

Run it with: devplug serve --plugin boards:Boards --config boards.yaml
"""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from devplug import (
    Allocation,
    Device,
    DeviceNode,
    Edits,
    Mount,
    Plugin,
    Pool,
    Skipped,
    parse_section,
)


@dataclass
class Settings:
    scratch_dir: str
    reserved: list[str] | None = None


class Boards(Plugin):
    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @classmethod
    def from_config(cls, section: Mapping[str, Any]) -> Self:
        return cls(parse_section(section, Settings))

    def start(self) -> None:
        # After a reboot the kubelet starts pods again without calling allocate.
        for allocation in self.context.allocations():
            self._scratch(allocation).mkdir(parents=True, exist_ok=True)

    def discover(self) -> Iterator[Pool | Skipped]:
        boards = []
        for path in sorted(self.context.root.glob("dev/ttyACM*")):
            if path.name in (self.settings.reserved or ()):
                yield Skipped(path.name, "listed under `reserved`")
            else:
                boards.append(
                    Device(path.name, edits=Edits(nodes=[DeviceNode(f"/dev/{path.name}")]))
                )
        yield Pool("example.com/board", boards)

    def allocate(self, allocation: Allocation) -> Edits:
        scratch = self._scratch(allocation)
        # Remember first, so that release finds it after a crash or a change of settings.
        self.context.remember(allocation, scratch=str(scratch))
        scratch.mkdir(parents=True)
        return allocation.edits.merge(Edits(mounts=[Mount(scratch, container_path="/scratch")]))

    def assigned(self, allocation: Allocation) -> None:
        self._scratch(allocation).mkdir(parents=True, exist_ok=True)
        (self._scratch(allocation) / "owner").write_text(f"{allocation.owner}\n")

    def release(self, allocation: Allocation) -> None:
        if self._scratch(allocation).exists():
            shutil.rmtree(self._scratch(allocation))

    def _scratch(self, allocation: Allocation) -> Path:
        return Path(
            allocation.memo.get("scratch") or Path(self.settings.scratch_dir, allocation.id)
        )
