"""Measures devplug beside generic-device-plugin, in one run. See docs/performance.md."""
