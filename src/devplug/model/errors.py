"""Errors that users see as a message, without a traceback."""

from collections.abc import Iterable, Sequence

KeyPath = tuple[str | int, ...]


class BadInput(Exception):
    """A flag, file or path is wrong. The command exits with status 2."""


class ConfigError(BadInput):
    """A setting is wrong. `path` holds the keys and indexes that lead to it in its section."""

    def __init__(self, message: str, *, path: Sequence[str | int] = ()) -> None:
        self.message = message
        self.path: KeyPath = tuple(path)
        super().__init__(f"{show_path(self.path)}: {message}" if path else message)


class Refusal(Exception):
    """A request cannot be met. From a hook, it is shown as it is, without a traceback."""


class HookFailed(Refusal):
    """A plugin's hook raised, or missed its deadline."""


def missing_extra(job: str, extra: str) -> BadInput:
    return BadInput(
        f"{job} needs the extra {extra!r}; in devplug's source, run: pip install '.[{extra}]'"
    )


def show_path(path: KeyPath) -> str:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in path)
    return "".join(steps).removeprefix(".")


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest valid one, and all of them."""
    import difflib

    known = {choice.lower(): choice for choice in sorted(choices) if choice}
    nearest = difflib.get_close_matches(word[:100].lower(), known, n=1, cutoff=0.5)
    listed = f"expected one of: {', '.join(known.values())}" if known else "none is expected"
    return f"did you mean {known[nearest[0]]!r}? ({listed})" if nearest else listed
