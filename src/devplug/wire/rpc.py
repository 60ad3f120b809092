"""gRPC over unix sockets. Messages are bytes, or of the classes made from the .proto files."""

import asyncio
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

# gRPC logs to stderr in a format of its own; its errors reach devplug as exceptions anyway.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import grpc

if TYPE_CHECKING:
    from google.protobuf.descriptor import ServiceDescriptor
    from google.protobuf.message import Message

MAX_MESSAGE = 4 * 1024 * 1024  # what the kubelet receives

CHANNEL_OPTIONS = (
    ("grpc.default_authority", "localhost"),  # some kubelets refuse the encoded path
    ("grpc.use_local_subchannel_pool", 1),  # no back-off inherited from an earlier channel
    ("grpc.enable_http_proxy", 0),
)


def address(path: Path) -> str:
    return "unix:" + quote(os.fsencode(path.absolute()))


def byte_handlers(
    service: str, methods: Mapping[str, Callable[..., Any]], streaming: str = ""
) -> "grpc.GenericRpcHandler":
    """The method named `streaming` writes its answers to its call."""
    unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
    table: dict[str, Any] = {
        name: stream(one) if name == streaming else unary(one) for name, one in methods.items()
    }
    return grpc.method_handlers_generic_handler(service, table)


def handlers(
    service: "ServiceDescriptor", methods: Mapping[str, Callable[..., Any]]
) -> "grpc.GenericRpcHandler":
    """A method answers with a message, or with one that it has serialised already."""
    from google.protobuf.message_factory import GetMessageClass

    table = {}
    for name, function in methods.items():
        method = service.methods_by_name[name]
        make: Any = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        table[name] = make(function, GetMessageClass(method.input_type).FromString, _serialise)
    return grpc.method_handlers_generic_handler(service.full_name, table)


def stub(channel: Any, service: "ServiceDescriptor", name: str) -> Any:
    """One method, on a plain or an asyncio channel."""
    from google.protobuf.message_factory import GetMessageClass

    method = service.methods_by_name[name]
    make = channel.unary_stream if method.server_streaming else channel.unary_unary
    parse = GetMessageClass(method.output_type).FromString
    return make(f"/{service.full_name}/{name}", _serialise, parse)


async def listen(path: Path, *services: "grpc.GenericRpcHandler") -> grpc.aio.Server:
    """Serve on a socket that only this user can open. Stopping the server unlinks the path."""
    server = grpc.aio.server(handlers=services, options=[("grpc.enable_channelz", 0)])
    try:
        server.add_insecure_port(address(path))
    except RuntimeError:
        raise OSError(f"cannot listen at {path}; is its directory writable?") from None
    starting = asyncio.ensure_future(server.start())
    try:
        await asyncio.shield(starting)  # gRPC logs a traceback if it is cancelled half-way
        path.chmod(0o600)
    except BaseException:
        await asyncio.wait([starting])
        await server.stop(None)
        raise
    return server


async def call(path: Path, method: str, request: bytes, timeout: float) -> bytes:
    """One call on a connection of its own, so that a restarted peer needs no special care."""
    options = (*CHANNEL_OPTIONS, ("grpc.max_receive_message_length", 4 * MAX_MESSAGE))
    async with grpc.aio.insecure_channel(address(path), options) as channel:
        ask: Any = channel.unary_unary(method)
        return bytes(await ask(request, timeout=timeout))


def _serialise(message: "Message | bytes") -> bytes:
    return message if isinstance(message, bytes) else message.SerializeToString()
