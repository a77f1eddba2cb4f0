"""Unpacks the types that a GPU holds in the file's own words: IQ1, IQ2, IQ3 and TQ1_0.

`words` points at a row's first word in a block, and `group` counts within that block. A piece is eight
neighbouring columns, and a quad is a word with four neighbouring codes as its bytes.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda import weight_layouts

PANEL = tl.constexpr(weight_layouts.PANEL_ROWS)


@triton.jit
def stored_quads(words, codebook, group, wanted, TYPE: tl.constexpr):
    """Returns a group's codes as [G, R, 8] quads."""
    if TYPE == "TQ1_0":
        quads = _trits(words, group, wanted, 0, 1)
    else:
        indices, high, signs = _group_fields(words, group, wanted, TYPE)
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
def stored_scales(words, halves, group, wanted, TYPE: tl.constexpr):
    """Returns the scales of a group's one or two parts. `halves` has the bits of the block's own scale."""
    if TYPE == "IQ1_M":  # which scatters them over the top nibbles of its last four 16-bit numbers
        early, late = _word(words, 12, wanted), _word(words, 13, wanted)
        halves = (early >> 12 & 0xF) | (early >> 24 & 0xF0) | (late >> 4 & 0xF00) | (late >> 16 & 0xF000)
    scale = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)[:, :, None]
    if TYPE == "IQ1_S":
        scale *= _odd(_bits(words, 8, group, 16, wanted) >> 12 & 7, 0.125)[:, :, None]
    elif TYPE == "IQ1_M":
        both = _bits(words, 12, group // 2, 16, wanted) >> group % 2 * 6
        scale = scale * _odd(tl.join(both, both >> 3) & 7, 0.125)
    elif TYPE == "IQ2_XXS":
        scale *= _odd(_word(words, 2 * group + 1, wanted) >> 28 & 15, 0.125)[:, :, None]
    elif TYPE == "IQ2_XS" or TYPE == "IQ2_S":
        both = _bits(words, 16 if TYPE == "IQ2_XS" else 18, group, 8, wanted)
        scale = scale * _odd(tl.join(both, both >> 4) & 15, 0.125)
    elif TYPE == "IQ3_XXS":
        scale *= _odd(_word(words, 16 + group, wanted) >> 28 & 15, 0.25)[:, :, None]
    elif TYPE == "IQ3_S":
        scale *= _odd(_bits(words, 26, group, 4, wanted), 1.0)[:, :, None]
    return scale


@triton.jit
def _odd(factors, unit):
    return (2 * factors + 1).to(tl.float32) * unit


@triton.jit
def _word(words, index, wanted):
    return tl.load(words + index * PANEL, wanted, other=0)


@triton.jit
def _bits(words, first, index, BITS: tl.constexpr, wanted):
    """Loads one of the fields of `BITS` bits that start at the word `first`."""
    return _word(words, first + index // (32 // BITS), wanted) >> (index * BITS % 32) & (2**BITS - 1)


@triton.jit
def _group_fields(words, group, wanted, TYPE: tl.constexpr):
    """Loads a group's indices as two words, their high bits, and its signs. Some types lack some of them."""
    if TYPE == "IQ1_S" or TYPE == "IQ1_M":
        first, high = _word(words, group, wanted), _bits(words, 8, group, 16, wanted)
        second, signs = first, high
    elif TYPE == "IQ2_S":
        first, high = _word(words, group, wanted), _bits(words, 16, group, 8, wanted)
        second, signs = first, _word(words, 8 + group, wanted)
    else:
        first, second = _word(words, 2 * group, wanted), _word(words, 2 * group + 1, wanted)
        high, signs = second, second
        if TYPE == "IQ3_XXS":
            signs = _word(words, 16 + group, wanted)
        elif TYPE == "IQ3_S":
            high, signs = _bits(words, 16, group, 8, wanted), _word(words, 18 + group, wanted)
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
def _trits(words, group, wanted, FIRST: tl.constexpr, STEP: tl.constexpr):
    """Returns every `STEP`th quad of TQ1_0, in which a byte is a fraction whose digits in base 3 are codes.

    The first eight words give a digit to each of five groups. The next four words and the last fill the rest.
    """
    if STEP == 4:
        quads = tl.join(_trit_quad(words, group, wanted, FIRST), _trit_quad(words, group, wanted, FIRST + 4))
    else:
        even = _trits(words, group, wanted, FIRST, 2 * STEP)
        quads = tl.interleave(even, _trits(words, group, wanted, FIRST + STEP, 2 * STEP))
    return quads


@triton.jit
def _trit_quad(words, group, wanted, QUAD: tl.constexpr):
    late = (group - 5) * 8 + QUAD
    word = _word(words, tl.where(late < 0, QUAD, tl.where(late < 20, 8 + QUAD % 4, 12)), wanted)
    digit = tl.where(late < 0, group, tl.where(late < 20, late // 4, QUAD % 4))
    power = tl.where(digit == 4, 81, 0x1B090301 >> digit % 4 * 8 & 0xFF)
    even, odd = (word & 0xFF00FF) * power & 0xFF00FF, (word >> 8 & 0xFF00FF) * power & 0xFF00FF
    return (even * 3 >> 8 & 0x30003) | (odd * 3 & 0x3000300)
