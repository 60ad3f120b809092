"""A plugin that writes down its hooks' calls. Files in $RECORDER_DIR steer it."""

import json
import os
import time
from pathlib import Path

from devplug import Device, DeviceNode, Edits, Plugin, Pool


class Recorder(Plugin):
    directory = Path(os.environ.get("RECORDER_DIR", ""))
    last = ()

    def discover(self):
        devices = [
            Device(path.name, edits=Edits(nodes=[DeviceNode(path)]))
            for path in sorted(Path("/dev").glob("rec*"))
        ]
        yield Pool(os.environ["RECORDER_RESOURCE"], devices)

    def prefer(self, request):
        """The IDs last given out come first, so one that is wrongly free is sure to be taken."""
        rest = sorted(
            {*request.available} - {*request.required}, key=lambda key: (key not in self.last, key)
        )
        return [*request.required, *rest][: request.count]

    def allocate(self, allocation):
        self.note("allocate", allocation)
        self.last = allocation.ids
        if (self.directory / "slow").exists():
            while (self.directory / "slow").exists():
                time.sleep(0.05)
            time.sleep(3)  # slow enough for anything that polls the kubelet to do its harm
        if (self.directory / "fail").exists():
            raise OSError("the firmware is asleep")
        return allocation.edits.merge(Edits(env={"IDS": ",".join(sorted(allocation.ids))}))

    def pre_start(self, allocation):
        self.note("pre_start", allocation)

    def assigned(self, allocation):
        self.note("assigned", allocation)

    def release(self, allocation):
        self.note("release", allocation)

    def note(self, hook, allocation):
        owner = allocation.owner
        event = {
            "hook": hook,
            "ids": sorted(allocation.ids),
            "uid": owner and owner.id,
            "name": owner and owner.name,
            "running": bool(owner) and has_processes(owner.id),
        }
        with (self.directory / "events").open("a") as events:
            print(json.dumps(event), file=events)


def has_processes(uid):
    """From /proc, which devplug does not use for this."""
    for path in Path("/proc").glob("[0-9]*/cgroup"):
        try:
            if f"pod{uid}" in path.read_text().replace("_", "-"):  # as systemd spells it
                return True
        except OSError:
            continue
    return False
