"""The node's identity, and the directory that holds its generated files."""

import json
from collections.abc import Mapping
from pathlib import Path

NODE = "realnode"
NODE_IP = "192.0.2.1"  # for the node status only: the kubelet refuses a loopback address
STATE = Path("/run/realnode")  # on the private tmpfs
BIN = STATE / "bin"


def write(path: Path, content: str | Mapping[str, object]) -> Path:
    """Write text as it is and a mapping as JSON, making the directories on the way."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path
