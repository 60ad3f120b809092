"""The two ways to tell the kubelet of a socket."""

from collections.abc import Callable
from pathlib import Path

import grpc

from devplug.kubelet.paths import VERSION
from devplug.wire import deviceplugin_pb2 as pb
from devplug.wire import rpc


async def register(kubelet_socket: Path, endpoint: str, resource: str) -> None:
    """The direct route. The kubelet dials back, for up to 10 s, before it answers."""
    request = pb.RegisterRequest(version=VERSION, endpoint=endpoint, resource_name=resource)
    service = pb.DESCRIPTOR.services_by_name["Registration"]
    await rpc.call(kubelet_socket, service, "Register", request, timeout=15)


def watcher_handlers(
    resource: str, accepted: Callable[[], None], refused: Callable[[str], None]
) -> "grpc.GenericRpcHandler":
    """The watcher route: the kubelet finds the socket and asks what it is."""
    from devplug.wire import watcher

    return watcher.handlers("DevicePlugin", resource, VERSION, accepted, refused)
