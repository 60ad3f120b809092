"""What all parts of one daemon share."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path

from devplug.engine.metrics import Metrics
from devplug.engine.problems import Problems
from devplug.engine.tasks import Tasks


@dataclass(frozen=True, kw_only=True)
class Timing:
    """In seconds."""

    hook_timeout: float = 20.0  # below the 30 s that the kubelet gives PreStartContainer
    discovery_grace: float = 60.0  # how long the last list stands while discovery fails
    stuck: float = 300.0  # a hook that is this late fails liveness
    retry: float = 0.5  # the first pause before a failed hook runs again


@dataclass(kw_only=True)
class Services:
    root: Path
    state_dir: Path
    target: str
    dry_run: bool = False
    keeps_every_allocation: bool = False  # where nothing else knows which devices are taken
    excluded: dict[str, str] = field(default_factory=dict)  # why a resource may not be offered
    plugins: Set[str] = frozenset()  # the names of those that are loaded
    timing: Timing = field(default_factory=Timing)
    metrics: Metrics = field(default_factory=Metrics)
    problems: Problems = field(default_factory=Problems)
    in_use: Callable[[bool], Mapping[str, Set[str]]] = lambda running: {}  # the target's
    renew: Callable[[], None] = lambda: None  # the target's: registers everything again
    give_up: Callable[[str], None] = lambda why: None  # ends the process with a failure
    tasks: Tasks = field(init=False)

    def __post_init__(self) -> None:
        self.tasks = Tasks(self.problems)
