"""Puts engine, target, config and endpoints together into one process."""
