"""In the guest: what the usual programs say about the hardware.

Tests compare devplug's reading of a snapshot with this, so nothing here follows a sysfs link.
"""

import contextlib
import json
import os
import re
from typing import Any

from ..realnode.failure import Failure
from ..realnode.process import run

Record = dict[str, Any]


def gather() -> Record:
    links = json.loads(run("ip", "-d", "-j", "link"))
    netdevs = _netdevs_by_device([link["ifname"] for link in links])
    nodes = _udev_nodes()
    pci = _pci(netdevs)
    _link_vfs(pci)
    vdpa = json.loads(run("vdpa", "-j", "dev", "show"))["dev"]
    for name, device in vdpa.items():
        device["netdevs"] = netdevs.get(name, [])
        if device["mgmtdev"].startswith("pci/"):
            pci[device["mgmtdev"].removeprefix("pci/")]["netdevs"] += device["netdevs"]
    return {
        "kernel": os.uname().release,
        "pci": list(pci.values()),
        "usb": _usb(nodes),
        "links": links,
        "default_routes": json.loads(run("ip", "-j", "route", "show", "default")),
        "rdma": json.loads(run("rdma", "-j", "link")),
        "vdpa": vdpa,
        "device_nodes": _device_nodes(nodes),
    }


def _records(text: str, field: str) -> list[Record]:
    return [dict(re.findall(field, block, re.M)) for block in text.strip().split("\n\n")]


def _netdevs_by_device(names: list[str]) -> dict[str, list[str]]:
    netdevs: dict[str, list[str]] = {}
    for name in names:
        with contextlib.suppress(Failure):  # loopback has no driver to ask
            for device in re.findall(r"bus-info: (\S+)", run("ethtool", "-i", name)):
                netdevs.setdefault(device, []).append(name)
    return netdevs


def _udev_nodes() -> dict[str, Record]:
    records = _records(run("udevadm", "info", "--export-db"), r"^E: ([^=]+)=(.*)$")
    return {record["DEVNAME"]: record for record in records if "DEVNAME" in record}


def _pci(netdevs: dict[str, list[str]]) -> dict[str, Record]:
    logged = dict(re.findall(r"(\S+): Adding to iommu group (\d+)", run("dmesg")))
    pci = {}
    for record in _records(run("lspci", "-Dvmmnk"), r"^(\w+):\t(.*)$"):
        address, group = record["Slot"], record.get("IOMMUGroup")
        if logged.get(address) != group:
            raise Failure(f"lspci and the kernel's log disagree on the IOMMU group of {address}")
        pci[address] = {
            "address": address,
            "vendor": record["Vendor"],
            "device": record["Device"],
            "class": record["Class"],
            "driver": record.get("Driver"),
            "pf": None,
            "vf_index": None,
            "numa_node": int(record.get("NUMANode", -1)),
            "iommu_group": None if group is None else int(group),
            "netdevs": netdevs.get(address, []),
            "total_vfs": None,
            "num_vfs": None,
        }
    return pci


def _link_vfs(pci: dict[str, Record]) -> None:
    """Compute the VFs' addresses from each PF's SR-IOV capability."""
    capability = r"Total VFs: (\d+), Number of VFs: (\d+).*\s+VF offset: (\d+), stride: (\d+)"
    for block in run("lspci", "-Dvvn").strip().split("\n\n"):
        if found := re.search(capability, block):
            total, count, offset, stride = map(int, found.groups())
            pf = block.split()[0]
            pci[pf].update(total_vfs=total, num_vfs=count)
            _, bus, slot, function = (int(part, 16) for part in re.split("[:.]", pf))
            for index in range(count):
                routing = (bus << 8 | slot << 3 | function) + offset + index * stride
                vf = f"0000:{routing >> 8:02x}:{routing >> 3 & 31:02x}.{routing & 7}"
                pci[vf].update(pf=pf, vf_index=index)


def _usb(nodes: dict[str, Record]) -> list[Record]:
    devices = []
    entry = r"^Bus (\d+) Device (\d+): ID (\w+):(\w+).*?iSerial +\d+([^\n]*)"
    for bus, number, vendor, product, serial in re.findall(entry, run("lsusb", "-v"), re.M | re.S):
        node = f"/dev/bus/usb/{bus}/{number}"
        own = nodes[node]["DEVPATH"]
        # Interfaces are named "1-4:1.0"; devices behind a hub ("1-4.1") have no colon.
        below = [n for n in nodes.values() if re.match(f"{re.escape(own)}/[^/]+:", n["DEVPATH"])]
        devices.append(
            {
                "port": os.path.basename(own),
                "bus": int(bus),
                "device": int(number),
                "vendor": vendor,
                "product": product,
                "serial": serial.strip() or None,
                "device_nodes": [node, *sorted(n["DEVNAME"] for n in below)],
                "symlinks": sorted(link for n in below for link in n.get("DEVLINKS", "").split()),
            }
        )
    return sorted(devices, key=lambda device: (device["bus"], device["device"]))


def _device_nodes(known: dict[str, Record]) -> dict[str, Record]:
    nodes = {}
    listing = run("find", "/dev", "-type", "b,c", "-exec", "stat", "-c", "%n %A %Hr %Lr", "{}", "+")
    for name, mode, major, minor in map(str.split, sorted(listing.splitlines())):
        record = known.get(name, {})  # udev never hears of vhost-vdpa-N, which has no subsystem
        nodes[name] = {
            "type": mode[0],
            "major": int(major),
            "minor": int(minor),
            "subsystem": record.get("SUBSYSTEM"),
            "devpath": record.get("DEVPATH"),
        }
    return nodes
