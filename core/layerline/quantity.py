"""Parses Kubernetes quantities, and formats amounts of bytes."""

import re
from decimal import Decimal

from layerline.errors import LayerlineError

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTP", 1)}
_DECIMAL = {letter: 1000**power for power, letter in enumerate("kMGTP", 1)}
_UNITS = {"": 1, "K": 1000} | _BINARY | _DECIMAL
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{0,9})?(?:[eE]\d{1,2})?) ?([kKMGTP]i?|)B?")


def parse_bytes(text: str | int) -> int:
    """Parses an amount of memory or disk as a user types it, or raises `InvalidSpec`.

    `4Gi` and `4GiB` are powers of 1024, and `4G` and `4GB` are powers of 1000. `512m` is refused, since
    Kubernetes would take it for half a byte.
    """
    match = _QUANTITY.fullmatch(str(text).strip())
    if not match or match[2] not in _UNITS:
        raise LayerlineError("InvalidSpec", f"{text!r} is not an amount of memory such as 512Mi or 8G")
    return int(Decimal(match[1]) * _UNITS[match[2]])


def format_bytes(count: int) -> str:
    """Returns an amount for people to read, such as `1.5 GiB`."""
    for unit, size in reversed(_BINARY.items()):
        if count >= size:
            return f"{count / size:.1f} {unit}B"
    return f"{count} B"
