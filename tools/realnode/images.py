"""Container images made from static busybox, because the node can reach no registry."""

import hashlib
import io
import json
import tarfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from .install import DEBIAN
from .process import run
from .state import STATE

IMAGE = "localhost/busybox:test"
PAUSE_IMAGE = "localhost/pause:test"


def build() -> Path:
    """Write one archive with both images, in the format that ctr and docker both load."""
    applets = [name for name in run("busybox", "--list").split() if name != "busybox"]
    layer = _tar(
        {"bin/busybox": (DEBIAN / "usr/bin/busybox").read_bytes()},
        links=[(f"bin/{name}", "busybox") for name in applets],
        directories=["bin", "tmp"],
    )
    architecture = run("dpkg", "--print-architecture").strip()
    digest = f"sha256:{hashlib.sha256(layer).hexdigest()}"
    files = {"layer.tar": layer}
    manifest: list[dict[str, object]] = []
    for tag, command in ((IMAGE, ["sh"]), (PAUSE_IMAGE, ["sleep", "2147483647"])):
        name = f"config{len(manifest)}.json"
        config = {
            "os": "linux",
            "architecture": architecture,
            "config": {"Env": ["PATH=/bin"], "Cmd": command},
            "rootfs": {"type": "layers", "diff_ids": [digest]},
        }
        files[name] = json.dumps(config).encode()
        manifest.append({"Config": name, "RepoTags": [tag], "Layers": ["layer.tar"]})
    files["manifest.json"] = json.dumps(manifest).encode()
    archive = STATE / "images.tar"
    archive.write_bytes(_tar(files))
    return archive


def _tar(
    files: Mapping[str, bytes],
    links: Iterable[tuple[str, str]] = (),
    directories: Iterable[str] = (),
) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:

        def add(name: str, kind: bytes, data: bytes = b"", target: str = "") -> None:
            info = tarfile.TarInfo(name)
            info.type, info.size, info.linkname = kind, len(data), target
            info.mode = 0o1777 if name == "tmp" else 0o755
            archive.addfile(info, io.BytesIO(data))

        for name in directories:
            add(name, tarfile.DIRTYPE)
        for name, data in files.items():
            add(name, tarfile.REGTYPE, data)
        for name, target in links:
            add(name, tarfile.SYMTYPE, target=target)
    return buffer.getvalue()
