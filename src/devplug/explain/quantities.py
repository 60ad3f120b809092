"""Kubernetes quantities, such as 2, "500m", 1.5Gi and 1e3."""

import re
from fractions import Fraction

from devplug.config.scalars import Real

_SUFFIXES = {"": Fraction(1)}
_SUFFIXES |= {name: Fraction(1, 1000**power) for power, name in enumerate("mun", 1)}
_SUFFIXES |= {name: Fraction(1000**power) for power, name in enumerate("kMGTPE", 1)}
_SUFFIXES |= {f"{name}i": Fraction(1024**power) for power, name in enumerate("KMGTPE", 1)}
_QUANTITY = re.compile(
    r"\+?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][-+]?\d{1,2})?([a-zA-Z]*)", re.ASCII
)


def quantity(value: object) -> Fraction:
    """Raises ValueError."""
    text = value.text if isinstance(value, Real) else str(value).strip()
    found = _QUANTITY.fullmatch(text)
    if not found or found[3] not in _SUFFIXES or (found[2] and found[3]):
        shown = "nothing" if value is None else f"{value!r:.60}"
        raise ValueError(f"expected a quantity such as 2, 500m or 1Gi, not {shown}")
    return Fraction(found[1] + (found[2] or "")) * _SUFFIXES[found[3]]
