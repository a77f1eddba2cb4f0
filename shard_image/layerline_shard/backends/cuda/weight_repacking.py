"""Repacks GGUF's blocks without loss into the panels of weight_layouts.py, in torch on the device."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from layerline.models.ggml_types import BLOCK_SIZES, TensorType
from layerline_shard.backends.cuda.weight_layouts import GROUP_COLUMNS, LAYOUTS, PANEL_ROWS, Layout
from layerline_shard.backends.quantization import block_fields as stored


class _Fields(NamedTuple):
    """A tensor type's unpacked fields, as bytes with a row for each block."""

    codes: Tensor  # one for each column
    scales: Tensor
    factors: Tensor | None = None  # whole words of them


def repacked(rows: Tensor, kind: TensorType) -> Tensor:
    """Converts the file's rows for whole panels into a row of bytes for each panel."""
    panels, layout = len(rows) // PANEL_ROWS, LAYOUTS[kind.name]
    size = BLOCK_SIZES[kind][1]
    if layout.element:
        return functional.pad(rows, (0, -rows.shape[1] % (GROUP_COLUMNS * size))).reshape(panels, -1)
    blocks = rows.view(panels, PANEL_ROWS, -1, size).transpose(1, 2).reshape(-1, size)
    if layout.stored_as:
        return _side_by_side(blocks, layout).view(panels, -1)
    fields, count = _FIELDS[kind.name](blocks), len(blocks) // PANEL_ROWS
    codes = (fields.codes ^ layout.zero if layout.is_centred else fields.codes).reshape(count, PANEL_ROWS, -1)
    parts = [_nibble_slabs(codes) if layout.table else _slabs(codes, layout.low_bits)]
    if layout.high_bits:
        high = codes >> layout.low_bits
        parts.append(_slabs(high, layout.high_bits) if layout.block_groups > 1 else _thread_bytes(high))
    if fields.factors is not None:
        parts.append(fields.factors.reshape(count, PANEL_ROWS, -1, 4).transpose(1, 2))
    return torch.cat(
        [part.reshape(count, -1) for part in (*parts, fields.scales) if part.numel()], dim=1
    ).view(panels, -1)


def _side_by_side(blocks: Tensor, layout: Layout) -> Tensor:
    """Interleaves the words of each 16 blocks, and puts their scales after them."""
    size, rows = layout.scale_bits // 8, blocks.unflatten(0, (-1, PANEL_ROWS))
    if layout.stored_as == "TQ1_0":  # whose scale comes last
        rows = rows.roll(size, 2)
    words = rows[..., size:].unflatten(2, (-1, 4)).transpose(1, 2)
    return torch.cat([words.flatten(1), rows[..., :size].flatten(1)], dim=1)


def _packed(fields: Tensor, dim: int, bits: int) -> Tensor:
    """Packs the fields along `dim`, which have `bits` bits, into a byte from its low end."""
    packed, *others = fields.unbind(dim)
    for index, other in enumerate(others, 1):
        packed = packed | other << index * bits
    return packed


def _slabs(codes: Tensor, bits: int) -> Tensor:
    """Packs the low `bits` bits of [block, row, column] codes as [block, slab, row, 16] bytes."""
    return _packed((codes & (1 << bits) - 1).unflatten(2, (-1, 8 // bits, 16)), 3, bits).transpose(1, 2)


def _nibble_slabs(codes: Tensor) -> Tensor:
    """Packs codes as [block, group, row, thread, half, 2] bytes."""
    return _packed(codes.unflatten(2, (-1, 2, 4, 2, 2)), 6, 4).permute(0, 2, 1, 4, 3, 5)


def _thread_bytes(bits: Tensor) -> Tensor:
    """Packs one group's single bits as [block, row, thread] bytes."""
    return _packed(_packed(bits.unflatten(2, (2, 4, 4)), 4, 1), 2, 4)


def _with_negated_offset(halves: Tensor) -> Tensor:
    return torch.cat([halves[:, :3], halves[:, 3:] ^ 0x80], dim=1)


def _q2_k(blocks: Tensor) -> _Fields:
    return _Fields(stored.q2_k_codes(blocks), _with_negated_offset(blocks[:, 80:]), blocks[:, :16])


def _q3_k(blocks: Tensor) -> _Fields:
    return _Fields(stored.q3_k_codes(blocks), blocks[:, 108:], stored.q3_k_factors(blocks) - 32)


def _parted(blocks: Tensor, codes: Tensor) -> _Fields:
    """Packs eight bytes of a scale's factor and an offset's low two bits, then the offsets' high nibbles."""
    scales, offsets = stored.q4_k_factors(blocks).unbind(1)
    high = _packed((offsets >> 2).unflatten(1, (2, 4)), 1, 4)
    return _Fields(
        codes, _with_negated_offset(blocks[:, :4]), torch.cat([scales | offsets << 6, high], dim=1)
    )


def _iq4_xs(blocks: Tensor) -> _Fields:
    return _Fields(stored.iq4_xs_codes(blocks), blocks[:, :2], stored.iq4_xs_factors(blocks) - 32)


_FIELDS: dict[str, Callable[[Tensor], _Fields]] = {
    "Q8_0": lambda blocks: _Fields(blocks[:, 2:] ^ 0x80, blocks[:, :2]),
    "Q4_0": lambda blocks: _Fields(stored.nibbles(blocks), blocks[:, :2]),
    "Q4_1": lambda blocks: _Fields(stored.nibbles(blocks), blocks[:, :4]),
    "Q5_0": lambda blocks: _Fields(stored.five_bits(blocks), blocks[:, :2]),
    "Q5_1": lambda blocks: _Fields(stored.five_bits(blocks), blocks[:, :4]),
    "IQ4_NL": lambda blocks: _Fields(stored.nibbles(blocks), blocks[:, :2]),
    "MXFP4": lambda blocks: _Fields(stored.nibbles(blocks), blocks[:, :1]),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda blocks: _parted(blocks, stored.q4_k_codes(blocks)),
    "Q5_K": lambda blocks: _parted(blocks, stored.q5_k_codes(blocks)),
    "Q6_K": lambda blocks: _Fields(stored.q6_k_codes(blocks), blocks[:, 208:], blocks[:, 192:208]),
    "IQ4_XS": _iq4_xs,
    "NVFP4": lambda blocks: _Fields(stored.nvfp4_codes(blocks), blocks[:, :0], blocks[:, :4]),
    "Q1_0": lambda blocks: _Fields(stored.q1_0_codes(blocks), blocks[:, :2]),
    "Q2_0": lambda blocks: _Fields(stored.q2_0_codes(blocks), blocks[:, :2]),
    "TQ2_0": lambda blocks: _Fields(stored.tq2_0_codes(blocks), blocks[:, 64:]),
}
