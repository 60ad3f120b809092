"""Compile the kernel's own vDPA drivers and its devlink simulator, which Debian leaves out."""

from pathlib import Path

from ..realnode.process import run
from .apt import BACKPORTS, Apt
from .cache import KERNEL, TOOLS, kernel_version

MODULES = ["vringh", "vdpa_sim", "vdpa_sim_net", "vp_vdpa", "netdevsim"]
NETDEVSIM = "netdev dev ethtool fib bus health hwstats udp_tunnels bpf ipsec macsec psample"


def build(scratch: Path) -> None:
    version = kernel_version()
    base, series = version.removesuffix("-amd64"), ".".join(version.split(".")[:2])
    own, common = f"linux-headers-{version}", f"linux-headers-{base}-common"
    packages = [own, common, f"linux-kbuild-{base}", f"linux-source-{series}/{BACKPORTS}"]
    Apt(scratch / "apt").unpack(packages, scratch)
    source, objects = scratch / "usr/src", scratch / "objects"
    objects.mkdir()
    run(
        *("tar", "-xf", source / f"linux-source-{series}.tar.xz", "--transform=s,.*/,,"),
        *("--wildcards", "*/vdpa_sim/*.[ch]", "*/vp_vdpa.c", "*/vhost/vringh.c"),
        "*/drivers/net/netdevsim/*.[ch]",
        cwd=objects,
    )
    # The packaged one includes a path under the system's /usr/src.
    (source / own / "Makefile").write_text(f"include {source / common}/Makefile\n")
    rules = [f"obj-m += {name}.o\n" for name in MODULES]
    rules += (f"netdevsim-objs += {name}.o\n" for name in NETDEVSIM.split())
    (objects / "Kbuild").write_text("".join(rules))
    run("make", "-C", source / own, f"M={objects}", "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules")
    extra = KERNEL / "lib/modules" / version / "extra"
    extra.mkdir(exist_ok=True)
    for name in MODULES:
        run("strip", "-g", "-o", extra / f"{name}.ko", objects / f"{name}.ko")
    run(TOOLS / "sbin/depmod", "-b", KERNEL, version)
