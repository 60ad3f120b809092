"""A pool as a target sees it: with the framework's own reasons to hold devices back."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from devplug.model.devices import Device, Pool
from devplug.model.errors import Refusal
from devplug.model.names import some


@dataclass(frozen=True)
class Offer:
    pool: Pool
    stale: str = ""  # why no device can be trusted
    withheld: Mapping[str, str] = field(default_factory=dict)  # reasons by Device.id

    def trouble(self, device: Device) -> str:
        """Why the device cannot be handed out, or "" if it can."""
        if not device.healthy:
            return device.reason or "reported unhealthy"
        if device.busy:
            return device.reason or "in use outside devplug"
        return self.stale or self.withheld.get(device.id, "")

    def devices(self, ids: Sequence[str]) -> list[Device]:
        """The devices behind the IDs, without repeats."""
        resource, by_id = self.pool.resource, self.pool.by_id
        if not ids:
            raise Refusal(f"the request for {resource} names no device")
        if len(set(ids)) < len(ids):
            repeated = [key for key, count in Counter(ids).items() if count > 1]
            raise Refusal(f"the request for {resource} repeats {some(repeated)}")
        if unknown := [key for key in ids if key not in by_id]:
            raise Refusal(f"{resource} has no device {some(unknown)}; it may have been unplugged")
        return list({by_id[key].id: by_id[key] for key in ids}.values())

    def usable(self, ids: Sequence[str]) -> list[Device]:
        """As `devices`, if all are healthy."""
        devices, by_id = self.devices(ids), self.pool.by_id
        if bad := [key for key in ids if self.trouble(by_id[key])]:
            reason = self.trouble(by_id[bad[0]])[:1000]
            raise Refusal(f"{self.pool.resource} has unhealthy {some(bad)}: {reason}")
        return devices
