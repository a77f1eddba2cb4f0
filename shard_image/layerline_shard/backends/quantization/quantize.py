"""Quantises float32 to GGUF's bytes in plain torch, for the KV cache."""

import torch
from torch import Tensor

from layerline.models.ggml_types import TensorType
from layerline_shard.backends.quantization.dequantize import FLOATS


def quantize(rows: Tensor, kind: TensorType) -> Tensor:
    """Converts the last dimension of `rows` to bytes of `kind`, rounding as ggml does."""
    if kind.name in FLOATS:
        return rows.to(FLOATS[kind.name]).contiguous().view(torch.uint8)
    blocks = rows.unflatten(-1, (-1, 32))
    scales, codes = {"Q8_0": _q8_0, "Q4_0": _q4_0}[kind.name](blocks)
    return torch.cat([scales.half().view(torch.uint8), codes], dim=-1).flatten(-2)


def _divided(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks * torch.where(scales.abs() > 1e-32, scales.reciprocal(), 0)


def _q8_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    scaled = _divided(blocks, scales)
    # Ties round away from zero, as in ggml. `torch.round` would round them to even.
    return scales, (scaled.trunc() + (2 * scaled.frac()).trunc()).to(torch.int8).view(torch.uint8)


def _q4_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (_divided(blocks, scales) + 8.5).clamp_(max=15).to(torch.uint8)
    return scales, codes[..., :16] | codes[..., 16:] << 4
