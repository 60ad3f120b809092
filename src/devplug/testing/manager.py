"""The kubelet's device manager, with the faults that a plugin has to survive.

As in 1.34: a stream's end drops whichever client now has that resource; devices of finished
pods are reclaimed lazily; and reclaiming forgets devices that are being allocated.
"""

import base64
import json
import threading
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

from devplug.testing.client import Client
from devplug.testing.generations import Generation
from devplug.testing.pods import Listed, Pod


class Grant(NamedTuple):
    pod: str
    container: str
    resource: str
    ids: list[str]
    answer: bytes  # the serialised ContainerAllocateResponse


class Manager:
    def __init__(self, checkpoint: Path, generation: Generation) -> None:
        self.generation = generation
        self.lock = threading.RLock()
        self.clients: dict[str, Client] = {}
        self.devices: dict[str, dict[str, Listed]] = {}
        self.pods: dict[str, Pod] = {}  # the active ones
        self.finished: dict[str, Pod] = {}  # but not deleted
        self.last_admitted = ""
        self.pods_known = True  # False until a restarted kubelet has heard from the API server
        self.grants: list[Grant] = []
        self.in_use: defaultdict[str, set[str]] = defaultdict(set)
        self.registrations: Counter[str] = Counter()
        self.lists: Counter[str] = Counter()
        self._checkpoint = checkpoint
        self._connected: dict[Client, str] = {}  # with its resource, oldest first

    def connect(self, resource: str, client: Client) -> None:
        def listed(devices: dict[str, Listed]) -> None:
            with self.lock:
                if client in self._connected:
                    self.devices[resource] = devices
                    self.lists[resource] += 1
                    self.write_checkpoint()

        def ended() -> None:
            with self.lock:
                if client in self._connected:
                    self.disconnect(resource, client.path)
                    self._connected.pop(client, None)
            client.close()

        with self.lock:
            if self.generation.keys_by_socket and self._at(resource, client.path):
                client.close()
                raise ValueError(f"device plugin already connected: {client.path}")
            self.clients[resource], self._connected[client] = client, resource
            self.registrations[resource] += 1
        client.watch(listed, ended)

    def disconnect(self, resource: str, path: Path | None = None) -> None:
        with self.lock:
            by_socket = self.generation.keys_by_socket
            current = self.clients.pop(resource, None)
            if client := self._at(resource, path) if by_socket and path else current:
                self._connected.pop(client, None)
                client.close()
            others = [one for one, served in self._connected.items() if served == resource]
            if by_socket and others:
                self.clients[resource] = others[-1]
            elif resource in self.devices:
                listed = self.devices[resource].items()
                self.devices[resource] = {key: Listed(False, one.numa) for key, one in listed}

    def forget_plugins(self) -> None:
        with self.lock:
            for client in self._connected:
                client.close()
            self._connected, self.clients, self.devices = {}, {}, {}

    def healthy(self, resource: str) -> set[str]:
        return {key for key, one in self.devices.get(resource, {}).items() if one.healthy}

    def reclaim(self) -> None:
        with self.lock:
            kept = {*self.pods, self.last_admitted * self.generation.keeps_last_admitted}
            active = [grant for grant in self.grants if grant.pod in kept]
            if self.pods_known and active != self.grants:
                self.grants = active
                self.recount()

    def recount(self) -> None:
        with self.lock:
            self.in_use.clear()
            for grant in self.grants:
                self.in_use[grant.resource].update(grant.ids)

    def write_checkpoint(self) -> None:
        with self.lock:
            entries = [
                {
                    "PodUID": grant.pod,
                    "ContainerName": grant.container,
                    "ResourceName": grant.resource,
                    "DeviceIDs": self._by_node(grant),
                    "AllocResp": base64.b64encode(grant.answer).decode(),
                }
                for grant in self.grants
            ]
            registered = {resource: sorted(self.healthy(resource)) for resource in self.devices}
            data = {"PodDeviceEntries": entries or None, "RegisteredDevices": registered}
            staged = self._checkpoint.with_name(".checkpoint")
            staged.write_text(json.dumps({"Data": data, "Checksum": 0}))
            staged.replace(self._checkpoint)

    def _at(self, resource: str, path: Path) -> Client | None:
        pairs = self._connected.items()
        return next((one for one, served in pairs if (served, one.path) == (resource, path)), None)

    def _by_node(self, grant: Grant) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for key in grant.ids:
            listed = self.devices.get(grant.resource, {}).get(key)
            for node in (listed and listed.numa) or [-1]:
                found.setdefault(node, []).append(key)
        return found
