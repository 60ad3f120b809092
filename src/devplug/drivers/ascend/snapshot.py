"""The node at one moment. Hooks and the publisher share these, and no mutable state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from devplug.drivers.ascend.catalogue import Catalogue
from devplug.drivers.ascend.health import Verdict
from devplug.drivers.ascend.tenancies import Tenancy
from devplug.kube.pods import Pod


class Snapshot(NamedTuple):
    catalogue: Catalogue
    verdicts: Mapping[int, Verdict]  # by physical ID
    held: Sequence[Tenancy]  # oldest first
    pods: Mapping[str, Pod]  # by UID
    pods_known: bool

    def is_live(self, tenancy: Tenancy) -> bool:
        """In doubt, it is."""
        pod = self.pods.get(tenancy.pod)
        return pod.live if pod else not (self.pods_known and tenancy.pod)
