"""The embedded kubelet's connection to one plugin."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from devplug.testing.pods import Listed
from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire import rpc

_SERVICE = pb.DESCRIPTOR.services_by_name["DevicePlugin"]


class Client:
    def __init__(self, path: Path, user_agent: str = "") -> None:
        self.path = path
        options = (*rpc.CHANNEL_OPTIONS, ("grpc.primary_user_agent", user_agent))
        self._channel = grpc.insecure_channel(rpc.address(path), options)
        try:
            self.options = self.call("GetDevicePluginOptions", pb.Empty(), timeout=10)
        except grpc.RpcError:
            self.close()
            raise

    def call(self, method: str, request: Message, timeout: float | None = None) -> Any:
        return rpc.stub(self._channel, _SERVICE, method)(request, timeout=timeout)

    def watch(self, listed: Callable[[dict[str, Listed]], None], ended: Callable[[], None]) -> None:
        def follow() -> None:
            with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: already closed
                for message in self.call("ListAndWatch", pb.Empty()):
                    listed({device.id: _listed(device) for device in message.devices})
            ended()

        threading.Thread(target=follow, daemon=True).start()

    def close(self) -> None:
        self._channel.close()


def _listed(device: pb.Device) -> Listed:
    nodes = tuple(node.id for node in device.topology.nodes)
    return Listed(device.health == "Healthy", nodes if device.HasField("topology") else None)
