"""Reads a tile of any layout in weight_layouts.py as float32, exactly.

One thread unpacks a row's whole group. `join` and `interleave` keep their result in the registers of the
thread that had their operands, which a broadcast does not promise.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda import weight_layouts
from layerline_shard.backends.cuda.kernels.low_bits import stored_quads, stored_scales
from layerline_shard.backends.quantization.dequantize import NON_LINEAR, TWICE_E2M1

PANEL = tl.constexpr(weight_layouts.PANEL_ROWS)
GROUP = tl.constexpr(weight_layouts.GROUP_COLUMNS)


def _as_words(levels: tuple[int, ...]) -> tl.constexpr:
    """Packs a table of sixteen levels four to a word, with 128 added to each."""
    data = bytes(level + 128 for level in levels)
    return tl.constexpr(
        tuple(int.from_bytes(data[i : i + 4], "little", signed=True) for i in range(0, 16, 4))
    )


_NON_LINEAR, _MICRO_FLOATS = _as_words(NON_LINEAR), _as_words(TWICE_E2M1)


@triton.jit
def load_weights(weights, codebook, row, group, groups, wanted, LAYOUT: tl.constexpr):
    """Returns a tile of weights as [G, R, 32], with zeros where `wanted` is false.

    `row` is [1, R] and `group` is [G, 1]. A row of the matrix has `groups` groups.
    """
    if LAYOUT.low_bits == 0:
        start = (row.to(tl.int64) * groups + group) * GROUP
        tile = tl.load(weights + start[:, :, None] + tl.arange(0, GROUP), wanted[:, :, None], other=0)
        if tile.dtype == tl.int16:
            tile = (tile.to(tl.int32) << 16).to(tl.float32, bitcast=True)
        elif tile.dtype == tl.uint8:
            bits = tile.to(tl.int32)
            tile = tl.where((bits & 127) == 127, float("nan"), _e4m3((bits & 127) | (bits & 128) << 1))
        tile = tile.to(tl.float32)
    else:
        levels, scale, offset = _unpacked(weights, codebook, row, group, groups, wanted, LAYOUT)
        parts = levels * scale[:, :, :, None]
        if LAYOUT.scale_bits == 32:
            parts += offset[:, :, :, None]
        tile = tl.reshape(parts, parts.shape[0], parts.shape[1], GROUP)
    return tile


@triton.jit
def multiply_groups(weights, codebook, row, group, groups, wanted, values, LAYOUT: tl.constexpr):
    """Returns the [G, R] sums of that tile times `values`, which are [G, 1, 32]. It scales only sums."""
    if LAYOUT.low_bits == 0:
        sums = tl.sum(load_weights(weights, codebook, row, group, groups, wanted, LAYOUT) * values, 2)
    else:
        levels, scale, offset = _unpacked(weights, codebook, row, group, groups, wanted, LAYOUT)
        parted = tl.reshape(values, values.shape[0], 1, levels.shape[2], levels.shape[3])
        parts = tl.sum(levels * parted, 3) * scale
        if LAYOUT.scale_bits == 32:
            parts += tl.sum(parted, 3) * offset
        sums = tl.sum(parts, 2)
    return sums


@triton.jit
def _unpacked(weights, codebook, row, group, groups, wanted, LAYOUT: tl.constexpr):
    """Returns the levels as [G, R, part, column], and the scale and offset of a group's one or two parts."""
    # Sizes are in words.
    BLOCK_GROUPS: tl.constexpr = LAYOUT.block_groups
    CODES: tl.constexpr = PANEL * (LAYOUT.low_bits + LAYOUT.high_bits)
    FACTORS: tl.constexpr = PANEL * LAYOUT.factor_bits // 32
    SCALES_AT: tl.constexpr = (
        PANEL * LAYOUT.stored_words if LAYOUT.stored_words else BLOCK_GROUPS * (CODES + FACTORS)
    )
    BLOCK: tl.constexpr = SCALES_AT + PANEL * LAYOUT.scale_bits // 32
    lane = row % PANEL
    block = weights + ((row // PANEL).to(tl.int64) * (groups // BLOCK_GROUPS) + group // BLOCK_GROUPS) * BLOCK
    group %= BLOCK_GROUPS
    scales = _field(block + SCALES_AT, lane, wanted, LAYOUT.scale_bits) if LAYOUT.scale_bits else lane
    if LAYOUT.stored_words:
        quads = stored_quads(block + lane, codebook, group, wanted, LAYOUT.stored_as)
        scale = stored_scales(block + lane, scales, group, wanted, LAYOUT.stored_as)
        offset = scale  # which is not used
    else:
        quads = _codes(block + group * CODES + lane, wanted, LAYOUT)
        scale, offset = _scales(scales, block + BLOCK_GROUPS * CODES + group * FACTORS, lane, wanted, LAYOUT)
    levels = _levels(quads, LAYOUT)
    PARTS: tl.constexpr = scale.shape[2]
    return tl.reshape(levels, levels.shape[0], levels.shape[1], PARTS, GROUP // PARTS), scale, offset


@triton.jit
def _codes(words, wanted, LAYOUT: tl.constexpr):
    quads = _quads(words, wanted, LAYOUT.low_bits)
    if LAYOUT.high_bits:
        quads |= _quads(words + PANEL * LAYOUT.low_bits, wanted, LAYOUT.high_bits) << LAYOUT.low_bits
    if LAYOUT.low_bits == 1:
        quads <<= 1
    return quads


@triton.jit
def _levels(quads, LAYOUT: tl.constexpr):
    pairs = tl.interleave(quads, quads >> 16)
    # Converting an integer to a float is slow, so each code is put into the mantissa of a power of two.
    if LAYOUT.table == "":
        first = ((pairs & 0xFF) | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + LAYOUT.zero)
        second = ((pairs & 0xFF00) | 0x47000000).to(tl.float32, bitcast=True) - (2.0**15 + LAYOUT.zero)
        levels = tl.interleave(first, second)
    else:
        TABLE: tl.constexpr = _NON_LINEAR if LAYOUT.table == "non_linear" else _MICRO_FLOATS
        codes = tl.interleave(pairs, pairs >> 8)
        odd = (codes & 4) != 0
        word = tl.where(
            (codes & 8) != 0, tl.where(odd, TABLE[3], TABLE[2]), tl.where(odd, TABLE[1], TABLE[0])
        )
        entries = (word >> ((codes & 3) << 3)) & 0xFF
        levels = (entries | 0x4B000000).to(tl.float32, bitcast=True) - (2.0**23 + LAYOUT.zero)
    return levels


@triton.jit
def _quads(words, wanted, BITS: tl.constexpr):
    """Returns [G, R, 8] words, each of which has four codes as its bytes."""
    if BITS == 1:
        quads = tl.load(words, wanted, other=0)
        quads = tl.join(quads, quads >> 4)
    else:
        quads = _words(words, wanted, BITS, PANEL)
        if BITS <= 4:
            quads = tl.interleave(quads, quads >> 4)
    if BITS <= 2:
        quads = tl.interleave(quads, quads >> 2)
    if BITS == 1:
        quads = tl.interleave(quads, quads >> 1)
    if BITS < 8:
        quads &= 0x01010101 * (2**BITS - 1)
    return quads


@triton.jit
def _words(first, wanted, COUNT: tl.constexpr, STEP: tl.constexpr):
    if COUNT == 2:
        words = tl.join(tl.load(first, wanted, other=0), tl.load(first + STEP, wanted, other=0))
    else:
        even = _words(first, wanted, COUNT // 2, 2 * STEP)
        words = tl.interleave(even, _words(first + STEP, wanted, COUNT // 2, 2 * STEP))
    return words


@triton.jit
def _field(words, lane, wanted, BITS: tl.constexpr):
    """Loads each row's field through a whole word, because nothing smaller can be prefetched."""
    if BITS == 32:
        field = tl.load(words + lane, wanted, other=0)
    else:
        field = (tl.load(words + lane // (32 // BITS), wanted, other=0) >> (lane * BITS % 32)) & (2**BITS - 1)
    return field


@triton.jit
def _e4m3(bits):
    """Widens E4M3 whose sign is in bit 8. It is a float16 with a narrower exponent, subnormals included."""
    return (bits << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _scales(scales, factor_words, lane, wanted, LAYOUT: tl.constexpr):
    if LAYOUT.scale_bits == 8:  # 2 ** (scales - 128), of which the least two are subnormal
        bits = tl.where(scales < 2, 0x200000 << (scales & 1), (scales - 1) << 23)
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = scales.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    offset = (scales >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)

    if LAYOUT.factor_bits == 16:
        both = _field(factor_words, lane, wanted, 16)
        if LAYOUT.scale_bits == 0:  # ggml ignores the sign, and takes the positive NaN as zero
            both = tl.join(both & 0xFF, both >> 8)
            scale = tl.where(both == 127, 0.0, _e4m3(both & 127) * 0.5)
        elif LAYOUT.scale_bits == 32:
            scale = tl.join(scale * (both & 15), scale * (both >> 8 & 15))
            offset = tl.join(offset * (both >> 4 & 15), offset * (both >> 12))
        else:
            scale = tl.join(scale * both.to(tl.int8), scale * (both >> 8).to(tl.int8))
    else:
        if LAYOUT.factor_bits == 12:
            low = _field(factor_words, lane, wanted, 8)
            high = _field(factor_words + PANEL // 4, lane, wanted, 4)
            scale, offset = scale * (low & 63), offset * (low >> 6 | high << 2)
        elif LAYOUT.factor_bits == 8:
            scale *= _field(factor_words, lane, wanted, 8).to(tl.int8)
        scale, offset = scale[:, :, None], offset[:, :, None]
    return scale, offset
