"""Test a plugin on each target, over real sockets, with no cluster, no Docker and no root.

def test_a_pod_gets_a_camera(kubelet):  # or dra, or docker: the fixtures come with devplug
    kubelet.serve(Cameras())
    pod = kubelet.admit({"example.com/camera": 1})
    assert pod.edits.nodes[0].host_path == "/dev/video0"
"""

import importlib
from typing import TYPE_CHECKING

from devplug.testing.pods import Container, Listed, Pod, Rejected

if TYPE_CHECKING:
    from devplug.testing.conformance import CheckResult, check
    from devplug.testing.discovery import Discovered, discover
    from devplug.testing.docker.fixture import Docker
    from devplug.testing.dra.fixture import Dra
    from devplug.testing.kubelet import Kubelet

__all__ = [
    "CheckResult",
    "Container",
    "Discovered",
    "Docker",
    "Dra",
    "Kubelet",
    "Listed",
    "Pod",
    "Rejected",
    "check",
    "discover",
]

# Imported on use, so that a test loads only the target that it needs.
_MODULES = {
    "CheckResult": "conformance",
    "check": "conformance",
    "Discovered": "discovery",
    "discover": "discovery",
    "Docker": "docker.fixture",
    "Dra": "dra.fixture",
    "Kubelet": "kubelet",
}

if not TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
