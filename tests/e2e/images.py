"""Builds the Containerfile with no network: on this machine's own Python, from ready wheels."""

import functools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import pip
from machines import EXAMPLES, REPOSITORY

WHEELS = Path(sys.prefix) / "wheelhouse"  # `make e2e` fills it
_LEFT_OUT = {"site-packages", "dist-packages", "test", "idlelib", "tkinter", "EXTERNALLY-MANAGED"}


def docker(*arguments, **options):
    env = os.environ | {"DOCKER_BUILDKIT": "0"}
    done = subprocess.run(
        ["docker", *map(str, arguments)],
        env=env,
        capture_output=True,
        text=True,
        check=False,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def devplug_image():
    return _build("localhost/devplug:test", REPOSITORY, f"BASE={_base()}")


@functools.cache
def packaged_image():
    return _build("localhost/clocks:test", EXAMPLES / "packaged", f"DEVPLUG={devplug_image()}")


def _build(tag, source, base):
    with tempfile.TemporaryDirectory() as scratch:
        context = Path(scratch, "context")
        shutil.copytree(source, context, ignore=shutil.ignore_patterns(".venv", ".git", ".*cache"))
        shutil.copytree(WHEELS, context / "wheelhouse")
        offline = "PIP_ARGS=--no-index --find-links=/src/wheelhouse"
        arguments = (
            f"--build-arg={base}",
            f"--build-arg={offline}",
            f"--file={context}/Containerfile",
        )
        docker("build", "--network=none", f"--tag={tag}", *arguments, context)
        docker("save", "--output", archive := f"{scratch}/image.tar", tag)
        command = ["ctr", "--namespace=k8s.io", "images", "import", archive]
        subprocess.run(command, check=True, capture_output=True)
    return tag


def _base():
    python, stdlib = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    busybox, bash = shutil.which("busybox"), shutil.which("bash")
    # gRPC's wheel needs libstdc++, which the interpreter itself does not load.
    natives = python, bash, *stdlib.glob("lib-dynload/*.so"), *Path(sys.prefix).rglob("cygrpc*.so")
    linked = subprocess.run(["ldd", *natives], capture_output=True, text=True, check=False).stdout
    applets = subprocess.check_output([busybox, "--list"], text=True).split()
    ask = "import site; print(site.getsitepackages()[0])"
    packages = subprocess.check_output([python, "-c", ask], text=True).strip()

    def wanted(member):
        unneeded = member.name.endswith((".a", ".opt-1.pyc", ".opt-2.pyc"))
        return None if unneeded or Path(member.name).name in _LEFT_OUT else member

    with tempfile.NamedTemporaryFile() as file:
        with tarfile.open(file.name, "w", dereference=True) as tar:
            for path in {python, stdlib, *map(Path, re.findall(r"(/\S+) \(0x", linked))}:
                tar.add(path, filter=wanted)
            tar.add(Path(pip.__file__).parent, f"{packages}/pip")
            for program in (busybox, bash):
                tar.add(program, f"bin/{Path(program).name}")
            links = {f"bin/{name}": "busybox" for name in {*applets} - {"busybox", "bash"}}
            for name in ("tmp", "usr/bin", "usr/local/bin", *links, "bin/python3"):
                member = tarfile.TarInfo(name)
                member.linkname = links.get(name) or str(python) * (name == "bin/python3")
                member.type = tarfile.SYMTYPE if member.linkname else tarfile.DIRTYPE
                member.mode = 0o755
                tar.addfile(member)
        path = f"ENV PATH={python.parent}:/usr/local/bin:/usr/bin:/bin"
        docker("import", "--change", path, file.name, "localhost/python:local")
    return "localhost/python:local"
