"""containerd, which serves both the kubelet and dockerd."""

import os

from .daemons import Daemons
from .images import PAUSE_IMAGE
from .install import DEBIAN
from .state import STATE, write

SOCKET = "/run/containerd/containerd.sock"

CONFIG = f"""\
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{PAUSE_IMAGE}"
# Without CAP_SYS_RESOURCE an OOM score cannot go down.
restrict_oom_score_adj = true
disable_apparmor = true
# Off by default before containerd 2.
enable_cdi = true
cdi_spec_dirs = ["/etc/cdi", "/var/run/cdi"]
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{DEBIAN}/usr/lib/cni"
conf_dir = "{STATE}/cni"
"""

# A bridge with no masquerading needs no iptables. Its address lets the kubelet probe pods.
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "bridge",
            "bridge": "pods0",
            "isGateway": True,
            "ipam": {"type": "host-local", "subnet": "198.51.100.0/24"},
        }
    ],
}


def start(daemons: Daemons) -> None:
    write(STATE / "cni/10-pods.conflist", POD_NETWORK)
    for directory in ("/etc/cdi", "/run/cdi"):
        os.makedirs(directory, exist_ok=True)
    daemons.start("containerd", "--config", write(STATE / "containerd.toml", CONFIG))
    daemons.wait("containerd", lambda: os.path.exists(SOCKET))
