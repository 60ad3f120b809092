"""The `sriov` section: upstream's config file, and the keys that devplug adds."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from devplug import ConfigError, Pool
from devplug.drivers.sriov import ranges

DEFAULT_PREFIX = "intel.com"


@dataclass(kw_only=True)
class Selector:
    vendors: list[str] = field(default_factory=list)
    devices: list[str] = field(default_factory=list)
    drivers: list[str] = field(default_factory=list)
    pci_addresses: list[str] = field(default_factory=list)
    acpi_indexes: list[str] = field(default_factory=list)
    pf_names: list[str] = field(default_factory=list)
    root_devices: list[str] = field(default_factory=list)
    link_types: list[str] = field(default_factory=list)
    ddp_profiles: list[str] = field(default_factory=list)
    p_keys: list[str] = field(default_factory=list)
    aux_types: list[str] = field(default_factory=list)
    is_rdma: bool = False
    vdpa_type: str = ""
    need_vhost_net: bool = False

    @cached_property
    def pf_entries(self) -> dict[str, list[ranges.PfEntry]]:
        lists = {"pfNames": self.pf_names, "rootDevices": self.root_devices}
        return {key: list(map(ranges.parse, texts)) for key, texts in lists.items()}


_COMMON = {"vendors", "devices", "drivers"}
_NETWORK = _COMMON | {"pfnames", "rootdevices", "linktypes", "isrdma", "needvhostnet"}
SELECTOR_KEYS = {
    "netDevice": _NETWORK | {"pciaddresses", "acpiindexes", "ddpprofiles", "pkeys", "vdpatype"},
    "accelerator": _COMMON | {"pciaddresses"},
    "auxNetDevice": _NETWORK | {"auxtypes"},
}
_CDI_CLASSES = {"netDevice": "net-pci", "accelerator": "net-accel", "auxNetDevice": "net-sf"}


@dataclass(kw_only=True, eq=False)
class PoolConfig:
    resource_name: str
    resource_prefix: str = ""
    device_type: Literal["netDevice", "accelerator", "auxNetDevice", ""] = "netDevice"
    exclude_topology: bool = False
    selectors: Any = None  # as written; `rules` has them checked
    additional_info: dict[str, dict[str, str]] | None = None
    allocation_policy: Literal["packed", "spread", "balanced", ""] = ""
    pci_classes: list[str] = field(default_factory=list)
    check_health_on_pf: bool = True
    check_health_on_device_exist: bool = True
    exclude_default_route: bool = False
    unite_ranges: bool = False
    ddp_from_devlink: bool = False
    rules: list[Selector] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.device_type = self.device_type or "netDevice"
        if not re.fullmatch(r"[A-Za-z0-9]([-\w]{0,61}[A-Za-z0-9])?", self.resource_name, re.ASCII):
            raise ConfigError(
                "expected up to 63 letters, digits, '_' and '-', alphanumeric at both ends, not "
                f"{self.resource_name!r:.100}",
                path=["resourceName"],
            )
        if self.resource_prefix:
            _check_prefix(self.resource_prefix)
        self.pci_classes = [text.lower().removeprefix("0x") for text in self.pci_classes]
        for index, text in enumerate(self.pci_classes):
            if not re.fullmatch(r"([0-9a-f]{2}){1,2}", text):
                message = f"expected 2 or 4 hex digits, as `lspci -n` shows, not {text!r:.100}"
                raise ConfigError(message, path=["pciClasses", index])

    @property
    def resource(self) -> str:
        return f"{self.resource_prefix}/{self.resource_name}"

    @property
    def classes(self) -> tuple[str, ...]:
        return tuple(self.pci_classes) or ("12" if self.device_type == "accelerator" else "02",)

    @property
    def cdi_kind(self) -> str:
        return f"{self.resource_prefix}/{_CDI_CLASSES[self.device_type]}"


@dataclass(kw_only=True)
class Section:
    resource_list: list[PoolConfig]
    resource_prefix: str = DEFAULT_PREFIX
    use_cdi: bool = False
    cdi_dir: str = "/var/run/cdi"
    device_info_dir: str = "/var/run/k8s.cni.cncf.io/devinfo/dp"
    dropped: dict[str, str] = field(init=False, default_factory=dict)  # why, by resource

    def __post_init__(self) -> None:
        _check_prefix(self.resource_prefix)
        for key, path in (("cdiDir", self.cdi_dir), ("deviceInfoDir", self.device_info_dir)):
            if not path.startswith("/") or not path.isprintable():
                raise ConfigError(f"expected an absolute path, not {path!r:.100}", path=[key])
        resources = set()
        for index, pool in enumerate(self.resource_list):
            pool.resource_prefix = pool.resource_prefix or self.resource_prefix
            if pool.resource in resources:
                raise ConfigError(
                    f"{pool.resource} is used twice; list both selectors in one pool",
                    path=["resourceList", index, "resourceName"],
                )
            resources.add(pool.resource)


def _check_prefix(prefix: str) -> None:
    try:
        Pool(f"{prefix}/name", ())
    except ValueError:
        message = f"expected a lower-case DNS name outside kubernetes.io, not {prefix!r:.100}"
        raise ConfigError(message, path=["resourcePrefix"]) from None
