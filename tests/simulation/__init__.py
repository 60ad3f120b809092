"""A seeded simulation of one machine, on a virtual clock: see docs/development.md."""
