"""Unpack Kubernetes and the container runtimes into a cache, leaving the system as it is."""

import fcntl
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

from .failure import Failure, say
from .process import run

KUBERNETES = os.environ.get("REALNODE_KUBERNETES", "1.34")
CONDA_PACKAGES = [
    *(f"kubernetes-{part}={KUBERNETES}" for part in ("server", "node", "client")),
    "kubernetes-helm",
    "runc",
]

# The first suite with CDI in both containerd and dockerd. Its programs run on bookworm's libc.
DEBIAN_SUITE = "trixie"
DEBIAN_PACKAGES = [
    "etcd-server",  # conda-forge's etcd 3.4 cannot serve watch-list requests
    "containerd",
    "containernetworking-plugins",
    "busybox-static",
    "docker.io",
    "docker-cli",
    "docker-compose",
    "tini",
]

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("REALNODE_TOOLS") or CACHE / "realnode").resolve()
CONDA = TOOLS / f"kubernetes-{KUBERNETES}"
DEBIAN = TOOLS / f"debian-{DEBIAN_SUITE}"
PROGRAM_DIRECTORIES = [CONDA / "bin", DEBIAN / "usr/bin", DEBIAN / "usr/sbin"]


def install() -> None:
    """Install whatever is missing or out of date."""
    TOOLS.mkdir(parents=True, exist_ok=True)
    with open(TOOLS / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel runs share the cache
        for prefix, packages, installer in (
            (CONDA, CONDA_PACKAGES, _install_conda),
            (DEBIAN, DEBIAN_PACKAGES, _install_debian),
        ):
            stamp, wanted = prefix / ".installed", " ".join(packages)
            if not stamp.exists() or stamp.read_text() != wanted:
                say(f"installing {wanted}")
                shutil.rmtree(prefix, ignore_errors=True)
                installer()
                stamp.write_text(wanted)


def _install_conda() -> None:
    if not shutil.which("micromamba"):
        raise Failure("micromamba is needed to install Kubernetes")
    run("micromamba", "create", "-y", "-q", "-p", CONDA, "-c", "conda-forge", *CONDA_PACKAGES)


def _install_debian() -> None:
    """Unpack packages from the system's own mirror. No maintainer script runs."""
    codename = platform.freedesktop_os_release().get("VERSION_CODENAME")
    uris = run("apt-get", "update", "--print-uris")
    mirror = re.search(rf"^'(\S+)/dists/{codename}/InRelease'", uris, re.MULTILINE)
    if not mirror:
        raise Failure("apt has no Debian mirror configured")
    with tempfile.TemporaryDirectory() as name:
        apt = Path(name)
        for directory in ("lists/partial", "cache/archives/partial", "parts"):
            (apt / directory).mkdir(parents=True)
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        source = f"deb [signed-by={keyring}] {mirror[1]} {DEBIAN_SUITE} main\n"
        (apt / "sources.list").write_text(source)
        private = [
            f"-oDir::Etc::SourceList={apt}/sources.list",
            f"-oDir::Etc::SourceParts={apt}/parts",
            f"-oDir::State::Lists={apt}/lists",
            f"-oDir::Cache={apt}/cache",
        ]
        run("apt-get", *private, "update")
        run("apt-get", *private, "download", *DEBIAN_PACKAGES, cwd=apt)
        for package in apt.glob("*.deb"):
            run("dpkg", "-x", package, DEBIAN)
