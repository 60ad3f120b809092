"""Turns a config section into dataclasses."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from devplug.config.scalars import Integer, Real, Typed
from devplug.model.errors import ConfigError, KeyPath, suggest

T = TypeVar("T")

_EXPECTED = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def parse_section(
    section: object, schema: type[T], *, on_unknown: Callable[[ConfigError], None] | None = None
) -> T:
    """Build the dataclass `schema` from a section, or raise a ConfigError that names the key.

    A field `mount_path` is the key `mountPath`, in any case. A `str` field gets an unquoted
    number as it was typed. An unknown or repeated key is an error, unless `on_unknown`
    takes it. A ConfigError or ValueError from `__post_init__` is given the path to its dataclass.
    """
    return typing.cast(T, _Reader(on_unknown).read(section, schema, ()))


class _Reader:
    def __init__(self, on_unknown: Callable[[ConfigError], None] | None) -> None:
        self._on_unknown = on_unknown

    def read(self, value: Any, kind: Any, path: KeyPath) -> Any:
        origin, inner = get_origin(kind), get_args(kind)
        if kind in (Any, object):
            return value
        if origin in (typing.Union, types.UnionType) and len(inner) == 2 and type(None) in inner:
            wanted = inner[inner[0] is type(None)]
            return None if value is None else self.read(value, wanted, path)
        if dataclasses.is_dataclass(kind):
            return self._record(_shaped(value, Mapping, "a mapping", path), kind, path)
        if origin in (list, Sequence):
            items = enumerate(_shaped(value, list | tuple, "a list", path))
            return [self.read(item, inner[0], (*path, index)) for index, item in items]
        if origin in (dict, Mapping):
            pairs = _shaped(value, Mapping, "a mapping", path).items()
            return {key: self.read(item, inner[1], (*path, key)) for key, item in pairs}
        return _scalar(value, kind, path)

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


def _scalar(value: Any, kind: Any, path: KeyPath) -> Any:
    import msgspec

    base = get_args(kind)[0] if get_origin(kind) is Annotated else kind
    plain = value
    if base is str and isinstance(value, int | float):
        plain = value.text if isinstance(value, Typed) else str(value).lower()
    elif base is bool and isinstance(value, str):
        plain = _TRUTHS.get(value.lower(), value)
    elif isinstance(value, Integer | Real):
        plain = int(value) if isinstance(value, Integer) else float(value)
    try:
        return msgspec.convert(plain, kind, strict=base not in (int, float))
    except msgspec.ValidationError as error:
        if get_origin(kind) is Literal:
            message = f"{_show(value)} is unknown; {suggest(str(value), map(str, get_args(kind)))}"
        elif kind in _EXPECTED:
            message = f"expected {_EXPECTED[kind]}, not {_show(value)}"
        else:
            message = f"{str(error)[0].lower()}{str(error)[1:]}; found {_show(value)}"
        raise ConfigError(message, path=path) from None


def _shaped(value: Any, shape: Any, name: str, path: KeyPath) -> Any:
    if not isinstance(value, shape):
        raise ConfigError(f"expected {name}, not {_show(value)}", path=path)
    return value


def _show(value: object) -> str:
    if isinstance(value, Mapping | list):
        return "a list" if isinstance(value, list) else "a mapping"
    return "nothing" if value is None else f"{value!r:.100}"
