"""A Docker engine's API on a real socket. It keeps records of containers, and runs none."""

import contextlib
import json
import os
import queue
import socketserver
import threading
import uuid
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from devplug.testing.pods import Rejected

Object = dict[str, Any]
Answer = tuple[int, object]


class DockerEngine:
    """Safe from any thread. A container is kept as `docker inspect` shows it."""

    def __init__(self, socket: Path) -> None:
        self.socket = socket
        self._info = {"ID": str(uuid.uuid4()), "Runtimes": {"runc": {"path": "runc"}}}
        self._containers: dict[str, Object] = {}
        self._volumes: dict[str, Object] = {}
        self._listeners: list[queue.SimpleQueue[Object | None]] = []
        self._lock = threading.RLock()
        self._server = _Server(os.fspath(socket), _Handler)
        self._server.engine = self
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        with self._lock:
            for listener in self._listeners:
                listener.put(None)

    def create(self, name: str, described: Object) -> str:
        """Returns the container's ID. Raises Rejected."""
        key = os.urandom(32).hex()
        with self._lock:
            if self._find(name):
                raise Rejected(f'the container name "/{name}" is already in use', "Conflict")
            self._containers[key] = described | {"Id": key, "Name": f"/{name}"}
            self._enter(key, "created", "create")
        return key

    def start(self, key: str) -> None:
        with self._lock:
            self._enter(key, "running", "start")
            self._containers[key]["State"]["StartedAt"] = datetime.now(UTC).isoformat()

    def stop(self, key: str) -> None:
        self._enter(key, "exited", "die")

    def remove(self, key: str) -> None:
        """As `docker rm --force`."""
        with self._lock:
            if container := self._containers.get(key):
                if container["State"]["Running"]:
                    self.stop(key)
                self._tell(self._containers.pop(key), "destroy")

    def listen(self) -> "queue.SimpleQueue[Object | None]":
        """Every event from now on, and None at the end."""
        with self._lock:
            self._listeners.append(queue.SimpleQueue())
            return self._listeners[-1]

    def answer(self, method: str, url: str, body: Any) -> Answer:
        parts = urlsplit(url)
        with self._lock:
            match [method, *map(unquote, parts.path.strip("/").split("/"))]:
                case ["GET", "info"]:
                    return 200, self._info
                case ["GET", "containers", "json"]:
                    every = parse_qs(parts.query).get("all") in (["1"], ["true"])
                    found = reversed(self._containers.values())
                    return 200, [_listed(one) for one in found if every or one["State"]["Running"]]
                case ["GET", "containers", key, "json"] if container := self._find(key):
                    return 200, container
                case ["DELETE", "containers", key] if container := self._find(key):
                    if container["State"]["Running"]:
                        return 409, {"message": "cannot remove a running container"}
                    self.remove(container["Id"])
                    return 204, None
                case ["POST", "volumes", "create"]:
                    volume = {"Name": body["Name"], "Driver": body.get("Driver") or "local"}
                    return 201, self._volumes.setdefault(body["Name"], volume)
                case ["GET", "volumes", name] if name in self._volumes:
                    return 200, self._volumes[name]
                case ["DELETE", "volumes", name] if name in self._volumes:
                    mounts = (mount for one in self._containers.values() for mount in one["Mounts"])
                    if any(mount.get("Name") == name for mount in mounts):
                        return 409, {"message": "volume is in use"}
                    del self._volumes[name]
                    return 204, None
        return 404, {"message": f"no such object: {parts.path}"}

    def _find(self, key: str) -> Object | None:
        named = (one for one in self._containers.values() if one["Name"] == f"/{key}")
        return self._containers.get(key) or next(named, None)

    def _enter(self, key: str, state: str, action: str) -> None:
        with self._lock:
            self._containers[key]["State"] = {"Status": state, "Running": state == "running"}
            self._tell(self._containers[key], action)

    def _tell(self, container: Object, action: str) -> None:
        attributes = container["Config"]["Labels"] | {"name": container["Name"][1:]}
        actor = {"ID": container["Id"], "Attributes": attributes}
        for listener in self._listeners:
            listener.put({"Type": "container", "Action": action, "Actor": actor})


def _listed(container: Object) -> Object:
    return {
        "Id": container["Id"],
        "Names": [container["Name"]],
        "State": container["State"]["Status"],
        "Labels": container["Config"]["Labels"],
        "Mounts": container["Mounts"],
    }


class _Server(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True
    request_queue_size = 128
    engine: DockerEngine


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_GET(self) -> None:
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with contextlib.suppress(ConnectionError):  # the daemon has stopped
            if urlsplit(self.path).path == "/events":
                events = self.server.engine.listen()
                self._send(200, None)
                for event in iter(events.get, None):
                    self.wfile.write(json.dumps(event).encode() + b"\n")
            else:
                body = json.loads(content) if content else None
                self._send(*self.server.engine.answer(self.command, self.path, body))

    do_POST = do_DELETE = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _send(self, status: int, body: object) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if body is not None:
            self.wfile.write(json.dumps(body).encode())
