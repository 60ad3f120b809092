"""Copy what a caller passes into containers that cannot change afterwards."""

from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, TypeVar

T = TypeVar("T")
K = TypeVar("K")

_NOTHING: Mapping[Any, Any] = MappingProxyType({})

put = object.__setattr__


def nothing() -> Mapping[Any, Any]:
    return _NOTHING


def mapping(what: str, value: Mapping[K, T]) -> Mapping[K, T]:
    if value is _NOTHING:
        return value
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a mapping, not {type(value).__name__}")
    return MappingProxyType(dict(value)) if value else _NOTHING


def sequence(what: str, values: Iterable[T], kind: type[T]) -> tuple[T, ...]:
    if type(values) not in (list, tuple) and (
        isinstance(values, str) or not isinstance(values, Iterable)
    ):
        raise TypeError(f"{what} must be a list of {kind.__name__}, not {values!r}")
    items = tuple(values)
    for item in items:
        if not isinstance(item, kind):
            raise TypeError(f"{what} must be a list of {kind.__name__}, but holds {item!r}")
    return items
