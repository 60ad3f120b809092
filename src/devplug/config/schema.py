"""Turns a config section into dataclasses."""

import dataclasses
import functools
import types
import typing
from collections import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, TypeVar, get_args, get_origin

from devplug.config.leaves import read_leaf, show, unreadable
from devplug.model.errors import ConfigError, KeyPath, suggest

T = TypeVar("T")

# What each kind of collection is built as.
_COLLECTIONS: dict[Any, Any] = {
    **dict.fromkeys((list, abc.Sequence, abc.MutableSequence, abc.Collection, abc.Iterable), list),
    **dict.fromkeys((set, abc.Set, abc.MutableSet), set),
    frozenset: frozenset,
    tuple: tuple,
}


def parse_section(
    section: object, schema: type[T], *, on_unknown: Callable[[ConfigError], None] | None = None
) -> T:
    """Build the dataclass `schema` from a section, or raise a ConfigError that names the key.

    A field `mount_path` is the key `mountPath`, in any case. A `str` field gets an unquoted
    number as it was typed. An unknown or repeated key is an error, unless `on_unknown`
    takes it. A ConfigError or ValueError from `__post_init__` is given the path to its dataclass.
    A value for a field whose type cannot be read raises a TypeError.
    """
    return typing.cast(T, _Reader(on_unknown).read(section, schema, ()))


class _Reader:
    def __init__(self, on_unknown: Callable[[ConfigError], None] | None) -> None:
        self._on_unknown = on_unknown

    def read(self, value: Any, kind: Any, path: KeyPath) -> Any:
        origin, inner = get_origin(kind) or kind, get_args(kind)
        if kind in (Any, object):
            return value
        if isinstance(kind, typing.NewType):
            return self.read(value, kind.__supertype__, path)
        if type(kind).__name__ == "TypeAliasType":  # a `type` statement, from Python 3.12 on
            return self.read(value, kind.__value__, path)
        if origin is Annotated:  # the second step checks the limits of a msgspec.Meta
            return read_leaf(self.read(value, inner[0], path), kind, path)
        if origin in (typing.Union, types.UnionType):
            return self._either(value, inner, path)
        if dataclasses.is_dataclass(kind):
            return self._record(_shaped(value, Mapping, "a mapping", path), kind, path)
        if origin in _COLLECTIONS:
            return self._collection(value, kind, path)
        if origin in (dict, Mapping, abc.MutableMapping):
            keys, items = inner or (Any, Any)
            return {
                self.read(key, keys, (*path, key)): self.read(item, items, (*path, key))
                for key, item in _shaped(value, Mapping, "a mapping", path).items()
            }
        return read_leaf(value, kind, path)

    def _either(self, value: Any, kinds: Sequence[Any], path: KeyPath) -> Any:
        if value is None and type(None) in kinds:
            return None

        def rank(kind: Any) -> tuple[bool, bool]:
            """The value's own type first, and text last, since any number would pass for it."""
            return not (kind in (str, int, float, bool) and isinstance(value, kind)), kind is str

        errors = []
        for kind in sorted((one for one in kinds if one is not type(None)), key=rank):
            try:
                return self.read(value, kind, path)
            except ConfigError as error:
                errors.append(error)
        if len((deepest := max(errors, key=lambda one: len(one.path))).path) > len(path):
            raise deepest  # the shape was right
        raise ConfigError("; or ".join(dict.fromkeys(one.message for one in errors)), path=path)

    def _collection(self, value: Any, kind: Any, path: KeyPath) -> Any:
        build, inner = _COLLECTIONS[get_origin(kind) or kind], get_args(kind) or (Any, ...)
        given = _shaped(value, list | tuple | set | frozenset, "a list", path)
        kinds = inner if build is tuple and ... not in inner else inner[:1] * len(given)
        if len(kinds) != len(given):
            raise ConfigError(f"expected a list of {len(kinds)}, not of {len(given)}", path=path)
        items = [self.read(item, kinds[at], (*path, at)) for at, item in enumerate(given)]
        try:
            return build(items)
        except TypeError as error:
            if inner[0] in (Any, object):
                raise ConfigError("expected a list of plain values", path=path) from None
            raise unreadable(kind, path, f" ({error})") from None

    def _ignore(self, message: str, path: KeyPath) -> None:
        if self._on_unknown is None:
            raise ConfigError(message, path=path)
        self._on_unknown(ConfigError(message, path=path))

    def _record(self, given: Mapping[str, Any], kind: Any, path: KeyPath) -> Any:
        fields, values = fields_of(kind), {}
        for key, value in given.items():
            here = (*path, str(key))
            if (field := fields.get(str(key).lower())) is None:
                hint = suggest(str(key), (one.key for one in fields.values()))
                self._ignore(f"unknown key; {hint}", here)
            elif value is not None:
                if field.name in values:
                    self._ignore(f"an earlier {field.key} repeats it in another case", here)
                values[field.name] = self.read(value, field.kind, here)
        for field in fields.values():
            if field.required and field.name not in values:
                raise ConfigError(f"expected the key {field.key!r}, with a value", path=path)
        try:
            return kind(**values)
        except ConfigError as error:
            raise ConfigError(error.message, path=(*path, *error.path)) from None
        except ValueError as error:
            raise ConfigError(str(error), path=path) from None


class _Field(typing.NamedTuple):
    name: str
    key: str
    kind: Any
    required: bool


@functools.cache
def fields_of(schema: Any) -> dict[str, _Field]:
    hints, found = typing.get_type_hints(schema, include_extras=True), {}
    for field in dataclasses.fields(schema):
        if field.init:
            first, *rest = field.name.split("_")
            key = first + "".join(word.title() for word in rest)
            required = field.default is field.default_factory is dataclasses.MISSING
            found[key.lower()] = _Field(field.name, key, hints[field.name], required)
    return found


def _shaped(value: Any, shape: Any, name: str, path: KeyPath) -> Any:
    if not isinstance(value, shape):
        raise ConfigError(f"expected {name}, not {show(value)}", path=path)
    return value
