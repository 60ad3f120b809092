"""Checks that a device plugin, in any language, survives what kubelets do."""

from devplug.testing.conformance.results import CheckResult
from devplug.testing.conformance.suite import check

__all__ = ["CheckResult", "check"]
