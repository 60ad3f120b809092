"""Order devices as their addresses or indexes run, which the order of plain strings does not."""

import re
from collections import defaultdict
from collections.abc import Sequence

from devplug.model.devices import Device
from devplug.model.names import MAX_ID_LENGTH

# A PCI address, up to its function, is one number: read as decimal runs, 0a would precede 09.
_NUMBER = re.compile(r"[0-9a-f]{4,8}[:_-][0-9a-f]{2}[:_-][0-9a-f]{2}[._-]|[0-9]+", re.IGNORECASE)
_SHAPE = str.maketrans("123456789abcdef", "0" * 15)


def in_address_order(devices: Sequence[Device]) -> list[Device]:
    # Fields of fixed width, as in PCI addresses and UUIDs, sort rightly as they are.
    shapes = "\n".join([device.id for device in devices]).translate(_SHAPE).split("\n")
    if len(set(shapes)) == 1:
        return sorted(devices, key=lambda device: device.id)

    # Other siblings mostly differ in a final index alone, so the costly key is made once per stem.
    stems: dict[str, list[Device]] = defaultdict(list)
    for device in devices:
        stems[device.id.rstrip("0123456789")].append(device)
    ordered: list[Device] = []
    for stem in sorted(stems, key=_padded):
        ordered += sorted(stems[stem], key=lambda device: device.id.rjust(MAX_ID_LENGTH))
    return ordered


def _padded(stem: str) -> str:
    return _NUMBER.sub(lambda number: number[0].lower().zfill(MAX_ID_LENGTH), stem)
