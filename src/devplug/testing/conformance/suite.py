"""The order of the checks, and what keeps one failure from causing others."""

import contextlib
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial

from devplug.model.errors import BadInput
from devplug.testing.conformance import arrival, calls, lifecycle, lists
from devplug.testing.conformance.bench import Bench
from devplug.testing.conformance.results import Broken, CheckResult, Failed, Skipped, Status
from devplug.testing.conformance.witness import Connection, Witness

Command = Sequence[str | os.PathLike[str]]

_OF_LISTS = (lists.device_ids, lists.device_health, lists.list_size, lists.topology)
_OF_RESOURCES = (
    calls.options,
    calls.preferred_allocation,
    calls.allocate,
    calls.allocate_unknown,
    lifecycle.second_stream,
)
_OF_THE_PLUGIN = (lifecycle.kubelet_restart, lifecycle.dropped_stream, lifecycle.shutdown)
_UNLISTED = "needs a device list; see the failure above"


def check(command: Command, *, timeout: float = 15.0, settle: float = 1.0) -> list[CheckResult]:
    """Start a device plugin against an embedded kubelet, and run every check on it.

    `{kubelet_dir}` and `{plugin_dir}` in the command become scratch directories. `timeout` bounds
    each call and each wait, in seconds. The plugin has registered everything once it adds no
    resource for `settle` seconds. Allocate is really called.
    """
    with contextlib.closing(run(command, timeout, settle)) as results:
        return list(results)


def run(command: Command, timeout: float, settle: float) -> Generator[CheckResult, None, None]:
    """Each result as it comes. Closing the generator ends the plugin."""
    if isinstance(command, str) or not command:
        raise BadInput("give the plugin's command and its arguments, as separate words")
    if not (0 < timeout <= 3600 and 0 <= settle <= 3600):
        raise BadInput("timeout must be above 0, settle at least 0, and both at most 3600 seconds")
    words = [os.fspath(word) for word in command]
    with (
        Witness(timeout) as kubelet,
        contextlib.closing(Bench(words, kubelet, timeout, settle)) as bench,
    ):
        yield from _checks(bench)


def _checks(bench: Bench) -> Iterator[CheckResult]:
    yield _judge(bench, arrival.registration, None, partial(arrival.registration, bench))
    heard = bench.kubelet.heard
    resources = heard.names()
    for name in resources:
        for first in (arrival.resource_name, arrival.device_list):
            yield _judge(bench, first, name, partial(first, bench, name))
        for look in _OF_LISTS:
            yield _judge(bench, look, name, partial(_on_lists, look, heard.accepted.get(name)))
    if not resources:
        for unmet in (arrival.resource_name, arrival.device_list, *_OF_LISTS, *_OF_RESOURCES):
            yield _judge(bench, unmet, None, partial(_skip, "nothing registered"))
    for name in resources:
        for one in _OF_RESOURCES:
            yield _judge(bench, one, name, partial(_on_resource, one, bench, name))
    latecomers = set(heard.names()).difference(resources)
    for whole in _OF_THE_PLUGIN:
        yield _judge(bench, whole, None, partial(_on_plugin, whole, bench))
    for summary in (lifecycle.deadlines, lifecycle.stays_up):
        yield _judge(bench, summary, None, partial(summary, bench))
    for name in sorted(latecomers.union(bench.kubelet.heard.names()).difference(resources)):
        late = partial(_skip, "registered after the checks began; raise --settle")
        yield _judge(bench, arrival.registration, name, late)


def _skip(reason: str) -> str:
    raise Skipped(reason)


def _on_lists(look: Callable[[lists.Lists], str], connection: Connection | None) -> str:
    if not connection or not connection.lists:
        raise Skipped(_UNLISTED)
    return look(connection.lists.copy())


def _on_resource(one: Callable[[Bench, str], str], bench: Bench, resource: str) -> str:
    if resource not in bench.resources:
        raise Skipped(_UNLISTED)
    bench.prepare()
    return one(bench, resource)


def _on_plugin(whole: Callable[[Bench], str], bench: Bench) -> str:
    if not bench.resources:
        raise Skipped(_UNLISTED)
    bench.prepare()
    return whole(bench)


def _judge(
    bench: Bench, named_after: Callable[..., str], resource: str | None, body: Callable[[], str]
) -> CheckResult:
    status: Status
    began, output = time.monotonic(), ""
    try:
        status, reason = "pass", body()
    except Skipped as skip:
        status, reason = "skip", str(skip)
    except Broken as failure:
        status, reason, output = "fail", str(failure), bench.tail()
        bench.spoiled = True
    except Failed as failure:
        status, reason, output = "fail", str(failure), failure.output
    return CheckResult(
        name=named_after.__name__.replace("_", "-"),
        resource=resource,
        status=status,
        reason=reason,
        output=output,
        seconds=round(time.monotonic() - began, 3),
    )
