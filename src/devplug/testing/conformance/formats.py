"""Results as lines, JSON and JUnit XML. In each, what the plugin wrote stays plain text."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from devplug.daemon.logs import printable
from devplug.testing.conformance.results import CheckResult


def lines(result: CheckResult) -> Iterator[str]:
    about = "" if result.resource is None else f"{result.resource}: "
    status = "FAIL" if result.status == "fail" else result.status
    yield printable(f"{status}  {result.name:20}  {about}{result.reason}")
    yield from (f"      | {line}" for line in _output(result))


def summary(results: Sequence[CheckResult]) -> str:
    count = Counter(result.status for result in results)
    return f"{count['pass']} passed, {count['fail']} failed, {count['skip']} skipped"


def as_json(results: Sequence[CheckResult]) -> str:
    passed = all(result.status != "fail" for result in results)
    checks = [dataclasses.asdict(result) for result in results]
    return json.dumps({"passed": passed, "checks": checks}, indent=2)


def as_junit(results: Sequence[CheckResult]) -> bytes:
    count = Counter(result.status for result in results)
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        root,
        "testsuite",
        name="devplug check",
        tests=str(len(results)),
        failures=str(count["fail"]),
        errors="0",
        skipped=str(count["skip"]),
        time=f"{sum(result.seconds for result in results):.3f}",
    )
    for result in results:
        # `printable`, since XML cannot carry most control characters even when escaped.
        about, reason = printable(result.resource or "plugin"), printable(result.reason)
        case = ElementTree.SubElement(
            suite, "testcase", classname=about, name=result.name, time=f"{result.seconds:.3f}"
        )
        if result.status == "fail":
            failure = ElementTree.SubElement(case, "failure", message=reason)
            failure.text = "\n".join([reason, *_output(result)])
        elif result.status == "skip":
            ElementTree.SubElement(case, "skipped", message=reason)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _output(result: CheckResult) -> list[str]:
    return [printable(line.expandtabs()) for line in result.output.splitlines()]
