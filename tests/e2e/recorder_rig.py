"""Serves the plugin of recorder.py, and reads what it has written down."""

import json
import uuid
from pathlib import Path

from e2e.cluster import Pod, allocatable, until


class Rig:
    def __init__(self, daemons, mknod, directory):
        self.resource = f"example.com/rec-{uuid.uuid4().hex[:6]}"
        self.directory, self._daemons, self._mknod = directory, daemons, mknod
        (directory / "events").touch()

    def serve(self, devices, *flags, env=None):
        for number in range(devices):
            if not Path(f"/dev/rec{number}").exists():
                self._mknod(f"/dev/rec{number}")
        own = {"RECORDER_DIR": str(self.directory), "RECORDER_RESOURCE": self.resource}
        arguments = ("serve", "--plugin", "recorder:Recorder", *flags)
        daemon = self._daemons(*arguments, env=own | (env or {}), cwd=Path(__file__).parent)
        until(lambda: "registered" in daemon.log and allocatable(self.resource) == devices)
        return daemon

    def pod(self, name, count=1, **spec):
        return Pod(name, {self.resource: count}, **spec)

    def events(self, hook=None):
        events = map(json.loads, (self.directory / "events").read_text().splitlines())
        return [event for event in events if hook in (None, event["hook"])]

    def pods(self, hook):
        return [event["uid"] for event in self.events(hook)]

    def pass_the_grace_time(self):
        """Lets another pod come and go: its release shows that the tracker had time to judge."""
        witness = self.pod("witness").reach("Running")
        until(lambda: witness.uid in self.pods("assigned"))
        witness.delete()
        until(lambda: witness.uid in self.pods("release"))
        return witness
