"""Unpacks the types that a GPU holds in the file's own words: IQ1, IQ2, IQ3 and TQ1_0.

`words` points at a row's first word in a block, and `INDEX` numbers a group within that block. A piece is
eight neighbouring columns, and a quad is a word with four neighbouring codes as its bytes.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda import weight_layouts

PANEL = tl.constexpr(weight_layouts.PANEL_ROWS)


@triton.jit
def stored_quads(words, codebook, INDEX: tl.constexpr, TYPE: tl.constexpr):
    """Returns a group's codes as [..., 8] quads."""
    if TYPE == "TQ1_0":
        quads = _trits(words, INDEX, 0, 1)
    else:
        indices, high, signs = _group_fields(words, INDEX, TYPE)
        low0, high0 = _piece(codebook, indices, high, signs, 0, TYPE)
        low1, high1 = _piece(codebook, indices, high, signs, 1, TYPE)
        low2, high2 = _piece(codebook, indices, high, signs, 2, TYPE)
        low3, high3 = _piece(codebook, indices, high, signs, 3, TYPE)
        quads = tl.interleave(
            tl.interleave(tl.join(low0, low2), tl.join(low1, low3)),
            tl.interleave(tl.join(high0, high2), tl.join(high1, high3)),
        )
    return quads


@triton.jit
def stored_scales(words, scale, INDEX: tl.constexpr, TYPE: tl.constexpr):
    """Returns one scale for the group, or one for each half. `scale` is the block's own."""
    if TYPE == "IQ1_S":
        scales = (scale * _odd(_bits(words, 8, INDEX, 16) >> 12 & 7, 0.125),)
    elif TYPE == "IQ1_M":  # which scatters its scale over the top nibbles of its last four 16-bit numbers
        early, late = _word(words, 12), _word(words, 13)
        bits = (early >> 12 & 0xF) | (early >> 24 & 0xF0) | (late >> 4 & 0xF00) | (late >> 16 & 0xF000)
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        both = _bits(words, 12, INDEX // 2, 16) >> INDEX % 2 * 6
        scales = scale * _odd(both & 7, 0.125), scale * _odd(both >> 3 & 7, 0.125)
    elif TYPE == "IQ2_XXS":
        scales = (scale * _odd(_word(words, 2 * INDEX + 1) >> 28 & 15, 0.125),)
    elif TYPE == "IQ2_XS" or TYPE == "IQ2_S":
        both = _bits(words, 16 if TYPE == "IQ2_XS" else 18, INDEX, 8)
        scales = scale * _odd(both & 15, 0.125), scale * _odd(both >> 4, 0.125)
    elif TYPE == "IQ3_XXS":
        scales = (scale * _odd(_word(words, 16 + INDEX) >> 28 & 15, 0.25),)
    elif TYPE == "IQ3_S":
        scales = (scale * _odd(_bits(words, 26, INDEX, 4), 1.0),)
    else:
        scales = (scale,)
    return scales


@triton.jit
def _odd(factors, unit):
    return (2 * factors + 1).to(tl.float32) * unit


@triton.jit
def _word(words, INDEX: tl.constexpr):
    return tl.load(words + INDEX * PANEL)


@triton.jit
def _bits(words, FIRST: tl.constexpr, INDEX: tl.constexpr, BITS: tl.constexpr):
    """Loads one of the fields of `BITS` bits that start at the word `FIRST`."""
    return _word(words, FIRST + INDEX // (32 // BITS)) >> (INDEX * BITS % 32) & (2**BITS - 1)


@triton.jit
def _group_fields(words, INDEX: tl.constexpr, TYPE: tl.constexpr):
    """Loads a group's indices as two words, their high bits, and its signs. Some types lack some of them."""
    if TYPE == "IQ1_S" or TYPE == "IQ1_M":
        first, high = _word(words, INDEX), _bits(words, 8, INDEX, 16)
        second, signs = first, high
    elif TYPE == "IQ2_S":
        first, high = _word(words, INDEX), _bits(words, 16, INDEX, 8)
        second, signs = first, _word(words, 8 + INDEX)
    else:
        first, second = _word(words, 2 * INDEX), _word(words, 2 * INDEX + 1)
        high, signs = second, second
        if TYPE == "IQ3_XXS":
            signs = _word(words, 16 + INDEX)
        elif TYPE == "IQ3_S":
            high, signs = _bits(words, 16, INDEX, 8), _word(words, 18 + INDEX)
    return (first, second), high, signs


@triton.jit
def _piece(codebook, indices, high, signs, PIECE: tl.constexpr, TYPE: tl.constexpr):
    """Returns a piece's two quads. No bits can make an index that is outside the codebook."""
    pair = indices[PIECE // 2] >> PIECE % 2 * 16 & 0xFFFF
    if TYPE == "IQ3_XXS" or TYPE == "IQ3_S":
        first, second = pair & 0xFF, pair >> 8
        if TYPE == "IQ3_S":
            first, second = first | (high >> 2 * PIECE & 1) << 8, second | (high >> 2 * PIECE & 2) << 7
        first, second = tl.load(codebook + first), tl.load(codebook + second)
    else:
        index = indices[0] >> 8 * PIECE & 0xFF
        if TYPE == "IQ1_S":
            index |= (high >> 3 * PIECE & 7) << 8
        elif TYPE == "IQ1_M":
            index |= (high >> 4 * PIECE & 7) << 8
        elif TYPE == "IQ2_XS":
            index = pair & 511
        elif TYPE == "IQ2_S":
            index |= (high >> 2 * PIECE & 3) << 8
        entry = tl.load(codebook.to(tl.pointer_type(tl.int64)) + index)
        first, second = entry.to(tl.int32), (entry >> 32).to(tl.int32)

    if TYPE == "IQ1_S" or TYPE == "IQ1_M":
        step = (signs >> (15 if TYPE == "IQ1_S" else 4 * PIECE + 3) & 1) * 0x02020202
        first, second = first - step, second - step
    else:
        if TYPE == "IQ2_S" or TYPE == "IQ3_S":
            negative = signs >> 8 * PIECE
        else:  # The eighth sign makes the number of negative ones even.
            negative = pair >> 9 if TYPE == "IQ2_XS" else signs >> 7 * PIECE & 127
            parity = negative ^ negative >> 4
            parity ^= parity >> 2
            negative |= (parity ^ parity >> 1) << 7
        first, second = _negated(first, negative), _negated(second, negative >> 4)
    return first, second


@triton.jit
def _negated(quad, negative):
    """Reflects about 128 each byte whose bit is set among the four lowest of `negative`."""
    ones = (negative & 15) * 0x204081 & 0x01010101
    return (quad ^ ones * 0xFF) + ones


@triton.jit
def _trits(words, INDEX: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Returns every `STEP`th quad of TQ1_0, in which a byte is a fraction whose digits in base 3 are codes.

    The first eight words give a digit to each of five groups. The next four words and the last fill the rest.
    """
    if STEP == 4:
        quads = tl.join(_trit_quad(words, INDEX, FIRST), _trit_quad(words, INDEX, FIRST + 4))
    else:
        even = _trits(words, INDEX, FIRST, 2 * STEP)
        quads = tl.interleave(even, _trits(words, INDEX, FIRST + STEP, 2 * STEP))
    return quads


@triton.jit
def _trit_quad(words, INDEX: tl.constexpr, QUAD: tl.constexpr):
    LATE: tl.constexpr = (INDEX - 5) * 8 + QUAD
    word = _word(words, QUAD if LATE < 0 else 8 + QUAD % 4 if LATE < 20 else 12)
    POWER: tl.constexpr = 3 ** (INDEX if LATE < 0 else LATE // 4 if LATE < 20 else QUAD % 4)
    even, odd = (word & 0xFF00FF) * POWER & 0xFF00FF, (word >> 8 & 0xFF00FF) * POWER & 0xFF00FF
    return (even * 3 >> 8 & 0x30003) | (odd * 3 & 0x3000300)
