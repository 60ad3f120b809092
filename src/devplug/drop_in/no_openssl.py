"""Imported first by a command that runs no outside plugin and speaks no TLS.

asyncio and hashlib would load OpenSSL, which takes over 1 MiB, and both do without it.
"""

import importlib.util
import sys

_UNWANTED = {"ssl", *["_hashlib"] * bool(importlib.util.find_spec("_sha1"))} - sys.modules.keys()

sys.modules.update(dict.fromkeys(_UNWANTED))  # type: ignore[arg-type]
for _name in ("asyncio", "hashlib"):
    importlib.import_module(_name)
for _name in _UNWANTED:
    del sys.modules[_name]
