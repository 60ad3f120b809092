"""The Docker engine."""

from pathlib import Path

from . import containerd, control
from .daemons import Daemons
from .process import run
from .state import STATE, write

CONFIG_FILE = STATE / "docker.json"
ENVIRONMENT = {
    "REALNODE_DOCKER_CONFIG": str(CONFIG_FILE),
    "DOCKER_HOST": "unix:///run/docker.sock",
    "DOCKER_CONFIG": str(STATE / "docker"),
}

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
    write(CONFIG_FILE, CONFIG)
    _start(daemons)
    run("docker", "load", "--input", images)
    control.serve(daemons, "dockerd", lambda: _start(daemons))


def _start(daemons: Daemons) -> None:
    daemons.start("dockerd", "--config-file", CONFIG_FILE)
    daemons.wait("dockerd", lambda: run("docker", "version"))
