"""Follows a config file. A bad edit leaves the last good config in force."""

import asyncio
import functools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from devplug.config.document import Document, decode, read_bytes
from devplug.engine.core import Engine
from devplug.engine.tasks import in_thread, woken
from devplug.linux.watch import Watcher
from devplug.model.errors import BadInput
from devplug.plugin import Plugin

log = logging.getLogger("devplug")

_SETTLE = 0.1  # editors save in several steps


class ConfigFile:
    def __init__(self, path: Path, *, strict_json: bool = False) -> None:
        self.path = path
        self._decode = functools.partial(decode, source=str(path), strict_json=strict_json)
        self.good = True
        self._content: bytes | None = read_bytes(path)
        self.document = self._decode(self._content)

    async def follow(self, build: Callable[[Document], Sequence[Plugin]], engine: Engine) -> None:
        if not self.path.is_file():  # a pipe can be read only once
            return
        changed = asyncio.Event()
        watcher = Watcher(changed.set, writes=True)
        try:
            while True:
                # The file itself for a bind mount, and its directory for a ConfigMap's symlinks.
                for path in (self.path, self.path.parent, Path(os.path.realpath(self.path)).parent):
                    watcher.add(path)
                await self._reload(build, engine)
                await woken(changed, 60)
                await asyncio.sleep(_SETTLE)
        finally:
            watcher.close()

    async def _reload(self, build: Callable[[Document], Sequence[Plugin]], engine: Engine) -> None:
        previous, self._content = self._content, None
        try:
            content = self._content = read_bytes(self.path)
            if content == previous:
                return
            engine.load(await in_thread(lambda: build(self._decode(content))))
        except BadInput as error:
            self.good, message = False, f"{error} (the last good config stays)"
            engine.services.problems.report("ConfigInvalid", str(self.path), message, "nothing")
        else:
            self.good = True
            engine.services.problems.clear("ConfigInvalid", str(self.path))
            log.info("reloaded %s", self.path)
