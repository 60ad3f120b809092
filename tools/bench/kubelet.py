"""A kubelet that only notes when each device list arrives."""

import contextlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc

from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire import rpc


class Kubelet:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.endpoint = directory
        self._lists: queue.Queue[tuple[float, bytes]] = queue.Queue()
        self._channels: list[grpc.Channel] = []
        directory.mkdir()
        self.start()

    def start(self) -> None:
        for path in self.directory.glob("*.sock"):
            path.unlink(missing_ok=True)
        service = pb.DESCRIPTOR.services_by_name["Registration"]
        handlers = rpc.handlers(service, {"Register": self._register})
        self._server = grpc.server(ThreadPoolExecutor(2), [handlers])
        self._server.add_insecure_port(rpc.address(self.directory / "kubelet.sock"))
        self._server.start()

    def stop(self) -> None:
        self._server.stop(None).wait()
        while self._channels:
            self._channels.pop().close()

    def next_list(self, size: int) -> tuple[float, list[str]]:
        """When a list of this size arrived, and its IDs."""
        while True:
            when, data = self._lists.get(timeout=30)
            devices = pb.ListAndWatchResponse.FromString(data).devices
            if len(devices) == size:
                return when, [device.id for device in devices]

    def _register(self, request: pb.RegisterRequest, _: object) -> pb.Empty:
        self.endpoint = self.directory / request.endpoint
        channel = grpc.insecure_channel(rpc.address(self.endpoint), rpc.CHANNEL_OPTIONS)
        self._channels.append(channel)
        service = pb.DESCRIPTOR.services_by_name["DevicePlugin"]
        rpc.stub(channel, service, "GetDevicePluginOptions")(pb.Empty(), timeout=10)
        threading.Thread(target=self._follow, args=[channel], daemon=True).start()
        return pb.Empty()

    def _follow(self, channel: grpc.Channel) -> None:
        raw: grpc.UnaryStreamMultiCallable[bytes, bytes]
        with contextlib.suppress(grpc.RpcError, ValueError):
            raw = channel.unary_stream("/v1beta1.DevicePlugin/ListAndWatch")
            for data in raw(b""):
                self._lists.put((time.perf_counter(), data))
