"""The soak's plugin. It judges ownership from /proc, which devplug itself does not look at."""

import contextlib
import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from devplug import Device, Edits, Plugin, Pool, parse_section

RESOURCE = "example.com/soak"


def users():
    """For each process in a container: its pod's UID, its allocation, and its devices."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            given = re.search(rb"(?:^|\0)SOAK=(\w+):([^\0]+)", (process / "environ").read_bytes())
            if given and (pod := re.search(r"/pod([-\w]+)/", (process / "cgroup").read_text())):
                yield pod[1], given[1].decode(), set(given[2].decode().split(","))


@dataclass
class Settings:
    directory: str
    revision: int = 0


class Soaked(Plugin):
    poll_interval = 0.2

    def __init__(self, settings):
        self.directory = Path(settings.directory)

    @classmethod
    def from_config(cls, section):
        return cls(parse_section(section, Settings))

    def discover(self):
        self.obey("discover")
        found = sorted(self.directory.glob("devices/*"))
        yield Pool(RESOURCE, [Device(one.stem, healthy=not one.suffix) for one in found])

    def allocate(self, allocation):
        rivals = [pod for pod, _, ids in users() if ids & {*allocation.ids}]
        self.note("allocate", allocation, rivals)
        self.obey("allocate")
        return Edits(env={"SOAK": f"{allocation.id}:{','.join(allocation.ids)}"})

    def release(self, allocation):
        self.obey("release")
        self.note(
            "release", allocation, [pod for pod, _, ids in users() if ids & {*allocation.ids}]
        )

    def obey(self, hook):
        while (self.directory / f"hang-{hook}").exists():
            (self.directory / "hanging").touch()
            time.sleep(0.05)

    def note(self, hook, allocation, live_pods):
        event = {"hook": hook, "id": allocation.id, "ids": allocation.ids, "live": live_pods}
        descriptor = os.open(self.directory / "events", os.O_WRONLY | os.O_APPEND)
        os.write(descriptor, json.dumps(event).encode() + b"\n")
        os.close(descriptor)
