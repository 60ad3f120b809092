"""JSON as Go writes it, for what is compared with, or hashed by, Go programs."""

import json

_GO_ESCAPES = {code: f"\\u{code:04x}" for code in (*b"<>&", 0x2028, 0x2029)}


def go_json(value: object, *, sort_keys: bool = False) -> str:
    text = json.dumps(value, separators=(",", ":"), sort_keys=sort_keys, ensure_ascii=False)
    return text.translate(_GO_ESCAPES)
