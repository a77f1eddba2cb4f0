"""Reads the layouts of weight_layouts.py, a group of 32 columns at a time and without loss.

A group is a sum of one or two terms, each of which is int8 levels times a scale for each row. Levels travel
as quads: words with four neighbouring columns as their bytes. A term's quads are [..., 4, 2], for four
threads and the group's two halves, which is how tensor cores want them.

Triton unpacks straight into a product's registers only if the quads come from loads and constants alone. An
`arange` or a scalar among their operands would send every weight through shared memory again.
"""

# A tuple's length depends on constants, and Triton allows no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from layerline_shard.backends.cuda import weight_layouts
from layerline_shard.backends.cuda.kernels.low_bits import stored_quads, stored_scales
from layerline_shard.backends.quantization.dequantize import NON_LINEAR, TWICE_E2M1

GROUP = tl.constexpr(weight_layouts.GROUP_COLUMNS)
_ONES, _SIGNS = tl.constexpr(0x01010101), tl.constexpr(-0x7F7F7F80)  # each byte's lowest and highest bit


def _as_words(levels: tuple[int, ...]) -> tl.constexpr:
    """Packs a table of sixteen levels four to a word."""
    data = bytes(level % 256 for level in levels)
    return tl.constexpr(
        tuple(int.from_bytes(data[i : i + 4], "little", signed=True) for i in range(0, 16, 4))
    )


_NON_LINEAR, _MICRO_FLOATS = _as_words(NON_LINEAR), _as_words(TWICE_E2M1)


