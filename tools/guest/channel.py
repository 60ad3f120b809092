"""JSON objects, one to a line: what both QEMU's monitor and the guest speak."""

import json
import threading
from typing import Any, BinaryIO

from ..realnode.failure import Failure

Message = dict[str, Any]


class Channel:
    def __init__(self, reader: BinaryIO, writer: BinaryIO) -> None:
        self._reader, self._writer = reader, writer
        self._sending = threading.Lock()  # in the guest, output and requests share the line

    def send(self, **message: object) -> None:
        with self._sending:
            self._writer.write(json.dumps(message).encode() + b"\n")
            self._writer.flush()

    def receive(self) -> Message:
        line = self._reader.readline()
        if not line.endswith(b"\n"):
            raise Failure("the machine stopped")
        message: Message = json.loads(line)
        return message
