"""DRA's names for resources and devices. Claims store them, so they must never change."""

import re

MAX_NAME = 63

_LABEL = re.compile(r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?")


def is_driver_name(name: str) -> bool:
    return len(name) <= MAX_NAME and all(map(_LABEL.fullmatch, name.split(".")))


def driver_name(resource: str) -> str:
    """example.com/camera is camera.example.com."""
    domain, _, name = resource.partition("/")
    plain = f"{name.lower().replace('_', '-')}.{domain}"
    return plain if is_driver_name(plain) else _hashed(plain, resource)


def device_name(device_id: str) -> str:
    """The ID itself if DRA allows that. Only other names have "--", so no two IDs share one."""
    is_plain = _LABEL.fullmatch(device_id) and "--" not in device_id
    return device_id if is_plain else _hashed(device_id, device_id)


def slice_name(node: str, driver: str, index: int) -> str:
    return f"{_hashed(node, f'{node}/{driver}')}.{driver}-{index}"


def _hashed(readable: str, identity: str) -> str:
    import hashlib

    slug = re.sub("[^a-z0-9]+", "-", readable.lower())[: MAX_NAME - 14].strip("-")
    return f"{slug or 'id'}--{hashlib.sha256(identity.encode()).hexdigest()[:12]}"
