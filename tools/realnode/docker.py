"""The Docker engine."""

from pathlib import Path

from . import containerd
from .daemons import Daemons
from .process import run
from .state import STATE, write

ENVIRONMENT = {"DOCKER_HOST": "unix:///run/docker.sock", "DOCKER_CONFIG": str(STATE / "docker")}

CONFIG = {
    "containerd": containerd.SOCKET,
    # The host may have no iptables, so containers get no network.
    "bridge": "none",
    "iptables": False,
    "ip6tables": False,
    "ip-masq": False,
    "userland-proxy": False,
    "features": {"cdi": True},  # off by default in this version
}


def start(daemons: Daemons, images: Path) -> None:
    """Start dockerd and load the images. ENVIRONMENT must already be in effect."""
    daemons.start("dockerd", "--config-file", write(STATE / "docker.json", CONFIG))
    daemons.wait("dockerd", lambda: run("docker", "version"))
    run("docker", "load", "--input", images)
