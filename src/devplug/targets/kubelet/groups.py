"""--node-groups. Allocate's answer has no field for groups, so each travels as a CDI device."""

import dataclasses
import logging
import re
from pathlib import Path

from devplug.kubelet.checkpoint import read_entries
from devplug.linux import cdi
from devplug.linux.node_groups import NodeGroups
from devplug.model.edits import NO_EDITS, Edits
from devplug.model.errors import Refusal
from devplug.targets.kubelet.messages import given_cdi_names

log = logging.getLogger("devplug")

_KIND = "devplug.local/group"
_NAME = re.compile(rf"{re.escape(_KIND)}=g([0-9]{{1,10}})")


class GroupDevices:
    """A group's spec is the same for every pod and daemon, so it is never removed."""

    def __init__(self, root: Path, directory: Path, checkpoint: Path) -> None:
        self._groups, self._directory = NodeGroups(root), directory
        try:
            # A reboot wipes the specs, and the kubelet then uses its answers again unasked.
            for group in _in_checkpoint(checkpoint):
                self._define(group)
        except Refusal as error:
            log.warning("pods that joined a node's group cannot restart: %s", error)

    def add_to(self, edits: Edits) -> Edits:
        """Raises Refusal."""
        names = [self._define(group) for group in self._groups.of(edits.nodes)]
        return dataclasses.replace(edits, cdi=[*edits.cdi, *names]) if names else edits

    def _define(self, group: int) -> str:
        path, name = self._directory / f"devplug-group-{group}.json", f"g{group}"
        try:
            cdi.write_spec(path, _KIND, {name: NO_EDITS}, groups=[group])
        except OSError as error:
            raise Refusal(cdi.unwritable(self._directory, error)) from None
        return f"{_KIND}={name}"


def _in_checkpoint(path: Path) -> set[int]:
    names = (name for entry in read_entries(path) or () for name in given_cdi_names(entry.answer))
    return {int(found[1]) for found in map(_NAME.fullmatch, names) if found}
