"""Dequantises GGUF's block types in plain torch, on whichever device holds the bytes."""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline_shard.backends.quantization import block_fields as fields
from layerline_shard.backends.quantization.codebooks import CODEBOOK_FIELDS, codebook

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
TWICE_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_HALF_E8M0 = tuple(2.0 ** (exponent - 128) for exponent in range(256))
_E4M3_MAGNITUDES = tuple((8 * (b > 7) + b % 8) * 2.0 ** (max(b // 8, 1) - 10) for b in range(128))
_E4M3 = tuple(sign * size for sign in (1, -1) for size in (*_E4M3_MAGNITUDES[:-1], math.nan))
# ggml ignores the sign of NVFP4's scale, and takes the positive NaN as zero.
_HALF_UNSIGNED_E4M3 = tuple(size / 2 for size in (*_E4M3_MAGNITUDES[:-1], 0, *_E4M3_MAGNITUDES))


def dequantize(rows: Tensor, kind: TensorType) -> Tensor:
    """Converts a tensor's rows, as the file's bytes, to float32."""
    if kind.name in FLOATS:
        return rows.view(FLOATS[kind.name]).float()
    blocks = rows.reshape(-1, BLOCK_SIZES[kind][1])
    return _DECODERS[kind.name](blocks).reshape(len(rows), -1)


def _half(blocks: Tensor, offset: int) -> Tensor:
    """Returns the float16 at byte `offset` of each block."""
    return blocks[:, offset : offset + 2].contiguous().view(torch.float16).float()


@cache
def _table(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


def _look_up(values: tuple[float, ...], codes: Tensor) -> Tensor:
    return _table(values, codes.device)[codes.int()]


def _q2_k(blocks: Tensor) -> Tensor:
    factors, codes = blocks[:, :16, None], fields.q2_k_codes(blocks).view(-1, 16, 16)
    return _half(blocks, 80)[..., None] * (factors & 15) * codes - _half(blocks, 82)[..., None] * (
        factors >> 4
    )


def _q3_k(blocks: Tensor) -> Tensor:
    codes, factors = fields.q3_k_codes(blocks), fields.q3_k_factors(blocks)
    return (codes.view(-1, 16, 16).float() - 4) * (_half(blocks, 108) * (factors.float() - 32))[..., None]


def _iq4_xs(blocks: Tensor) -> Tensor:
    levels = _look_up(NON_LINEAR, fields.iq4_xs_codes(blocks)).view(-1, 8, 32)
    return levels * (_half(blocks, 0) * (fields.iq4_xs_factors(blocks).float() - 32))[..., None]


def _mxfp4(blocks: Tensor) -> Tensor:
    return _look_up(_HALF_E8M0, blocks[:, :1]) * _look_up(TWICE_E2M1, fields.nibbles(blocks))


def _q4_or_q5_k(blocks: Tensor, codes: Tensor) -> Tensor:
    factors = fields.q4_k_factors(blocks)
    scales, mins = _half(blocks, 0) * factors[:, 0], _half(blocks, 2) * factors[:, 1]
    return codes.view(-1, 8, 32) * scales[..., None] - mins[..., None]


def _q6_k(blocks: Tensor) -> Tensor:
    scales = _half(blocks, 208) * blocks[:, 192:208].view(torch.int8)
    return (fields.q6_k_codes(blocks).view(-1, 16, 16).float() - 32) * scales[..., None]


def _nvfp4(blocks: Tensor) -> Tensor:
    levels = _look_up(TWICE_E2M1, fields.nvfp4_codes(blocks)).view(-1, 4, 16)
    return levels * _look_up(_HALF_UNSIGNED_E4M3, blocks[:, :4, None])


def _from_codebook(name: str, blocks: Tensor) -> Tensor:
    scale, factors, indices, negative, divisor = CODEBOOK_FIELDS[name](blocks)
    levels = codebook(name, blocks.device)[indices].view(*negative.shape, -1)
    signs = (1 - 2 * negative.to(torch.int8))[..., None]
    levels = levels.add_(signs / 8) if name.startswith("IQ1") else levels.mul_(signs)
    return levels.view(*factors.shape, -1).mul_((_half(scale, 0) * (2 * factors + 1) / divisor)[..., None])


_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q8_0": lambda blocks: _half(blocks, 0) * blocks[:, 2:].view(torch.int8),
    "Q4_0": lambda blocks: _half(blocks, 0) * (fields.nibbles(blocks).float() - 8),
    "Q4_1": lambda blocks: _half(blocks, 0) * fields.nibbles(blocks) + _half(blocks, 2),
    "Q5_0": lambda blocks: _half(blocks, 0) * (fields.five_bits(blocks).float() - 16),
    "Q5_1": lambda blocks: _half(blocks, 0) * fields.five_bits(blocks) + _half(blocks, 2),
    "IQ4_NL": lambda blocks: _half(blocks, 0) * _look_up(NON_LINEAR, fields.nibbles(blocks)),
    "MXFP4": _mxfp4,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _q4_or_q5_k(blocks, fields.q4_k_codes(blocks)),
    "Q5_K": lambda blocks: _q4_or_q5_k(blocks, fields.q5_k_codes(blocks)),
    "Q6_K": _q6_k,
    "IQ4_XS": _iq4_xs,
    "TQ1_0": lambda blocks: _half(blocks, 52) * (fields.tq1_0_codes(blocks) - 1),
    "TQ2_0": lambda blocks: _half(blocks, 64) * (fields.tq2_0_codes(blocks).float() - 1),
    "Q1_0": lambda blocks: _half(blocks, 0) * (2 * fields.q1_0_codes(blocks).float() - 1),
    "Q2_0": lambda blocks: _half(blocks, 0) * (fields.q2_0_codes(blocks).float() - 1),
    "NVFP4": _nvfp4,
    "F8_E4M3": partial(_look_up, _E4M3),
    **{name: partial(_from_codebook, name) for name in CODEBOOK_FIELDS},
}
