"""Writes the config's JSON Schema, from the drivers' own dataclasses. See `make schema`."""

import dataclasses
import json
import re
import types
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from devplug.config.schema import fields_of
from devplug.drivers.ascend import schema as ascend
from devplug.drivers.generic import schema as generic
from devplug.drivers.nvidia import schema as nvidia
from devplug.drivers.sriov import schema as sriov

Schema = dict[str, Any]

# An unquoted number, such as a USB ID, counts as text.
_SCALARS = {str: ["string", "number"], int: "integer", float: "number", bool: "boolean"}
_SPELLINGS = {"deviceIdStrategy": "deviceIDStrategy", "nvidiaCtkPath": "nvidiaCTKPath"}
_SPELLINGS |= {"useNodeFeatureApi": "useNodeFeatureAPI"}


def files(repository: Path) -> dict[Path, str]:
    """The one for editors, and the chart's, whose other lines are written by hand."""
    chart = repository / "deploy/chart/values.schema.json"
    line = f'    "config": {json.dumps(_for_helm(config_schema()))},'
    return {
        repository / "docs/config.schema.json": json.dumps(config_schema(), indent=1) + "\n",
        chart: re.sub(r'(?m)^    "config": .*', lambda _: line, chart.read_text()),
    }


def _for_helm(schema: Schema) -> Schema:
    """Helm reads an unquoted ID such as 0403 as a number and changes it, so it must be quoted."""
    sections = schema["properties"]
    for name in ("generic", "sriov"):
        text = json.dumps(sections[name]).replace(json.dumps(_SCALARS[str]), '"string"')
        sections[name] = json.loads(text)
    return {"type": "object", "properties": sections, "additionalProperties": {"type": "object"}}


def config_schema() -> Schema:
    drivers = {"generic": generic, "sriov": sriov, "nvidia": nvidia, "ascend": ascend}
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "devplug's config",
        "type": "object",
        "properties": {name: _of(module.Section) for name, module in drivers.items()},
        "additionalProperties": {"description": "A plugin's own section."},
    }


def _of(kind: Any) -> Schema:
    origin, inner = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind):
        return _record(kind)
    if origin is Literal:
        return {"enum": list(inner)}
    if origin is types.UnionType:
        return _of(inner[0])
    if origin is list:
        return {"type": "array", "items": _of(inner[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _of(inner[1])}
    return {} if kind is Any else {"type": _SCALARS[kind]}


def _record(kind: Any) -> Schema:
    defaults = {one.name: one.default for one in dataclasses.fields(kind)}
    properties, fields = {}, fields_of(kind).values()
    for field in fields:
        default = defaults[field.name]
        shown = {} if default in (dataclasses.MISSING, None, "") else {"default": default}
        properties[_SPELLINGS.get(field.key, field.key)] = (
            _loose(field.key) or _of(field.kind) | shown
        )
    required = [field.key for field in fields if field.required]
    record = {"type": "object", "additionalProperties": False, "properties": properties}
    return record | ({"required": required} if required else {})


def _loose(key: str) -> Schema | None:
    """Keys that take one value or a list, which their dataclasses check for themselves."""
    if key not in ("selectors", "deviceListStrategy"):
        return None
    one = _record(sriov.Selector) if key == "selectors" else {"enum": list(nvidia.STRATEGIES)}
    return {"anyOf": [one, {"type": "array", "items": one}]}


if __name__ == "__main__":
    for path, content in files(Path.cwd()).items():
        path.write_text(content)
