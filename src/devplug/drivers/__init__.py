"""The built-in plugins."""

from devplug import Allocation, Refusal


def refuse_params(allocation: Allocation) -> None:
    """None of them takes any, and a claim's author must not believe otherwise."""
    if allocation.params:
        raise Refusal(f"it takes no parameters; remove {list(allocation.params)!r:.200}")
