"""The groups that a container joins so that it can open its nodes without being root."""

import logging
import os
from collections.abc import Iterable

from devplug.linux.expansion import expand
from devplug.model.edits import DeviceNode

log = logging.getLogger("devplug")


class NodeGroups:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self._root = os.fspath(root).rstrip("/")
        self._said: set[str] = set()

    def of(self, nodes: Iterable[DeviceNode]) -> list[int]:
        """Never group 0, which would open much more than the device."""
        groups = set()
        for node in expand(self._root, nodes):
            try:
                facts = os.lstat(self._root + node.host_path)
            except OSError as error:
                self._warn(
                    f"cannot read the group of {node.host_path} ({error.strerror}); if devplug "
                    "runs in a pod, mount that path"
                )
                continue
            groups.add(facts.st_gid)
            if why := _obstacle(node, facts):
                self._warn(
                    f"--node-groups does not open {node.host_path}: {why}; give it a group "
                    "other than root and mode 0660, with a udev rule"
                )
        return sorted(groups - {0})

    def _warn(self, message: str) -> None:
        if message not in self._said:  # or a shared device would fill the log
            self._said.add(message)
            log.warning("%s", message)


def _obstacle(node: DeviceNode, facts: os.stat_result) -> str:
    needed = 0o4 * ("r" in node.permissions) | 0o2 * ("w" in node.permissions)
    if not facts.st_gid:
        return "its group is root, and others cannot open it" if needed & ~facts.st_mode else ""
    return f"its group {facts.st_gid} cannot open it" if needed & ~(facts.st_mode >> 3) else ""
