"""What a plugin finds on a made-up machine, with no daemon."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from devplug.daemon.settings import Settings
from devplug.model.devices import Pool, Skipped
from devplug.model.errors import Refusal
from devplug.plugin import Plugin, check_plugin
from devplug.testing.embedded import survey


@dataclass(frozen=True, kw_only=True)
class Discovered:
    pools: Mapping[str, Pool]  # by resource
    skipped: Sequence[Skipped]


def discover(plugin: Plugin, *, root: str | os.PathLike[str]) -> Discovered:
    """Call `start`, `discover` and `stop`, as `devplug devices` does. Raises RuntimeError."""
    with tempfile.TemporaryDirectory(prefix="devplug-") as state:
        try:
            pools, skipped = survey(check_plugin(plugin), Settings.of(root=root, state_dir=state))
        except Refusal as error:
            raise RuntimeError(str(error)) from error
    return Discovered(pools=pools, skipped=skipped)
