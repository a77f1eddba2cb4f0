"""Extracts the codes and factors of GGUF's block types.

Each function takes a tensor of bytes with a row for each block.
"""

import torch
from torch import Tensor


def nibbles(blocks: Tensor) -> Tensor:
    """Returns the 4-bit codes of a block of 32 values, which are in its last 16 bytes."""
    return bit_fields(blocks[:, -16:], 4, 16)


def five_bits(blocks: Tensor) -> Tensor:
    """Returns the codes of Q5_0 or Q5_1."""
    return nibbles(blocks) | bit_fields(blocks[:, -20:-16], 1, 1) << 4


def q2_k_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 16:80], 2, 32)


def q3_k_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 32:96], 2, 32) | bit_fields(blocks[:, :32], 1, 32) << 2


def q3_k_factors(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 96:104], 4, 8) | bit_fields(blocks[:, 104:108], 2, 4) << 4


def q4_k_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, -128:], 4, 32)


def q4_k_factors(blocks: Tensor) -> Tensor:
    """Returns the factors of Q4_K or Q5_K as [block, scales and then mins, group]."""
    early, late = blocks[:, 4:12], bit_fields(blocks[:, 12:16], 4, 4)
    # Each factor has six bits. Four scales and four mins have a byte each, whose top two bits belong to the
    # other four.
    return torch.cat([(early & 63).view(-1, 2, 4), (late | (early >> 6) << 4).view(-1, 2, 4)], dim=2)


def q5_k_codes(blocks: Tensor) -> Tensor:
    return q4_k_codes(blocks) | bit_fields(blocks[:, 16:48], 1, 32) << 4


def q6_k_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, :128], 4, 64) | bit_fields(blocks[:, 128:192], 2, 32) << 4


def iq4_xs_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 8:], 4, 16)


def iq4_xs_factors(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 4:8], 4, 1) | bit_fields(blocks[:, 2:4], 2, 1) << 4


def tq1_0_codes(blocks: Tensor) -> Tensor:
    """Each byte is a fraction whose digits in base 3 are codes. A run of bytes yields a digit at a time."""
    powers = torch.tensor([[1], [3], [9], [27], [81]], dtype=torch.uint8, device=blocks.device)
    runs = blocks[:, None, :32] * powers, blocks[:, None, 32:48] * powers, blocks[:, None, 48:52] * powers[:4]
    return torch.cat([run.flatten(1) for run in runs], dim=1).short() * 3 >> 8


def tq2_0_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, :64], 2, 32)


def q1_0_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 2:], 1, 1)


def q2_0_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 2:], 2, 1)


def nvfp4_codes(blocks: Tensor) -> Tensor:
    return bit_fields(blocks[:, 4:], 4, 8)


def bit_fields(packed: Tensor, bits: int, run: int) -> Tensor:
    """Unpacks fields of `bits` bits. Each `run` of bytes yields its lowest fields first, then the next."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    runs = packed.reshape(len(packed), -1, 1, run)
    return ((runs >> shifts[:, None]) & ((1 << bits) - 1)).flatten(1)
