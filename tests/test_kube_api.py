"""The paths that the client asks for, as a server on loopback sees them."""

import asyncio
import json

import pytest

from devplug.kube.api import NODE, Api, Kind


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (NODE, "/api/v1/nodes/a"),
        (
            Kind(
                "resource.k8s.io", "DeviceClass", False, version="v1beta2", plural="deviceclasses"
            ),
            "/apis/resource.k8s.io/v1beta2/deviceclasses/a",
        ),
    ],
)
def test_a_kinds_version_and_plural_make_its_path(kind, path, tmp_path, monkeypatch):
    async def echo(reader, writer):
        asked = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        writer.write(b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"asked": asked}).encode())
        writer.close()

    async def main():
        async with await asyncio.start_server(echo, "127.0.0.1", 0) as server:
            address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            config = {
                "current-context": "it",
                "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
                "clusters": [{"name": "it", "cluster": {"server": address}}],
                "users": [{"name": "it", "user": {}}],
            }
            (tmp_path / "config").write_text(json.dumps(config))
            api = Api()
            try:
                return await api.get(kind, "a")
            finally:
                await api.close()

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert asyncio.run(main())["asked"] == path
