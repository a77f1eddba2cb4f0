"""Unpacks the types that a GPU holds in the file's own words: IQ1, IQ2, IQ3 and TQ1_0.

`words` is a tuple of a row's words in a block, and `INDEX` numbers a group within that block. A piece is
eight neighbouring columns, and a quad is a word with four neighbouring codes as its bytes.
"""

# A tuple's length depends on constants, and Triton allows no annotation for that.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from layerline_shard.backends.cuda import weight_layouts

_HEADER = tl.constexpr(weight_layouts.CODEBOOK_HEADER_WORDS)


@triton.jit
def stored_quads(words, codebook, INDEX: tl.constexpr, TYPE: tl.constexpr, PTX: tl.constexpr):
    """Returns the codes of a group's halves, as [..., 4] quads. No bits can index outside the codebook."""
    # Each of the four is the entries' address plus a thread's number. Loaded, they keep the quads whole.
    header = tl.load(codebook.to(tl.pointer_type(tl.int64)) + tl.arange(0, 4))
    piece = header.to(tl.int32) & 3
    if TYPE == "TQ1_0":
        early, late = _trits(words, piece, INDEX, 0), _trits(words, piece, INDEX, 1)
    else:
        pair = piece  # Only these types have 16 bits for each piece.
        if TYPE == "IQ2_XS" or TYPE == "IQ3_XXS" or TYPE == "IQ3_S":
            pair = tl.where(piece < 2, words[2 * INDEX], words[2 * INDEX + 1]) >> 16 * (piece & 1)
        first, second = _magnitudes(words, pair, piece, codebook, header, INDEX, TYPE, PTX)
        if TYPE == "IQ1_S" or TYPE == "IQ1_M":
            step = (_bits(words, 8, INDEX, 16) >> (15 if TYPE == "IQ1_S" else 4 * piece + 3) & 1) * 0x02020202
            quads = tl.join(first - step, second - step)
        else:
            negative = _signs(words, pair, piece, INDEX, TYPE)
            quads = tl.join(_negated(first, negative), _negated(second, negative >> 4))
        early, late = tl.split(
            tl.permute(tl.reshape(quads, quads.shape[0], quads.shape[1], 2, 4), 0, 1, 3, 2)
        )
    return early, late


