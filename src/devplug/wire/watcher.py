"""Answers the kubelet's plugin watcher, which finds a socket and asks what it is."""

from collections.abc import Callable

import grpc

from devplug.wire import registration_pb2 as pb
from devplug.wire import rpc


def handlers(
    kind: str, name: str, version: str, accepted: Callable[[], None], refused: Callable[[str], None]
) -> "grpc.GenericRpcHandler":
    async def info(*_: object) -> pb.PluginInfo:
        # With no endpoint the kubelet uses this socket, whatever its path is on the host.
        return pb.PluginInfo(type=kind, name=name, supported_versions=[version])

    async def notify(status: pb.RegistrationStatus, _: object) -> pb.RegistrationStatusResponse:
        if status.plugin_registered:
            accepted()
        else:
            refused(f"the kubelet answers: {status.error}")
        return pb.RegistrationStatusResponse()

    service = pb.DESCRIPTOR.services_by_name["Registration"]
    return rpc.handlers(service, {"GetInfo": info, "NotifyRegistrationStatus": notify})
