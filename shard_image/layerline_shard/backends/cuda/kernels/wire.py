"""Kernels that encode and decode rows of activations as `layerline.protocol.wire_types` describes."""

import triton.language as tl

from layerline_shard.backends.cuda.kernels.kv_pages import as_bfloat16, quantized
from layerline_shard.backends.cuda.launcher import kernel

_Q8_BYTES = tl.constexpr(34)


@kernel()
def encode(x, columns, data, row_bytes, KIND: tl.constexpr, BLOCKS: tl.constexpr):
    x += tl.program_id(0) * columns
    data += tl.program_id(0) * row_bytes
    within = tl.arange(0, BLOCKS)[:, None] * 32 + tl.arange(0, 32)
    if KIND == "f16":
        # As integers, magnitudes keep their order and NaN is the largest.
        peaks = tl.zeros(within.shape, tl.int32)
        for start in range(0, columns, BLOCKS * 32):
            some = tl.load(x + start + within, start + within < columns, other=0.0)
            peaks = tl.maximum(peaks, some.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        exponent = tl.maximum((tl.max(peaks) >> 23) - 14, 127)
        inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        # The scale is stored as two halves, because a row of odd width leaves the next row's scale unaligned.
        half = tl.arange(0, 2)
        tl.store(data.to(tl.pointer_type(tl.int16)) + half, (half * (exponent << 7)).to(tl.int16))
    for start in range(0, columns, BLOCKS * 32):
        column = start + within
        values = tl.load(x + column, column < columns, other=0.0)
        if KIND == "f16":
            halves = (values * inverse).to(tl.float16)
            tl.store(data.to(tl.pointer_type(tl.float16)) + 2 + column, halves, column < columns)
        elif KIND == "bf16":
            tl.store(data.to(tl.pointer_type(tl.int16)) + column, as_bfloat16(values), column < columns)
        else:
            scale, codes = quantized(values[None, :, :], "Q8_0")
            block = start // 32 + tl.arange(0, BLOCKS)[None, :]
            place, own = data + block * _Q8_BYTES, block * 32 < columns
            tl.store(place.to(tl.pointer_type(tl.float16)), scale.to(tl.float16), own)
            tl.store(place[:, :, None] + 2 + tl.arange(0, 32), codes, own[:, :, None])


@kernel()
def decode(data, row_bytes, out, columns, KIND: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = column < columns
    data += tl.program_id(0) * row_bytes
    if KIND == "f16":
        scale = (tl.load(data.to(tl.pointer_type(tl.int16)) + 1).to(tl.int32) << 16).to(
            tl.float32, bitcast=True
        )
        values = tl.load(data.to(tl.pointer_type(tl.float16)) + 2 + column, own).to(tl.float32) * scale
    elif KIND == "bf16":
        bits = tl.load(data.to(tl.pointer_type(tl.int16)) + column, own)
        values = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        place = data + column // 32 * _Q8_BYTES
        codes = tl.load(place + 2 + column % 32, own).to(tl.int8, bitcast=True)
        values = tl.load(place.to(tl.pointer_type(tl.float16)), own).to(tl.float32) * codes
    tl.store(out + tl.program_id(0) * columns + column, values, own)