@triton.jit
def stored_scales(words, scale, INDEX: tl.constexpr, TYPE: tl.constexpr):
    """Returns one scale for the group, or one for each half. `scale` is the block's own."""
    if TYPE == "IQ1_S":
        scales = (scale * _odd(_bits(words, 8, INDEX, 16) >> 12 & 7, 0.125),)
    elif TYPE == "IQ1_M":  # which scatters its scale over the top nibbles of its last four 16-bit numbers
        early, late = words[12], words[13]
        bits = (early >> 12 & 0xF) | (early >> 24 & 0xF0) | (late >> 4 & 0xF00) | (late >> 16 & 0xF000)
        scale = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        both = _bits(words, 12, INDEX // 2, 16) >> INDEX % 2 * 6
        scales = scale * _odd(both & 7, 0.125), scale * _odd(both >> 3 & 7, 0.125)
    elif TYPE == "IQ2_XXS":
        scales = (scale * _odd(words[2 * INDEX + 1] >> 28 & 15, 0.125),)
    elif TYPE == "IQ2_XS" or TYPE == "IQ2_S":
        both = _bits(words, 16 if TYPE == "IQ2_XS" else 18, INDEX, 8)
        scales = scale * _odd(both & 15, 0.125), scale * _odd(both >> 4, 0.125)
    elif TYPE == "IQ3_XXS":
        scales = (scale * _odd(words[16 + INDEX] >> 28 & 15, 0.25),)
    elif TYPE == "IQ3_S":
        scales = (scale * _odd(_bits(words, 26, INDEX, 4), 1.0),)
    else:
        scales = (scale,)
    return scales


@triton.jit
def _odd(factors, unit):
    return (2 * factors + 1).to(tl.float32) * unit


@triton.jit
def _bits(words, FIRST: tl.constexpr, INDEX: tl.constexpr, BITS: tl.constexpr):
    """Returns one of the fields of `BITS` bits that start at the word `FIRST`."""
    return words[FIRST + INDEX // (32 // BITS)] >> (INDEX * BITS % 32) & (2**BITS - 1)


@triton.jit
def _magnitudes(
    words, pair, piece, codebook, header, INDEX: tl.constexpr, TYPE: tl.constexpr, PTX: tl.constexpr
):
    """Returns a piece's two quads from the codebook, whose entries are quads for IQ3 and otherwise pieces."""
    if TYPE == "IQ3_XXS" or TYPE == "IQ3_S":
        first, second = pair & 0xFF, pair >> 8 & 0xFF
        if TYPE == "IQ3_S":
            high = _bits(words, 16, INDEX, 8) >> 2 * piece
            first, second = first | (high & 1) << 8, second | (high & 2) << 7
        first, second = _entry(codebook, header, first, 4, PTX), _entry(codebook, header, second, 4, PTX)
    else:
        if TYPE == "IQ2_XS":
            index = pair & 511
        else:
            index = words[2 * INDEX if TYPE == "IQ2_XXS" else INDEX] >> 8 * piece & 0xFF
        if TYPE == "IQ1_S" or TYPE == "IQ1_M":
            index |= (_bits(words, 8, INDEX, 16) >> (3 if TYPE == "IQ1_S" else 4) * piece & 7) << 8
        elif TYPE == "IQ2_S":
            index |= (_bits(words, 16, INDEX, 8) >> 2 * piece & 3) << 8
        entry = _entry(codebook, header, index, 8, PTX)
        first, second = entry.to(tl.int32), (entry >> 32).to(tl.int32)
    return first, second


@triton.jit
def _signs(words, pair, piece, INDEX: tl.constexpr, TYPE: tl.constexpr):
    """Returns a bit for each column of the piece, which is set if it is negative."""
    if TYPE == "IQ2_S" or TYPE == "IQ3_S":
        negative = words[(8 if TYPE == "IQ2_S" else 18) + INDEX] >> 8 * piece
    else:
        if TYPE == "IQ2_XS":
            negative = pair >> 9 & 127
        else:
            negative = words[2 * INDEX + 1 if TYPE == "IQ2_XXS" else 16 + INDEX] >> 7 * piece & 127
        # The eighth sign makes the number of negative ones even. The constant has each nibble's parity.
        negative |= (tl.full(negative.shape, 0x6996, tl.int32) >> ((negative ^ negative >> 4) & 15)) << 7
    return negative


@triton.jit
def _entry(codebook, header, index, BYTES: tl.constexpr, PTX: tl.constexpr):
    if not PTX:
        entry = tl.load(
            (codebook + _HEADER).to(tl.pointer_type(tl.int32 if BYTES == 4 else tl.int64)) + index
        )
    else:  # Triton would take a plain load through shared memory.
        place = (header & -4) + (BYTES * index).to(tl.uint32)
        if BYTES == 4:
            entry = tl.inline_asm_elementwise(
                "ld.global.nc.b32 $0, [$1];", "=r,l", [place], tl.int32, True, 1
            )
        else:
            entry = tl.inline_asm_elementwise(
                "ld.global.nc.b64 $0, [$1];", "=l,l", [place], tl.int64, True, 1
            )
    return entry


@triton.jit
def _negated(quad, negative):
    """Reflects about 128 each byte whose bit is set among the four lowest of `negative`."""
    ones = (negative & 15) * 0x204081 & 0x01010101
    return (quad ^ ones * 0xFF) + ones


@triton.jit
def _trits(words, thread, INDEX: tl.constexpr, HALF: tl.constexpr):
    """Returns quads of TQ1_0, in which a byte is a fraction whose digits in base 3 are codes.

    The first eight words give a digit to each of five groups. The next four words and the last fill the rest.
    """
    LATE: tl.constexpr = 2 * (INDEX - 5) + HALF
    if LATE == 5:
        word, power = words[12], tl.full(thread.shape, 0x1B090301, tl.int32) >> 8 * thread & 0xFF
    else:
        FIRST: tl.constexpr = 4 * HALF if LATE < 0 else 8
        odd, power = (thread & 1) != 0, 3 ** (INDEX if LATE < 0 else LATE)
        early, late = (
            tl.where(odd, words[FIRST + 1], words[FIRST]),
            tl.where(odd, words[FIRST + 3], words[FIRST + 2]),
        )
        word = tl.where(thread < 2, early, late)
    even_bytes, odd_bytes = (word & 0xFF00FF) * power & 0xFF00FF, (word >> 8 & 0xFF00FF) * power & 0xFF00FF
    return (even_bytes * 3 >> 8 & 0x30003) | (odd_bytes * 3 & 0x3000300)
