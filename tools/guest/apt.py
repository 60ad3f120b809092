"""apt with a state of its own, on the mirror that the system already uses."""

import re
from pathlib import Path

from ..realnode.failure import Failure
from ..realnode.process import run

SUITE = "bookworm"
BACKPORTS = f"{SUITE}-backports"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Apt:
    def __init__(self, state: Path) -> None:
        uris = run("apt-get", "update", "--print-uris")
        mirror = re.search(rf"^'(\S+)/dists/{SUITE}/InRelease'", uris, re.MULTILINE)
        if not mirror:
            raise Failure(f"apt has no mirror of Debian 12 ({SUITE}) configured")
        self._archives = state / "cache/archives"
        for directory in (state / "lists/partial", state / "parts", self._archives / "partial"):
            directory.mkdir(parents=True)
        sources = (f"deb [signed-by={KEYRING}] {mirror[1]} {s} main\n" for s in (SUITE, BACKPORTS))
        (state / "sources.list").write_text("".join(sources))
        self._private = [
            f"-oDir::Etc::SourceList={state}/sources.list",
            f"-oDir::Etc::SourceParts={state}/parts",
            f"-oDir::State::Lists={state}/lists",
            f"-oDir::Cache={state}/cache",
            "-oDebug::NoLocking=true",  # nothing is installed, so dpkg's lock is not needed
        ]
        run("apt-get", *self._private, "update")

    def dependencies(self, package: str) -> list[str]:
        return re.findall(r"Depends: (\S+)", run("apt-cache", *self._private, "depends", package))

    def unpack(self, packages: list[str], target: Path, *, with_libraries: bool = False) -> None:
        """No maintainer script runs. `with_libraries` adds the dependencies the system lacks."""
        if with_libraries:
            flags = ("--download-only", "--yes", "--no-install-recommends")
            run("apt-get", *self._private, "install", *flags, *packages)
        # Unlike `install`, this also fetches what the system already has.
        run("apt-get", *self._private, "download", *packages, cwd=self._archives)
        target.mkdir(parents=True, exist_ok=True)
        # `dpkg -x` would replace the links of a merged /usr with directories.
        script = 'dpkg --fsys-tarfile "$0" | tar -x --keep-directory-symlink'
        for package in list(self._archives.glob("*.deb")):
            run("bash", "-o", "pipefail", "-c", script, package, cwd=target)
            package.unlink()
