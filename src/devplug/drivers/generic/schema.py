"""The `generic` section: generic-device-plugin's schema, and `all`, `port` and `nodes`."""

import re
from dataclasses import dataclass, field
from typing import Literal

from devplug import ConfigError, DeviceNode, Pool
from devplug.drivers.generic.globs import Glob

DEFAULT_DOMAIN = "devic.es"
MAX_IDS = 70_000  # of 40 characters each, this many fit into one message to the kubelet

_MAX_PATH = 4096


@dataclass(kw_only=True)
class PathRule:
    path: str
    mount_path: str = ""
    type: Literal["Device", "Mount", ""] = "Device"
    permissions: str = "mrw"
    read_only: bool = False
    limit: int = 1
    optional: bool = False
    all: bool = False
    glob: Glob = field(init=False)

    def __post_init__(self) -> None:
        self.path = _path("path", self.path)
        self.mount_path = self.mount_path.strip() and _path("mountPath", self.mount_path)
        self.permissions = _permissions(self.permissions)
        self.limit = _number("limit", self.limit)
        try:
            self.glob = Glob(self.path)
        except ValueError as error:
            raise ConfigError(str(error), path=["path"]) from None
        if self.all and self.mount_path and not self.mount_path.endswith("/"):
            raise ConfigError("with `all`, expected a directory: end it with /", path=["mountPath"])


@dataclass(kw_only=True)
class NodeRule:
    subsystem: Literal["tty", "video", "input", "hidraw", "sound", "block", "media", "usb"]
    mount_path: str = ""
    index: int | None = None
    permissions: str = "rw"
    optional: bool = False

    def __post_init__(self) -> None:
        self.mount_path = self.mount_path.strip() and _path("mountPath", self.mount_path)
        self.permissions = _permissions(self.permissions)
        if self.index is None and self.mount_path and not self.mount_path.endswith("/"):
            self.index = 0  # one path holds one node
        if self.index is not None and self.index < 0:
            raise ConfigError("expected 0 or more", path=["index"])


@dataclass(kw_only=True)
class UsbRule:
    vendor: str
    product: str
    serial: str = ""
    port: str = ""
    nodes: list[NodeRule] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.vendor = _usb_id("vendor", self.vendor)
        self.product = _usb_id("product", self.product)

    def __str__(self) -> str:
        serial = f" serial {self.serial!r}" if self.serial else ""
        port = f" at port {self.port!r}" if self.port else ""
        return f"usb {self.vendor}:{self.product}{serial}{port}"


@dataclass(kw_only=True)
class Group:
    paths: list[PathRule] = field(default_factory=list)
    usb: list[UsbRule] = field(default_factory=list)
    count: int = 1

    def __post_init__(self) -> None:
        self.count = _number("count", self.count)
        if self.paths and self.usb:
            raise ConfigError("expected `paths` or `usb`, not both; make two groups")


@dataclass(kw_only=True)
class Resource:
    name: str
    groups: list[Group] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.name = self.name.strip()
        if not re.fullmatch(r"[a-z0-9][-a-z0-9]{0,61}[a-z0-9]", self.name):
            raise ConfigError(
                "expected 2 to 63 lower-case letters, digits and dashes, with no dash at either "
                f"end, not {self.name!r:.100}",
                path=["name"],
            )


@dataclass(kw_only=True)
class Section:
    devices: list[Resource]
    domain: str = DEFAULT_DOMAIN

    def __post_init__(self) -> None:
        try:
            Pool(f"{self.domain}/name", ())
        except ValueError:
            raise ConfigError(
                "expected a lower-case DNS name outside kubernetes.io, such as example.com, "
                f"not {self.domain!r:.100}",
                path=["domain"],
            ) from None
        if not self.devices:
            raise ConfigError("expected at least one device", path=["devices"])
        names = set()
        for index, resource in enumerate(self.devices):
            if resource.name in names:
                raise ConfigError(
                    f"{resource.name!r} is used twice; put the groups under one device",
                    path=["devices", index, "name"],
                )
            names.add(resource.name)


def _path(key: str, text: str) -> str:
    path = text.strip()
    if not path.startswith("/") or len(path) > _MAX_PATH or not path.isprintable():
        raise ConfigError(f"expected an absolute path, not {text!r:.100}", path=[key])
    return path


def _permissions(text: str) -> str:
    try:
        return DeviceNode("/", permissions=text or "mrw").permissions
    except ValueError:
        message = f"expected letters of 'rwm', not {text!r:.100}"
        raise ConfigError(message, path=["permissions"]) from None


def _number(key: str, value: int) -> int:
    if not 0 <= value <= MAX_IDS:
        raise ConfigError(f"expected a number from 1 to {MAX_IDS:,}, not {value}", path=[key])
    return value or 1


def _usb_id(key: str, text: str) -> str:
    if not (digits := re.fullmatch(r"(?:0x)?([0-9a-f]{1,4})", text.strip().lower())):
        message = f"expected four hex digits, as lsusb shows them, not {text!r:.100}"
        raise ConfigError(message, path=[key])
    return digits[1].zfill(4)
