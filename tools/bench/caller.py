"""Allocate calls over bare HTTP/2.

A gRPC client in Python would add more time than the Go program takes, and so flatter devplug.
"""

import os
import socket
import struct
import time
from pathlib import Path

from devplug.wire import deviceplugin_pb2 as pb

_DATA, _HEADERS, _SETTINGS, _PING, _GOAWAY, _WINDOW = 0, 1, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_FIELDS = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/v1beta1.DevicePlugin/Allocate",
    b":authority": b"localhost",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}
_HEAD = b"".join(
    b"\0%c%b%c%b" % (len(name), name, len(text), text) for name, text in _FIELDS.items()
)


def allocate_times(path: Path, ids: list[str], calls: int) -> list[float]:
    """Seconds for each of `calls` requests for one device, one after another."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.fspath(path))
        window = _frame(_WINDOW, 0, 0, struct.pack(">I", 1 << 30))
        connection.sendall(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0, b"") + window
        )
        with connection.makefile("rb") as incoming:

            def call(stream: int, key: str) -> float:
                request = pb.AllocateRequest(container_requests=[{"ids": [key]}])
                body = struct.pack(">BI", 0, request.ByteSize()) + request.SerializeToString()
                head = _frame(_HEADERS, _END_HEADERS, stream, _HEAD)
                message, answer = head + _frame(_DATA, _END_STREAM, stream, body), b""
                began = time.perf_counter()
                connection.sendall(message)
                while True:
                    high, low, kind, flags, _ = struct.unpack(">BHBBI", incoming.read(9))
                    payload = incoming.read(high << 16 | low)
                    if kind == _DATA:
                        answer += payload
                    elif kind in (_SETTINGS, _PING) and not flags & _ACK:
                        connection.sendall(_frame(kind, _ACK, 0, payload * (kind == _PING)))
                    elif kind == _GOAWAY or (kind == _HEADERS and flags & _END_STREAM):
                        break
                took = time.perf_counter() - began
                if not pb.AllocateResponse.FromString(answer[5:]).container_responses:
                    raise RuntimeError(f"Allocate failed at {path}")
                return took

            return [call(2 * number + 1, ids[number % len(ids)]) for number in range(calls)]


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload
