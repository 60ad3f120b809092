"""What the process outside the namespaces tells the one inside."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from .cgroups import Hierarchy
from .options import Options


@dataclass(frozen=True)
class Plan:
    options: Options
    logs: Path
    hierarchies: list[Hierarchy]

    def to_json(self) -> str:
        return json.dumps(asdict(self) | {"logs": str(self.logs)})

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        hierarchies = [Hierarchy(*entry) for entry in fields["hierarchies"]]
        return cls(Options(**fields["options"]), Path(fields["logs"]), hierarchies)
