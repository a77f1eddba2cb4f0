"""From float32 to GGUF's bytes in plain torch: for the KV cache, and for weights that have no kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.gguf_header import TensorInfo
from layerline.models.tensor_types import WIDENED_TO, WIDENED_TYPES
from layerline_shard.backends.quantization.dequantize import FLOATS, dequantize

# Few enough that their float32 copies fit in what layerline.planner.memory_model allows a load.
_WIDENING_VALUES = 1 << 17


def quantize(rows: Tensor, kind: GGMLQuantizationType) -> Tensor:
    """The last dimension becomes bytes, rounded as ggml rounds them."""
    if kind.name in FLOATS:
        return rows.to(FLOATS[kind.name]).contiguous().view(torch.uint8)
    blocks = rows.unflatten(-1, (-1, 32))
    scales, codes = {"Q8_0": _eight_bits, "Q4_0": _four_bits}[kind.name](blocks)
    return torch.cat([scales.half().view(torch.uint8), codes], dim=-1).flatten(-2)


def widened(
    info: TensorInfo, rows: Iterable[NDArray[np.uint8]]
) -> tuple[TensorInfo, Iterable[NDArray[np.uint8]]]:
    """The tensor in a type that has kernels."""

    def converted() -> Iterator[NDArray[np.uint8]]:
        for some in rows:
            for few in torch.from_numpy(some).split(max(1, _WIDENING_VALUES // info.columns)):
                yield quantize(dequantize(few, info.type), WIDENED_TO).numpy()

    return (replace(info, type=WIDENED_TO), converted()) if info.type in WIDENED_TYPES else (info, rows)


def _divided(blocks: Tensor, scales: Tensor) -> Tensor:
    return blocks * torch.where(scales.abs() > 1e-32, scales.reciprocal(), 0)


def _eight_bits(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    scaled = _divided(blocks, scales)
    # Halves go away from zero, where torch.round takes them to the even side.
    return scales, (scaled.trunc() + (2 * scaled.frac()).trunc()).to(torch.int8).view(torch.uint8)


def _four_bits(blocks: Tensor) -> tuple[Tensor, Tensor]:
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8
    codes = (_divided(blocks, scales) + 8.5).clamp_(max=15).to(torch.uint8)
    return scales, codes[..., :16] | codes[..., 16:] << 4
