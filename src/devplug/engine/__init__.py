"""Runs plugins and keeps their allocations. Knows no protocol and no hardware."""
