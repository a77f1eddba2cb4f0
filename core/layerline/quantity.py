"""Parses Kubernetes quantities, and formats amounts of bytes."""

import re
from decimal import Decimal

from layerline.errors import LayerlineError

_BINARY = {f"{letter}i": 1024**power for power, letter in enumerate("KMGTP", 1)}
_DECIMAL = {letter: 1000**power for power, letter in enumerate("kMGTP", 1)}
_BYTE_UNITS = {"": 1, "K": 1000} | _BINARY | _DECIMAL
_BYTES = re.compile(r"(\d{1,20}(?:\.\d{0,9})?(?:[eE]\d{1,2})?) ?([kKMGTP]i?|)B?")
_KUBERNETES_UNITS = {f"{letter}i": Decimal(1024) ** power for power, letter in enumerate("KMGTPE", 1)} | {
    letter.strip(): Decimal(1000) ** power for power, letter in enumerate("num kMGTPE", -3)
}
_KUBERNETES_QUANTITY = re.compile(
    rf"\+?((?:\d{{1,20}}\.?\d{{0,20}}|\.\d{{1,20}})(?:[eE][+-]?\d\d?)?)({'|'.join(_KUBERNETES_UNITS)})"
)


def quantity_value(quantity: object) -> Decimal:
    """Returns the value of a quantity as Kubernetes reads it, such as `500m`, or 0 for anything else."""
    match = _KUBERNETES_QUANTITY.fullmatch(str(quantity))
    return Decimal(match[1]) * _KUBERNETES_UNITS[match[2]] if match else Decimal(0)


def parse_bytes(text: str | int) -> int:
    """Parses an amount of memory or disk as a user types it, or raises `InvalidSpec`.

    `4Gi` and `4GiB` are powers of 1024, and `4G` and `4GB` are powers of 1000. `512m` is refused, since
    Kubernetes would take it for half a byte.
    """
    match = _BYTES.fullmatch(str(text).strip())
    if not match or match[2] not in _BYTE_UNITS:
        raise LayerlineError("InvalidSpec", f"{text!r} is not an amount of memory such as 512Mi or 8G")
    return int(Decimal(match[1]) * _BYTE_UNITS[match[2]])


def format_bytes(count: int) -> str:
    """Returns an amount for people to read, such as `1.5 GiB`."""
    for unit, size in reversed(_BINARY.items()):
        if count >= size:
            return f"{count / size:.1f} {unit}B"
    return f"{count} B"
