"""Counters and histograms, written in Prometheus's text format.

prometheus-client would add a tenth to the daemon's memory and start-up time for this little.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate
from typing import TypeVar

Labels = tuple[str, ...]
Key = TypeVar("Key", bound=Labels)

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, 30.0)


class Metrics:
    def __init__(self) -> None:
        self.allocations: Counter[Labels] = Counter()  # by resource
        self.refusals: Counter[Labels] = Counter()  # by resource
        self.registrations: Counter[Labels] = Counter()  # by resource
        self.hook_failures: Counter[Labels] = Counter()  # by plugin and hook
        self._hook_counts: dict[Labels, list[int]] = {}
        self._hook_seconds: dict[Labels, float] = {}

    def time_hook(self, plugin: str, hook: str, seconds: float) -> None:
        key = plugin, hook
        if key not in self._hook_counts:
            self._hook_counts[key] = [0] * (len(_BUCKETS) + 1)
            self._hook_seconds[key] = 0.0
            self.hook_failures[key] += 0
        self._hook_counts[key][bisect_left(_BUCKETS, seconds)] += 1
        self._hook_seconds[key] += seconds

    def lines(self) -> Iterator[str]:
        by_resource, by_hook = ("resource",), ("plugin", "hook")
        for name, about, labels, values in (
            ("allocations", "Allocations made.", by_resource, self.allocations),
            ("refusals", "Allocation requests that failed.", by_resource, self.refusals),
            ("registrations", "Times that the target connected.", by_resource, self.registrations),
            ("hook_failures", "Hooks that raised or were late.", by_hook, self.hook_failures),
        ):
            yield from family(f"devplug_{name}_total", about, labels, values)
        name = "devplug_hook_duration_seconds"
        yield from _heading(name, "Time that hooks took.", "histogram")
        for key, counts in self._hook_counts.items():
            for bound, total in zip((*_BUCKETS, "+Inf"), accumulate(counts), strict=True):
                yield _sample(f"{name}_bucket", (*by_hook, "le"), (*key, str(bound)), total)
            yield _sample(f"{name}_sum", by_hook, key, self._hook_seconds[key])
            yield _sample(f"{name}_count", by_hook, key, sum(counts))


def family(name: str, about: str, labels: Labels, values: Mapping[Key, float]) -> Iterator[str]:
    """A counter if the name ends in _total, as is the custom, and otherwise a gauge."""
    yield from _heading(name, about, "counter" if name.endswith("_total") else "gauge")
    for key, value in values.items():
        yield _sample(name, labels, key, value)


def _heading(name: str, about: str, kind: str) -> Iterable[str]:
    return f"# HELP {name} {about}", f"# TYPE {name} {kind}"


def _sample(name: str, labels: Labels, key: Labels, value: float) -> str:
    texts = (text.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") for text in key)
    pairs = ",".join(f'{label}="{text}"' for label, text in zip(labels, texts, strict=True))
    return f"{name}{{{pairs}}} {value}" if pairs else f"{name} {value}"
