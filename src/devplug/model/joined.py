"""A variable that lists something of each device, as every X_VISIBLE_DEVICES does."""

from collections.abc import Iterable
from typing import Self

from devplug.model.names import check_text


class Joined(str):
    """One item of a variable in `Edits.env`. `Edits.merge` joins the items with `separator`."""

    __slots__ = ("_separator",)
    _separator: str

    def __new__(cls, value: str, separator: str = ",") -> Self:
        if not check_text("a Joined value", value) or not check_text("a separator", separator):
            raise ValueError("a Joined value and its separator must not be empty")
        # Between separators, since "a:" would run into a following "::".
        if f"{separator}{value}{separator}".split(separator) != ["", value, ""]:
            raise ValueError(
                f"the Joined value {value!r} must not contain its separator {separator!r}; "
                "merge one Edits for each item, or choose another separator"
            )
        self = super().__new__(cls, value)
        self._separator = separator
        return self

    @property
    def separator(self) -> str:
        return self._separator

    def __repr__(self) -> str:
        return f"Joined({str(self)!r}, separator={self.separator!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return join, ([str(self)], self.separator)


def join(texts: Iterable[str], separator: str) -> Joined:
    """The items in order and without repeats. A text may be the result of an earlier join."""
    items = dict.fromkeys(item for text in texts for item in text.split(separator))
    joined = str.__new__(Joined, separator.join(items))
    joined._separator = separator
    return joined
