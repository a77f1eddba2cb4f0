"""Extracts the fields of IQ1, IQ2 and IQ3, whose codes each pick four or eight levels from a codebook.

Each function takes a tensor of bytes with a row for each block of 256 values.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
from gguf import quants
from torch import Tensor

from layerline_shard.backends.quantization.block_fields import bit_fields


class CodebookFields(NamedTuple):
    """A block's fields, of which a weight is scale * (2 * factor + 1) * level / divisor.

    A level is a codebook's entry with its sign. In IQ1, the sign is that of an eighth added to the entry.
    """

    scale: Tensor  # the two bytes of a float16
    factors: Tensor  # one for every 16 or 32 values
    indices: Tensor
    negative: Tensor  # one for each value or, in IQ1, for every 8 or 32
    divisor: int = 1


@cache
def codebook(name: str, device: torch.device) -> Tensor:
    """Returns a type's codebook as float32, with a row for each index."""
    kind = getattr(quants, name)
    kind.init_grid()
    return torch.tensor(kind.grid.reshape(kind.grid_shape), device=device)


def _little_endian(data: Tensor, size: int) -> Tensor:
    """Reads numbers of `size` bytes as int32."""
    numbers: Tensor = data.unflatten(-1, (-1, size)).int()
    return (numbers << torch.arange(0, 8 * size, 8, device=data.device)).sum(-1, dtype=torch.int32)


def _four_fields(numbers: Tensor, bits: int) -> Tensor:
    """Returns each number's four lowest fields of `bits` bits."""
    shifts = torch.arange(0, 4 * bits, bits, dtype=torch.int32, device=numbers.device)
    return (numbers[..., None] >> shifts & (1 << bits) - 1).flatten(1)


def _with_parity(sevens: Tensor) -> Tensor:
    """Expands seven sign bits to eight, of which an even number are set."""
    parity = sevens ^ sevens >> 4
    parity ^= parity >> 2
    return bit_fields((sevens | ((parity ^ parity >> 1) & 1) << 7).to(torch.uint8), 1, 1)


def _iq1_s(blocks: Tensor) -> CodebookFields:
    groups = _little_endian(blocks[:, 34:], 2)
    indices = blocks[:, 2:34] | _four_fields(groups, 3) << 8
    return CodebookFields(blocks[:, :2], groups >> 12 & 7, indices, groups >> 15)


def _iq1_m(blocks: Tensor) -> CodebookFields:
    high = bit_fields(blocks[:, 32:48], 4, 1).int()
    # The scale is scattered over the top nibbles of the four numbers that hold the factors.
    scale = blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0
    factors = _four_fields(_little_endian(blocks[:, 48:], 2), 3)
    return CodebookFields(scale, factors, blocks[:, :32] | (high & 7) << 8, high >> 3)


def _xxs(blocks: Tensor, indices: Tensor, rest: Tensor, divisor: int) -> CodebookFields:
    """`rest` has four bytes for each 32 values: their signs, and then their factor."""
    groups = _little_endian(rest, 4)
    negative = _with_parity(_four_fields(groups, 7))
    return CodebookFields(blocks[:, :2], groups >> 28 & 15, indices.int(), negative, divisor)


def _iq2_xxs(blocks: Tensor) -> CodebookFields:
    indices, rest = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    return _xxs(blocks, indices.flatten(1), rest.flatten(1), 8)


def _iq2_xs(blocks: Tensor) -> CodebookFields:
    codes = _little_endian(blocks[:, 2:66], 2)
    factors = bit_fields(blocks[:, 66:], 4, 1)
    return CodebookFields(blocks[:, :2], factors, codes & 511, _with_parity(codes >> 9), 8)


def _iq2_s(blocks: Tensor) -> CodebookFields:
    indices = blocks[:, 2:34] | bit_fields(blocks[:, 66:74], 2, 1).int() << 8
    factors, negative = bit_fields(blocks[:, 74:], 4, 1), bit_fields(blocks[:, 34:66], 1, 1)
    return CodebookFields(blocks[:, :2], factors, indices, negative, 8)


def _iq3_s(blocks: Tensor) -> CodebookFields:
    indices = blocks[:, 2:66] | bit_fields(blocks[:, 66:74], 1, 1).int() << 8
    factors, negative = bit_fields(blocks[:, 106:], 4, 1), bit_fields(blocks[:, 74:106], 1, 1)
    return CodebookFields(blocks[:, :2], factors, indices, negative)


CODEBOOK_FIELDS: dict[str, Callable[[Tensor], CodebookFields]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": lambda blocks: _xxs(blocks, blocks[:, 2:66], blocks[:, 66:], 4),
    "IQ3_S": _iq3_s,
}
