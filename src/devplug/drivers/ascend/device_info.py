"""The ConfigMap from which ClusterD and Volcano learn which chips are free and which are bad."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

from devplug.drivers.ascend.catalogue import Catalogue, Part
from devplug.drivers.ascend.chips import A3, A5, A310, Chip
from devplug.drivers.ascend.fault_rules import LINK_DOWN, QUARANTINE
from devplug.drivers.ascend.health import Fault
from devplug.drivers.ascend.schema import PERCENT
from devplug.drivers.ascend.snapshot import Snapshot
from devplug.drivers.go_json import go_json

KEY = "DeviceInfoCfg"

_ABOUT = f"Written by devplug. To release a chip from quarantine, remove it from {QUARANTINE}."


def check_code(device_info: Mapping[str, Any]) -> str:
    return hashlib.sha256(go_json(device_info, sort_keys=True).encode()).hexdigest()


def content(
    now: Snapshot, quarantined: Set[int], recovering: Set[int], when: int
) -> dict[str, str]:
    first = now.catalogue.first
    info = {"DeviceList": _device_list(now, recovering), "UpdateTime": when}
    place = {"SuperPodID": first.super_pod.id, "ServerIndex": first.super_pod.server_index}
    if first.family == A5:
        place["RackID"] = first.super_pod.rack
    return {
        KEY: go_json({"DeviceInfo": info, **place, "CheckCode": check_code(info)}),
        QUARANTINE: _listed(now.catalogue, quarantined),
        "UpgradeFaultReason": "{}",
        "Description": _ABOUT,
    } | ({"SwitchInfoCfg": "{}"} if first.family in (A3, A5) else {})


def update_time(data: Mapping[str, str]) -> int:
    try:
        return int(json.loads(data[KEY])["DeviceInfo"]["UpdateTime"])
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return 0


def in_quarantine(data: Mapping[str, str], catalogue: Catalogue) -> list[int]:
    listed = {name.strip() for name in data.get(QUARANTINE, "").split(",")}
    return [phy for phy, chip in catalogue.chips.items() if catalogue.names.chip(chip) in listed]


def _device_list(now: Snapshot, recovering: Set[int]) -> dict[str, str]:
    catalogue, verdicts = now.catalogue, now.verdicts
    lists: dict[str, list[str]] = {}
    faults: dict[str, list[dict[str, Any]]] = {}
    for phy, chip in catalogue.chips.items():
        key, name, verdict = (
            catalogue.names.resource(chip),
            catalogue.names.chip(chip),
            verdicts[phy],
        )
        lists.setdefault(key, []).extend(map(catalogue.name, _free(chip, now)))
        states = {"Unhealthy": bool(verdict.trouble)}
        if chip.has_network:
            states["NetworkUnhealthy"] = verdict.network_unhealthy
            states |= {"Recovering": phy in recovering, "DPUUnhealthy": False}
        for state, holds in states.items():
            lists.setdefault(f"{key}-{state}", []).extend([name] * holds)
        items = faults.setdefault(f"{key}P" if key == f"huawei.com/{A310}" else key, [])
        if verdict.link_down:
            link = {LINK_DOWN: verdict.link_down}
            items.append(_fault("CardNetworkUnhealthy", name, verdict.link_down.level, link))
        if verdict.level != "NormalNPU":
            items.append(_fault("CardUnhealthy", name, verdict.level, verdict.faults))
    texts = {key: ",".join(sorted(names)) for key, names in lists.items()}
    texts |= {f"{key}-Fault": go_json(items) for key, items in faults.items()}
    return dict(sorted(texts.items()))


def _free(chip: Chip, now: Snapshot) -> Iterator[Part]:
    config, whole = now.catalogue.config, Part(chip.phy)
    if now.verdicts[chip.phy].trouble or chip.vnpus:
        return
    live = [one for one in now.held if now.is_live(one)]
    if config.soft_share:
        quotas = {one.pod: one.quota for one in live if one.quota and whole in one.parts}.values()
        spent = chip.hbm_megabytes and sum(one.megabytes for one in quotas) >= chip.hbm_megabytes
        if sum(one.percent for one in quotas) < PERCENT and not spent:
            yield whole
        return
    taken = {part for one in live for part in one.parts}
    yield from (part for part in now.catalogue.parts(chip) if part not in taken)


def _fault(kind: str, name: str, level: str, faults: Mapping[int, Fault]) -> dict[str, Any]:
    times = {
        f"{code:X}": {"fault_time": int(fault.since * 1000), "fault_level": fault.level}
        for code, fault in faults.items()
    }
    return {
        "fault_type": kind,
        "npu_name": name,
        **dict.fromkeys(("large_model_fault_level", "fault_level", "fault_handling"), level),
        "fault_code": ",".join(times),
        "fault_time_and_level_map": times,
    }


def _listed(catalogue: Catalogue, chips: Iterable[int]) -> str:
    known = (catalogue.chips[phy] for phy in chips if phy in catalogue.chips)
    return ",".join(sorted(map(catalogue.names.chip, known)))