@triton.jit
def load_floats(block):
    """Returns a group of floats as [..., 32]."""
    tile = tl.load(block[:, :, None] + tl.arange(0, GROUP))
    if tile.dtype == tl.int16:
        tile = (tile.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif tile.dtype == tl.uint8:
        bits = tile.to(tl.int32)
        tile = tl.where((bits & 127) == 127, float("nan"), _e4m3((bits & 127) | (bits & 128) << 1))
    return tile


@triton.jit
def group_terms(fields, lane, codebook, INDEX: tl.constexpr, LAYOUT: tl.constexpr, PTX: tl.constexpr):
    """Returns the terms of group number `INDEX` of the `fields`, less the offsets that `offsets_term` has."""
    factors = fields[2]
    scale, offset = _block_scales(fields[3][INDEX // LAYOUT.block_groups], lane, LAYOUT)
    if LAYOUT.stored_words:
        early, late = stored_quads(fields[0], codebook, INDEX, LAYOUT.stored_as, PTX)
        early, late = _less(early, LAYOUT.zero), _less(late, LAYOUT.zero)
        scales = stored_scales(factors, scale, INDEX, LAYOUT.stored_as)
    else:
        early, late = _quads(fields, INDEX, 0, LAYOUT, PTX), _quads(fields, INDEX, 1, LAYOUT, PTX)
        if LAYOUT.is_centred:
            scale *= 2.0 ** (LAYOUT.low_bits + LAYOUT.high_bits - 8)
        scales = _group_scales(factors, scale, INDEX, LAYOUT, PTX)

    if len(scales) == 2:
        nothing = tl.full(early.shape, 0, tl.int32)
        terms = (tl.join(early, nothing), scales[0]), (tl.join(nothing, late), scales[1])
    elif LAYOUT.scale_bits != 32 or LAYOUT.factor_bits == 12:
        terms = ((tl.join(early, late), scales[0]),)
    elif LAYOUT.factor_bits == 0:
        ones = tl.full((lane.shape[0], lane.shape[1], 4, 2), _ONES, tl.int32)
        terms = (tl.join(early, late), scale), (ones, offset)
    else:  # Both factors of Q2_K are small enough to go into levels.
        both = (factors[INDEX // 2] >> INDEX % 2 * 16)[:, :, None]
        levels = tl.join(early * (both & 15), late * (both >> 8 & 15))
        terms = (
            (levels, scale),
            (_for_all_threads((both >> 4 & 15) * _ONES, (both >> 12 & 15) * _ONES), offset),
        )
    return terms


@triton.jit
def offsets_term(fields, lane, LAYOUT: tl.constexpr):
    """Returns the offsets of a Q4_K or Q5_K block as a term, in which each thread has all eight groups'."""
    factors = fields[2]
    early = (factors[0] >> 6 & 3 * _ONES) | (factors[2] << 2 & 60 * _ONES)
    late = (factors[1] >> 6 & 3 * _ONES) | (factors[2] >> 2 & 60 * _ONES)
    return _for_all_threads(early[:, :, None], late[:, :, None]), _block_scales(fields[3][0], lane, LAYOUT)[1]


@triton.jit
def group_columns(IN_QUADS: tl.constexpr):
    """Returns the column at each place of a group, which for levels is each thread's two quads in turn."""
    place = tl.arange(0, GROUP)
    if IN_QUADS:
        place = tl.max_contiguous(tl.multiple_of(place // 4 % 2 * 16 + place // 8 * 4 + place % 4, 4), 4)
    return place


@triton.jit
def as_levels(quads, PTX: tl.constexpr):
    """Returns a term's quads as [..., 32] levels, in the order of `group_columns`."""
    quads = _opaque(quads, PTX)
    even = tl.join(quads.to(tl.int8), (quads >> 16).to(tl.int8))
    odd = tl.join((quads >> 8).to(tl.int8), (quads >> 24).to(tl.int8))
    return tl.reshape(tl.join(even, odd), quads.shape[0], quads.shape[1], GROUP)


@triton.jit
def group_weights(fields, lane, codebook, INDEX: tl.constexpr, LAYOUT: tl.constexpr):
    """Returns a group as [..., 32] float32, in the order of `group_columns`."""
    terms = group_terms(fields, lane, codebook, INDEX, LAYOUT, False)
    tile = as_levels(terms[0][0], False).to(tl.float32) * terms[0][1][:, :, None]
    if len(terms) == 2:
        tile += as_levels(terms[1][0], False).to(tl.float32) * terms[1][1][:, :, None]
    if LAYOUT.factor_bits == 12:
        quads, offset = offsets_term(fields, lane, LAYOUT)
        factor = tl.max(tl.split(quads)[INDEX // 4], 2) >> INDEX % 4 * 8 & 63
        tile += (factor.to(tl.float32) * offset)[:, :, None]
    return tile


@triton.jit
def _opaque(words, PTX: tl.constexpr):
    """Hides where `words` came from, or LLVM would redo that arithmetic for each of their bytes."""
    if PTX:
        words = tl.inline_asm_elementwise(
            "mov.b32 $0, $1;", "=r,r", [words], words.dtype, is_pure=True, pack=1
        )
    return words


@triton.jit
def _for_all_threads(early, late):
    return tl.broadcast_to(tl.join(early, late), early.shape[0], early.shape[1], 4, 2)


@triton.jit
def _quads(fields, INDEX: tl.constexpr, HALF: tl.constexpr, LAYOUT: tl.constexpr, PTX: tl.constexpr):
    """Returns half a group's levels as [..., 4] quads. A centred type's are at the top of their bytes."""
    LOW: tl.constexpr = LAYOUT.low_bits
    low, high = fields[0], fields[1]
    if LAYOUT.table != "":
        quads = _looked_up(
            low[INDEX], HALF, _NON_LINEAR if LAYOUT.table == "non_linear" else _MICRO_FLOATS, PTX
        )
    else:
        AT: tl.constexpr = 8 - LOW - LAYOUT.high_bits if LAYOUT.is_centred else int(LOW == 1)
        quads = _field(low, 2 * INDEX + HALF, LOW, AT)
        if LAYOUT.high_bits and LAYOUT.block_groups == 1:
            quads |= ((high[INDEX].to(tl.int32) >> 4 * HALF & 15) * 0x204081 & _ONES) << AT + LOW
        elif LAYOUT.high_bits:
            quads |= _field(high, 2 * INDEX + HALF, LAYOUT.high_bits, AT + LOW)
        if LAYOUT.zero and not LAYOUT.is_centred:
            quads = _less(quads, LAYOUT.zero)
    return quads


@triton.jit
def _field(slabs, QUAD: tl.constexpr, BITS: tl.constexpr, AT: tl.constexpr):
    """Takes a thread's quad number `QUAD` of a field with `BITS` bits, and moves those to bit `AT`."""
    quads = slabs[QUAD * BITS // 8]
    SHIFT: tl.constexpr = QUAD * BITS % 8 - AT
    if BITS < 8:
        MASK: tl.constexpr = (((2**BITS - 1) << AT) * 0x01010101 + 2**31) % 2**32 - 2**31
        quads = quads.to(tl.uint32, bitcast=True)
        quads = (quads >> SHIFT if SHIFT >= 0 else quads << -SHIFT).to(tl.int32, bitcast=True) & MASK
    return quads


@triton.jit
def _less(quads, ZERO: tl.constexpr):
    """Subtracts `ZERO` from each byte, with no borrow between them."""
    return (quads + (128 - ZERO) * _ONES) ^ _SIGNS


@triton.jit
def _looked_up(word, HALF: tl.constexpr, TABLE: tl.constexpr, PTX: tl.constexpr):
    """Returns the table's entries for the four codes in one half of `word`."""
    if PTX:
        within, upper = (word & 0x77777777) >> 16 * HALF, ((word >> 1 & 0x44444444) | 0x32103210) >> 16 * HALF
        zero = tl.full(word.shape, 0, tl.int32)
        low, high = (
            _permuted(zero + TABLE[0], zero + TABLE[1], within),
            _permuted(zero + TABLE[2], zero + TABLE[3], within),
        )
        quads = _permuted(low, high, upper)
    else:
        quads = tl.full(word.shape, 0, tl.int32)
        for byte in tl.static_range(4):
            code = word >> 16 * HALF + 4 * byte
            odd = (code & 4) != 0
            part = tl.where(
                (code & 8) != 0, tl.where(odd, TABLE[3], TABLE[2]), tl.where(odd, TABLE[1], TABLE[0])
            )
            quads |= (part >> ((code & 3) << 3) & 0xFF) << 8 * byte
    return quads


@triton.jit
def _permuted(low, high, nibbles):
    """Picks four of the eight bytes of `low` and `high`, by the low four of `nibbles`."""
    return tl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, nibbles], tl.int32, is_pure=True, pack=1
    )


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e4m3(bits):
    """Widens E4M3 whose sign is in bit 8. It is a float16 with a narrower exponent, subnormals included."""
    return _half(bits << 7) * 256


@triton.jit
def _block_scales(bits, lane, LAYOUT: tl.constexpr):
    """Returns a block's scale and its offset, either of which is meaningless if the type lacks it."""
    BITS: tl.constexpr = LAYOUT.scale_bits
    if BITS < 32:
        bits >>= lane * BITS % 32
    if BITS == 8:  # 2 ** (bits - 128), of which the least two are subnormal
        bits &= 0xFF
        scale = tl.where(bits < 2, 0x200000 << (bits & 1), (bits - 1) << 23).to(tl.float32, bitcast=True)
    else:
        scale = _half(bits)
    return scale, _half(bits >> 16)


@triton.jit
def _group_scales(factors, scale, INDEX: tl.constexpr, LAYOUT: tl.constexpr, PTX: tl.constexpr):
    """Returns one scale for the group, or one for each half."""
    if LAYOUT.factor_bits == 16 and LAYOUT.scale_bits != 32:
        both = factors[INDEX // 2] >> INDEX % 2 * 16
        if LAYOUT.scale_bits == 0:
            scales = _unsigned_e4m3(both & 0xFF), _unsigned_e4m3(both >> 8 & 0xFF)
        else:
            scales = scale * both.to(tl.int8), scale * (both >> 8).to(tl.int8)
    elif LAYOUT.factor_bits == 12:
        clean = _opaque(factors[INDEX // 4] & 63 * _ONES, PTX)
        scales = (scale * (clean >> INDEX % 4 * 8).to(tl.int8),)
    elif LAYOUT.factor_bits == 8:
        scales = (scale * (factors[INDEX // 4] >> INDEX % 4 * 8).to(tl.int8),)
    else:
        scales = (scale,)
    return scales


@triton.jit
def _unsigned_e4m3(bits):
    """Widens NVFP4's scale as ggml does, which ignores the sign and takes the positive NaN as zero."""
    return tl.where(bits == 127, 0.0, _e4m3(bits & 127) * 0.5)
