"""Reads and writes KV pages in the layout of `LayerCache`, so that a CPU shard can take them over.

`head` points at each row's head in its page, and `slot` is the row's place there. FORMAT is a `KvFormat`.
"""

import triton
import triton.language as tl

from layerline.protocol.plan import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)


@triton.jit
def load_rows(head, slot, wanted, first, WIDTH: tl.constexpr, FORMAT: tl.constexpr):
    """Loads WIDTH dimensions from `first` on, with zeros past a row's end.

    The result is float16, unless the stored type has a wider range.
    """
    if FORMAT.kind == "Q8_0" or FORMAT.kind == "Q4_0":
        # With the blocks outermost, a thread has many blocks of few rows, and so few addresses to hold.
        block = first // 32 + tl.arange(0, WIDTH // 32)[:, None]
        wanted = wanted[None, :] & (block < FORMAT.size // 32)
        scales, codes, step = _block_places(head[None, :], slot[None, :], block, FORMAT)
        COUNT: tl.constexpr = 32 if FORMAT.kind == "Q8_0" else 16
        if FORMAT.by_column:
            packed = tl.load(codes[:, :, None] + tl.arange(0, COUNT) * step, wanted[:, :, None], other=0)
        else:
            pairs = codes.to(tl.pointer_type(tl.uint16))[:, :, None] + tl.arange(0, COUNT // 2)
            both = tl.load(pairs, wanted[:, :, None], other=0)
            packed = tl.interleave(both.to(tl.uint8), (both >> 8).to(tl.uint8))
        if FORMAT.kind == "Q8_0":
            levels = packed.to(tl.int8, bitcast=True)
        else:
            nibbles = tl.permute(tl.join(packed & 15, packed >> 4), 0, 1, 3, 2)
            levels = tl.reshape(nibbles, WIDTH // 32, slot.shape[0], 32).to(tl.int8) - 8
        rows = levels.to(tl.float16) * tl.load(scales, wanted, other=0.0)[:, :, None]
        rows = tl.reshape(tl.permute(rows, 1, 0, 2), slot.shape[0], WIDTH)
    else:
        dimension = first + tl.arange(0, WIDTH)
        wanted = wanted[:, None] & (dimension < FORMAT.size)
        rows = tl.load(_float_places(head, slot, dimension, FORMAT), wanted, other=0)
        if FORMAT.kind == "BF16":
            rows = (rows.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return rows


@triton.jit
def store_rows(head, slot, wanted, rows, FORMAT: tl.constexpr):
    """Stores rows in the cache's type, rounding as ggml does."""
    WIDTH: tl.constexpr = rows.shape[1]
    if FORMAT.kind == "Q8_0" or FORMAT.kind == "Q4_0":
        block = tl.arange(0, WIDTH // 32)
        wanted = wanted[:, None] & (block < FORMAT.size // 32)
        scales, codes, step = _block_places(head[:, None], slot[:, None], block, FORMAT)
        scale, packed = quantized(tl.reshape(rows, rows.shape[0], WIDTH // 32, 32), FORMAT.kind)
        tl.store(scales, scale.to(tl.float16), wanted)
        tl.store(codes[:, :, None] + tl.arange(0, packed.shape[2]) * step, packed, wanted[:, :, None])
    else:
        if FORMAT.kind == "BF16":
            rows = as_bfloat16(rows)
        elif FORMAT.kind == "F16":
            rows = rows.to(tl.float16)
        dimension = tl.arange(0, WIDTH)
        tl.store(
            _float_places(head, slot, dimension, FORMAT), rows, wanted[:, None] & (dimension < FORMAT.size)
        )


@triton.jit
def _float_places(head, slot, dimension, FORMAT: tl.constexpr):
    if FORMAT.kind == "F32":
        start = (head + FORMAT.first_byte).to(tl.pointer_type(tl.float32))
    elif FORMAT.kind == "F16":
        start = (head + FORMAT.first_byte).to(tl.pointer_type(tl.float16))
    else:
        start = (head + FORMAT.first_byte).to(tl.pointer_type(tl.int16))
    if FORMAT.by_column:
        places = (start + slot)[:, None] + dimension * PAGE
    else:
        places = (start + slot * FORMAT.size)[:, None] + dimension
    return places


@triton.jit
def _block_places(head, slot, block, FORMAT: tl.constexpr):
    """Returns pointers to each block's scale and first byte of codes, and the step between those bytes."""
    BYTES: tl.constexpr = 34 if FORMAT.kind == "Q8_0" else 18
    if FORMAT.by_column:
        start = head + FORMAT.first_byte + block * (PAGE * BYTES)
        scales, codes = start + 2 * slot, start + 2 * PAGE + slot
    else:
        scales = head + FORMAT.first_byte + slot * (FORMAT.size // 32 * BYTES) + block * BYTES
        codes = scales + 2
    return scales.to(tl.pointer_type(tl.float16)), codes, PAGE if FORMAT.by_column else 1


@triton.jit
def as_bfloat16(values):
    """Returns the bits of `values` as bfloat16, rounded to the nearest even."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def quantized(blocks, KIND: tl.constexpr):
    """Returns the scales and the bytes of codes for values that are [row, block, 32]."""
    peak = tl.max(tl.abs(blocks), 2)
    if KIND == "Q8_0":
        scale = tl.div_rn(peak, 127.0)
    else:
        within = tl.arange(0, 32)
        first = tl.min(tl.where(tl.abs(blocks) == peak[:, :, None], within, 32), 2)
        scale = tl.sum(tl.where(within == first[:, :, None], blocks, 0.0), 2) * -0.125
    scaled = blocks * tl.where(tl.abs(scale) > 1e-32, tl.div_rn(1.0, scale), 0.0)[:, :, None]
    if KIND == "Q8_0":
        whole = scaled.to(tl.int32)
        packed = whole + (2 * (scaled - whole)).to(tl.int32)  # halves go away from zero
    else:
        codes = tl.reshape(
            tl.minimum((scaled + 8.5).to(tl.int32), 15), blocks.shape[0], blocks.shape[1], 2, 16
        )
        packed = tl.sum(codes << 4 * tl.arange(0, 2)[:, None], 2)
    # `max` ignores a NaN, so this sum carries it into the scale, where it will be noticed.
    return scale + tl.sum(blocks * 0.0, 2), packed.to(tl.uint8)
