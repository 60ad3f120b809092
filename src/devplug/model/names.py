"""Rules for the names and paths that end up in Kubernetes objects and container specs."""

import os
import re

MAX_ID_LENGTH = 63

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_DOMAIN = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_NAME = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_MAX_DOMAIN_LENGTH = 244  # 253, less the "requests." that quotas put in front
_CDI = r"[A-Za-z][\w.-]*(?<![_.-])/[A-Za-z][\w.-]*(?<![_.-])=[A-Za-z0-9][\w.:-]*(?<![_.:-])"


def check_text(what: str, value: object) -> str:
    """Return `value` if it is text that both protobuf and a C string can carry."""
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__} ({value!r})")
    if "\0" in value:
        raise ValueError(f"{what} {value!r} must not contain a NUL character")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError(f"{what} {value!r} must be valid UTF-8") from None
    return value


def check_id(value: object) -> str:
    text = check_text("a device ID", value)
    if not 0 < len(text) <= MAX_ID_LENGTH or not text.isprintable():
        raise ValueError(
            f"device ID {text!r} must be 1 to {MAX_ID_LENGTH} printable characters; "
            "hash a longer name"
        )
    return text


def check_path(what: str, value: str | os.PathLike[str]) -> str:
    text = check_text(what, os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not text.startswith("/"):
        raise ValueError(f"{what} {text!r} must be an absolute path")
    return text


def check_resource(value: object) -> str:
    text = check_text("a resource name", value)
    domain, slash, name = text.partition("/")
    if not slash:
        rule = "be domain/name, such as example.com/camera"
    elif len(domain) > _MAX_DOMAIN_LENGTH or not _DOMAIN.fullmatch(domain):
        rule = (
            f"have a domain of at most {_MAX_DOMAIN_LENGTH} lower-case letters, digits, "
            "'-' and '.', such as example.com"
        )
    elif domain.endswith("kubernetes.io") or domain.startswith("requests."):
        rule = "have a domain of your own: Kubernetes reserves kubernetes.io and requests.*"
    elif not _NAME.fullmatch(name):
        rule = "end in 1 to 63 letters, digits, '-', '_' and '.', alphanumeric at both ends"
    else:
        return text
    raise ValueError(f"resource name {text!r} must {rule}")


def check_cdi_name(value: object) -> str:
    text = check_text("a CDI name", value)
    if not re.fullmatch(_CDI, text, re.ASCII):
        raise ValueError(f"CDI name {text!r} must be vendor/class=name, such as example.com/gpu=0")
    return text


def some(names: list[str], most: int = 5) -> str:
    """Quote a few names for a message, however many there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:100]) for name in names[:most]) + more
