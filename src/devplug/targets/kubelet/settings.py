"""Where the kubelet is, and how long its word needs to ripen."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from devplug.model.edits import Edits

CHECKPOINT = "kubelet_internal_checkpoint"

Route = Literal["direct", "watcher"]


@dataclass(frozen=True, kw_only=True)
class Patience:
    """In seconds."""

    tick: float = 0.5  # between looks at the checkpoint and the cgroups
    quiet: float = 0.5  # no List this soon after a call that is part of an admission
    unrecorded: float = 10.0  # an answer that is not in the checkpoint by then never will be
    settle: float = 10.0  # a kubelet this young is not believed
    relist: float = 2.0  # between List calls, for a pod that has just begun or ended
    poll: float = 10.0  # between List calls, for pods whose processes cannot be seen
    ended: float = 2.0  # grace for a pod whose cgroup shows its end
    vanished: float = 40.0  # grace otherwise: longer than the 30 s that a container has to stop
    rewrite: float = 2.0  # for the kubelet to write its checkpoint
    found: float = 30.0  # for the kubelet's plugin watcher to find a socket
    stream: float = 2.0  # for the kubelet to open ListAndWatch once it has accepted a plugin


@dataclass(frozen=True, kw_only=True)
class KubeletSettings:
    kubelet_dir: Path
    plugin_dir: Path
    route: Route = "direct"
    most_failures: int | None = None  # registrations in a row, after which the daemon exits
    group_specs: Path | None = None  # with --node-groups, the CDI directory
    patience: Patience = field(default_factory=Patience)

    def group_adder(self, root: Path) -> Callable[[Edits], Edits] | None:
        """What adds the nodes' groups to an answer. Without the flag, none of it is loaded."""
        if not self.group_specs:
            return None
        from devplug.targets.kubelet.groups import GroupDevices

        return GroupDevices(root, self.group_specs, self.checkpoint).add_to

    @property
    def kubelet_socket(self) -> Path:
        return self.plugin_dir / "kubelet.sock"

    @property
    def checkpoint(self) -> Path:
        return self.plugin_dir / CHECKPOINT

    @property
    def pod_resources_socket(self) -> Path:
        return self.kubelet_dir / "pod-resources/kubelet.sock"

    @property
    def socket_dir(self) -> Path:
        """Where devplug's own sockets go."""
        return self.plugin_dir if self.route == "direct" else self.kubelet_dir / "plugins_registry"
