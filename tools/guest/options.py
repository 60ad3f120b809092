"""The command line."""

import argparse
from dataclasses import dataclass, field

DESCRIPTION = """\
Boot an emulated machine with SR-IOV network cards and USB devices. Needs Debian 12 on amd64.

Packages are unpacked in $GUEST_TOOLS (default: devplug-guest in the user's cache directory).
"""

RUN = """\
Run COMMAND in the guest, in this directory. What it writes to files is lost when it ends.
The exit status is COMMAND's, or 125 if the guest failed.

COMMAND finds these programs on PATH:
  guest-link CARD down|up        pull or replug the cable of pf0, pf1 or mgmt
  guest-usb add ID PORT SERIAL   plug a USB serial stick in
  guest-usb del ID               unplug one
"""


@dataclass(frozen=True)
class Options:
    action: str
    vdpa: bool = False
    prefix: str = ""
    command: list[str] = field(default_factory=list)


def parse() -> Options:
    raw = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="python -m tools.guest", description=DESCRIPTION, formatter_class=raw
    )
    add = parser.add_subparsers(dest="action", required=True).add_parser
    add("fetch", help="only fetch the packages")
    add("build-vdpa", help="only fetch them and compile the vDPA drivers").set_defaults(vdpa=True)
    snapshot = add("snapshot", help="record /sys and /dev, and what the kernel reports")
    snapshot.add_argument("prefix", metavar="PREFIX", help="write PREFIX.tar.gz and PREFIX.json")
    snapshot.set_defaults(vdpa=True)
    run = add(
        "run",
        help="run a command in the guest",
        usage="%(prog)s [--vdpa] -- COMMAND...",
        description=RUN,
        formatter_class=raw,
    )
    run.add_argument("--vdpa", action="store_true", help="add the vDPA devices")
    run.add_argument("command", nargs="+", metavar="COMMAND")
    return Options(**vars(parser.parse_args()))
