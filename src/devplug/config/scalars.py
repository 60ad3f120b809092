"""Numbers that remember how they were typed: 0403 is a USB ID, and 1e10 may be a serial."""

import re
from typing import Self

_INTEGER = re.compile(r"[-+]?(?:0[xX][0-9a-fA-F]{1,32}|0o[0-7]{1,32}|[0-9]{1,32})")
_REAL = re.compile(r"[-+]?(?:\.[0-9]+|[0-9]{1,32}(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?")
_WORDS = {
    spelling: value
    for word, value in (("", None), ("~", None), ("null", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}


class Typed:
    text: str

    def typed_as(self, text: str) -> Self:
        self.text = text
        return self

    def __repr__(self) -> str:
        return self.text


class Integer(Typed, int):
    def __str__(self) -> str:
        return int.__repr__(self)


class Real(Typed, float):
    def __str__(self) -> str:
        return float.__repr__(self)


def resolve(text: str) -> object:
    """The value of an unquoted scalar, by YAML 1.2 and with Go's octal numbers."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        octal = re.fullmatch(r"[-+]?0[0-7]+", text)
        base = 8 if octal else 10 if text.lstrip("+-").isdigit() else 0
        return Integer(int(text, base)).typed_as(text)
    if _REAL.fullmatch(text):
        return Real(text).typed_as(text)
    return text
