"""The half that stays on the host: it boots the guest and serves it until it is done."""

import base64
import gzip
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from ..realnode.failure import Failure
from .hotplug import Hotplug
from .install import install
from .layout import LAYOUT
from .machine import Machine, boot
from .options import Options
from .plan import ARCHIVE, TRUTH, Plan
from .report import say


def main(options: Options) -> int:
    if options.action == "snapshot" and not Path(options.prefix).parent.is_dir():
        raise Failure(f"{Path(options.prefix).parent} is not a directory")
    install(options.vdpa)
    if options.action not in ("run", "snapshot"):
        return 0
    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory(prefix="guest-") as scratch,
        boot(Path(scratch), options.vdpa) as machine,
    ):
        addresses = machine.addresses()
        plan = Plan(addresses, options.vdpa, options.command, os.getcwd(), dict(os.environ))
        machine.agent.send(**asdict(plan))
        status = _serve(machine, began)
        if options.action == "snapshot":
            _save_snapshot(Path(scratch, "out"), options.prefix, addresses)
    return status


def _serve(machine: Machine, began: float) -> int:
    hotplug = Hotplug(machine)
    while True:
        match machine.agent.receive():
            case {"configured": True}:
                say(f"up in {time.monotonic() - began:.1f} s")
                machine.wait_without_limit()
            case {"stream": name, "data": data}:
                stream = (sys.stdout if name == "stdout" else sys.stderr).buffer
                stream.write(base64.b64decode(data))
                stream.flush()
            case {"request": argv}:
                try:
                    hotplug.obey(argv)
                    answer = "ok"
                except Failure as error:
                    answer = str(error)
                machine.agent.send(answer=answer)
            case {"failure": problem}:
                raise Failure(problem)
            case {"status": int(status)}:
                return status


def _save_snapshot(out: Path, prefix: str, addresses: dict[str, str]) -> None:
    truth = {"layout": asdict(LAYOUT), "addresses": addresses}
    truth |= json.loads((out / TRUTH).read_text())
    Path(f"{prefix}.json").write_text(json.dumps(truth, indent=1) + "\n")
    Path(f"{prefix}.tar.gz").write_bytes(gzip.compress((out / ARCHIVE).read_bytes(), mtime=0))
