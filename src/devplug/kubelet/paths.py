"""Names that the kubelet fixes, and where its directories are."""

import os
from pathlib import Path

CHECKPOINT = "kubelet_internal_checkpoint"
VERSION = "v1beta1"  # of the device plugin API

STANDARD_ROOT = Path("/var/lib/kubelet")


def plugin_dir(root: Path) -> Path:
    """The kubelet's --root-dir moves everything but device-plugins/."""
    own, standard = root / "device-plugins", STANDARD_ROOT / "device-plugins"
    is_root = any(os.path.isdir(root / name) for name in ("pod-resources", "plugins_registry"))
    return standard if is_root and not os.path.isdir(own) and os.path.isdir(standard) else own
