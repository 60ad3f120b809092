"""The half that runs in the guest: it sets the hardware up and carries out the plan."""

import json
import os
import signal
import traceback
from pathlib import Path

from . import command, hardware
from .channel import Channel
from .plan import ARCHIVE, OUT, TRUTH, Plan


def main() -> None:
    port = os.open(next(Path("/dev").glob("vport*")), os.O_RDWR)  # it can be opened only once
    with open(port, "rb") as reader, open(port, "wb", closefd=False) as writer:
        host = Channel(reader, writer)
        host.send(booted=True)
        try:
            host.send(status=_carry_out(Plan(**host.receive()), host))
        except Exception:
            host.send(failure=traceback.format_exc())
        signal.pause()  # ending would stop the machine, perhaps before the host has read it all


def _carry_out(plan: Plan, host: Channel) -> int:
    hardware.configure(plan.addresses, plan.vdpa)
    host.send(configured=True)
    if plan.command:
        return command.run(plan, host)
    _take_snapshot()
    return 0


def _take_snapshot() -> None:
    from . import snapshot, truth  # imports are slow here, and a command needs neither

    facts = truth.gather()
    facts["unreadable"] = snapshot.write(OUT / ARCHIVE)
    (OUT / TRUTH).write_text(json.dumps(facts))
