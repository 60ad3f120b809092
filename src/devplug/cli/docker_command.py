"""Adds an allocation's edits to a `docker run` command line, which stays a list of arguments."""

import csv
import io
import os
from collections.abc import Iterator, Sequence
from typing import Any

from devplug.model.errors import BadInput, Refusal
from devplug_runtime import LABEL

# Every other flag takes a value. Knowing which is how the image's name is found.
_SWITCHES = frozenset(
    [
        "debug",
        "tls",
        "tlsverify",
        "version",
        "help",
        "detach",
        "interactive",
        "tty",
        "publish-all",
        "quiet",
        "rm",
        "init",
        "privileged",
        "read-only",
        "no-healthcheck",
        "oom-kill-disable",
        "sig-proxy",
        "disable-content-trust",
        "use-api-socket",
    ]
)
_SHORT_SWITCHES = "DditPq"


class DockerCommand:
    def __init__(self, words: Sequence[str], verb: int) -> None:
        self._words, self._verb = list(words), verb
        self._engine_flags = dict(_flags(words, 1)[0])
        flags, self._image = _flags(words, verb + 1)
        self._flags = dict(flags)
        if self._image >= len(words):
            raise BadInput(f"{' '.join(words[: verb + 1])} names no image")

    @classmethod
    def recognise(cls, words: Sequence[str]) -> "DockerCommand | None":
        if os.path.basename(words[0]) != "docker":
            return None
        verb = _flags(words, 1)[1]
        verb += words[verb : verb + 1] == ["container"]
        return cls(words, verb) if words[verb : verb + 1] in (["run"], ["create"]) else None

    def with_edits(
        self, allocation: str, edits: dict[str, Any], engine: str, groups: Sequence[int] = ()
    ) -> list[str]:
        """The flags go last, just before the image, so that they win over the user's."""
        runtime, own = edits["runtime"], self._flags.get("runtime")
        if runtime and own and own != runtime:
            raise Refusal(f"the devices need --runtime {runtime}, not {own}; leave that flag out")
        # An image's own DEVPLUG_REQUEST must not make the runtime allocate a second time.
        added = [f"--label={LABEL}={allocation}", "--env=DEVPLUG_REQUEST=", *_as_flags(edits)]
        added += (f"--group-add={group}" for group in groups)
        added = [os.fsdecode(flag.encode()) for flag in added]  # Docker reads UTF-8 in any locale
        words, at = self._words, self._image - (self._words[self._image - 1] == "--")
        return [words[0], *self._host(engine), *words[1:at], *added, *words[at:]]

    def _host(self, engine: str) -> list[str]:
        """A container on another engine would be out of the daemon's sight."""
        flags = self._engine_flags
        if flags.get("context", flags.get("c", "default")) != "default":
            raise Refusal(f"devplug watches only the Docker at {engine}; leave --context out")
        given = flags.get("host") or flags.get("H") or os.environ.get("DOCKER_HOST")
        if given and os.path.realpath(given.removeprefix("unix://")) != os.path.realpath(engine):
            raise Refusal(f"devplug watches only the Docker at {engine}, not {given}")
        return [] if flags.keys() & {"host", "H", "context", "c"} else [f"--host=unix://{engine}"]


def _flags(words: Sequence[str], at: int) -> tuple[list[tuple[str, str]], int]:
    """The flags with values from `at` on, and where the first other word stands."""
    found = []
    while at < len(words) and (word := words[at]).startswith("-"):
        at += 1
        if word == "--":
            break
        if word.startswith("--"):
            name, joined, value = word[2:].partition("=")
            if name in _SWITCHES:
                continue
        else:
            rest = word[1:].lstrip(_SHORT_SWITCHES)
            name, joined, value = rest[:1], rest[1:], rest[1:].removeprefix("=")
            if name in ("", "="):
                continue
        if not joined:
            value, at = "".join(words[at : at + 1]), at + 1
        found.append((name, value))
    return found, at


def _as_flags(edits: dict[str, Any]) -> Iterator[str]:
    if edits["runtime"]:
        yield f"--runtime={edits['runtime']}"
    for number, node in enumerate(edits["nodes"]):
        yield from _node(node, f"/dev/.devplug/{number}")
    yield from (f"--device={name}" for name in edits["cdi"])
    for mount in edits["mounts"]:
        yield _mount(mount, "type=bind", f"source={mount['host_path']}")
    for volume in edits["volumes"]:
        yield _mount(
            volume, "type=volume", f"source={volume['name']}", f"volume-driver={volume['driver']}"
        )
    yield from (f"--env={name}={value}" for name, value in edits["env"].items())
    yield from (f"--annotation={name}={value}" for name, value in edits["annotations"].items())


def _node(node: dict[str, Any], spare_path: str) -> Iterator[str]:
    """--device is split at colons, and has no way to quote one."""
    host, inside = node["host_path"], node["container_path"]
    if ":" in host:  # the daemon sends a link in its place
        raise Refusal(
            f"Docker's --device cannot take the colon in {host}; upgrade and restart the daemon"
        )
    if ":" in inside:
        # The mount gives the name, and --device the right to open it. Read-only, so that the
        # container cannot change the host's file; that does not stop writes to a device.
        yield _mount(node | {"read_only": True}, "type=bind", f"source={host}")
        inside = spare_path
    yield f"--device={host}:{inside}:{''.join(dict.fromkeys(node['permissions']))}"


def _mount(edit: dict[str, Any], *fields: str) -> str:
    """--mount is read as a line of CSV, so quoting keeps a comma from starting a field."""
    line = io.StringIO()
    row = [*fields, f"target={edit['container_path']}", *["readonly"] * edit["read_only"]]
    if changed := next((field for field in row if "\r\n" in field), None):
        raise Refusal(f"Docker's --mount would drop the carriage return in {changed!r}; rename it")
    csv.writer(line).writerow(row)
    return "--mount=" + line.getvalue().removesuffix("\r\n")
