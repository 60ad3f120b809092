"""One CDI device for each allocation, since containers get nothing else from DRA."""

import dataclasses
from pathlib import Path

from devplug.linux import cdi
from devplug.model.edits import Edits
from devplug.model.errors import Refusal

ACCEPTS = cdi.CARRIES | {"cdi"}

_KIND = "devplug.local/claim"


class Specs:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def write(self, allocation: str, edits: Edits) -> list[str]:
        """The CDI names that give a container these edits."""
        own = {f"a{allocation}": dataclasses.replace(edits, cdi=())}
        try:
            names = cdi.write_spec(self._path(allocation), _KIND, own)
        except OSError as error:
            raise Refusal(
                f"cannot write in {self._directory} ({error.strerror}); mount it writable, "
                "or set --cdi-dir"
            ) from None
        return [*edits.cdi, *(f"{_KIND}={name}" for name in names)]

    def remove(self, allocation: str) -> None:
        self._path(allocation).unlink(missing_ok=True)

    def _path(self, allocation: str) -> Path:
        return self._directory / f"devplug-claim-{allocation}.json"
