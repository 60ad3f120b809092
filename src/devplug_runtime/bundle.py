"""Applies an allocation's edits to an OCI bundle's config."""

import os
import stat
from collections.abc import Iterator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def variables(process: "dict[str, Any]") -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in process.get("env") or ())


def set_variables(process: "dict[str, Any]", values: dict[str, str]) -> None:
    process["env"] = [f"{name}={value}" for name, value in (variables(process) | values).items()]


def join_groups(process: "dict[str, Any]", groups: list[int]) -> None:
    if groups:
        user = process.setdefault("user", {})
        user["additionalGids"] = [*dict.fromkeys([*(user.get("additionalGids") or ()), *groups])]


def apply(config: "dict[str, Any]", edits: "dict[str, Any]") -> None:
    set_variables(config["process"], edits["env"])
    config["annotations"] = (config.get("annotations") or {}) | edits["annotations"]
    for mount in edits["mounts"]:
        options = ["rbind", "rprivate", "ro" if mount["read_only"] else "rw"]
        added = {"destination": mount["container_path"], "source": mount["host_path"]}
        config.setdefault("mounts", []).append(added | {"type": "bind", "options": options})
    # A mount hides those made before it below its path.
    config.get("mounts", []).sort(
        key=lambda mount: os.path.normpath(mount["destination"]).count("/")
    )
    linux = config.setdefault("linux", {})
    devices = {device["path"]: device for device in linux.get("devices") or ()}
    rules = linux.setdefault("resources", {}).setdefault("devices", [])
    for node in edits["nodes"]:
        if not (found := list(_device_files(node["host_path"], node["container_path"]))):
            raise ValueError(
                f"{node['host_path']} is not a device node, nor a directory with one (links in it "
                "do not count); name each link, or give the path as a mount"
            )
        for path, facts in found:
            numbers = {
                "type": "c" if stat.S_ISCHR(facts.st_mode) else "b",
                "major": os.major(facts.st_rdev),
                "minor": os.minor(facts.st_rdev),
            }
            owner = {"fileMode": facts.st_mode & 0o777, "uid": facts.st_uid, "gid": facts.st_gid}
            devices[path] = {"path": path} | numbers | owner
            rules.append({"allow": True, "access": node["permissions"]} | numbers)
    linux["devices"] = list(devices.values())


def _device_files(host_path: str, path: str) -> Iterator[tuple[str, os.stat_result]]:
    """As in Docker, a directory stands for the nodes below it."""
    try:
        facts = os.stat(host_path)
    except OSError as error:
        raise ValueError(f"cannot use {host_path} ({error.strerror}); plug it in") from None
    if stat.S_ISCHR(facts.st_mode) or stat.S_ISBLK(facts.st_mode):
        yield path, facts
    elif stat.S_ISDIR(facts.st_mode):
        for name in sorted(os.listdir(host_path)):
            if not os.path.islink(f"{host_path}/{name}"):
                yield from _device_files(f"{host_path}/{name}", f"{path}/{name}")
