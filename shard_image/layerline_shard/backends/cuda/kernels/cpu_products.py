"""The CPU kernels' matrix product, read from their own panels, with the same bits.

It follows narrow_blocks.h, wide_blocks.h and packed_codes.h in shard_image/native/cpu/matmul. A block's sums
are whole numbers, so their order is free. Every float operation after those is the CPU's, in its order.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.cpu_rows import multiply_add
from layerline_shard.backends.cuda.launcher import kernel

_EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _load_as(address, dtype: tl.constexpr):
    return tl.load(address.to(tl.pointer_type(dtype)))


@triton.jit
def _half(header, lane, index, LANES: tl.constexpr):
    """Returns each row's first or second scale."""
    return _load_as(header + 2 * (index * LANES + lane), tl.float16).to(tl.float32)[None, :]


@triton.jit
def _group(planes, group, BITS: tl.constexpr, LANES: tl.constexpr):
    """Returns a word with the codes of four columns. `planes` points at the row's word in the first plane."""
    if BITS == 6:
        planes += group // 4 * (12 * LANES)
        first, second = _load_as(planes, tl.uint32), _load_as(planes + 4 * LANES, tl.uint32)
        third = _load_as(planes + 8 * LANES, tl.uint32)
        # The fourth group is a mix of the three planes.
        late = tl.where(group % 4 == 2, third, first >> 2 ^ second >> 4 ^ third >> 6)
        codes = tl.where(group % 4 < 2, tl.where(group % 4 == 0, first, second), late) & 0x3F * _EACH_BYTE
    elif BITS == 8:
        codes = _load_as(planes + group * (4 * LANES), tl.uint32)
    else:
        LOW: tl.constexpr = BITS // 2 * 2
        low = _load_as(planes + group * LOW // 8 * (4 * LANES), tl.uint32)
        codes = low >> (group * LOW % 8).to(tl.uint32) & ((1 << LOW) - 1) * _EACH_BYTE
        if BITS > LOW:
            codes |= (
                _load_as(planes + LOW * 4 * LANES, tl.uint32) >> group.to(tl.uint32) & _EACH_BYTE
            ) << LOW
    return codes.to(tl.int32, bitcast=True)


@triton.jit
def _levels(planes, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """Returns the signed levels of a part, as [column, row]."""
    words = _group(planes[:, None], tl.arange(0, 8)[None, :], FORMAT.code_bits, LANES)
    codes = tl.reshape(words[:, :, None] >> 8 * tl.arange(0, 4)[None, None, :], (planes.shape[0], 32)) & 0xFF
    if FORMAT.name == "MXFP4":
        magnitude = -0x379BCDF0 >> (codes & 7) * 4 & 15  # the nibbles 0, 1, 2, 3, 4, 6, 8 and 12
        codes = tl.where(codes < 8, magnitude, -magnitude)
    elif FORMAT.name == "IQ4_NL" or FORMAT.name == "IQ4_XS":
        # The words' bytes are -127, -104, -83, -65; -49, -35, -22, -10; 1, 13, 25, 38; and 53, 69, 89, 113.
        negative = tl.where(codes < 4, -0x4052677F, -0x09152231)
        codes = tl.where(codes < 8, negative, tl.where(codes < 12, 0x26190D01, 0x71594535)) >> (codes & 3) * 8
    return tl.trans((codes - FORMAT.centre).to(tl.int8))


@triton.jit
def _dot(codes, levels):
    return tl.dot(codes, levels, out_dtype=tl.int32)


@triton.jit
def _part_codes(codes, part):
    return tl.load(codes + part[:, None] * 32 + tl.arange(0, 32)[None, :])


@triton.jit
def _add_narrow_block(totals, codes, scales, part, header, lane, FORMAT: tl.constexpr, CPU: tl.constexpr):
    x, x_scale = _part_codes(codes, part), tl.load(scales + part)[:, None]
    sums = _dot(x, _levels(header + FORMAT.header_bytes * CPU.lanes + 4 * lane, FORMAT, CPU.lanes))
    if FORMAT.name == "MXFP4":
        exponent = tl.load(header + lane).to(tl.int32)[None, :]
        bits = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)  # 2^(exponent - 128)
        scale = bits.to(tl.float32, bitcast=True)
    else:
        scale = _half(header, lane, 0, CPU.lanes)
    totals = multiply_add(sums.to(tl.float32), scale * x_scale, totals, CPU.fused)
    if FORMAT.has_mins:
        negated_sum = _dot(x, tl.full((32, lane.shape[0]), -1, tl.int8)).to(tl.float32)
        totals = multiply_add(
            negated_sum * x_scale, _half(header, lane, 1, CPU.lanes) * -1.0, totals, CPU.fused
        )
    return totals


@triton.jit
def _six_bit_factor(header, lane, part, MIN: tl.constexpr, LANES: tl.constexpr):
    word = _group(header + 4 * LANES + 4 * lane, 2 * MIN + part // 4, 6, LANES)
    return (word >> (part % 2 * 2 + part // 2 % 2) * 8 & 63)[None, :]


@triton.jit
def _part_sums(x, levels, header, lane, part, FORMAT: tl.constexpr, LANES: tl.constexpr):
    """Returns a part's products with their factors applied, and its min for each column."""
    early, mins = tl.arange(0, 32)[:, None] < 16, tl.zeros(levels.shape, tl.int32)
    if FORMAT.name == "Q4_K" or FORMAT.name == "Q5_K":
        sums = _dot(x, levels) * _six_bit_factor(header, lane, part, 0, LANES)
        mins += _six_bit_factor(header, lane, part, 1, LANES)
    elif FORMAT.name == "IQ4_XS":
        factor = _load_as(header + 2 * ((1 + part // 2) * LANES + lane) + part % 2, tl.int8)
        sums = _dot(x, levels) * factor.to(tl.int32)[None, :]
    else:
        pair = _load_as(header + 2 * ((1 + FORMAT.has_mins + part) * LANES + lane), tl.int16).to(tl.int32)
        first, second = (pair << 24 >> 24)[None, :], (pair >> 8)[None, :]
        if FORMAT.has_mins:
            mins += tl.where(early, first, second) >> 4 & 15
            first, second = first & 15, second & 15
        none = tl.zeros_like(levels)
        sums = (
            _dot(x, tl.where(early, levels, none)) * first + _dot(x, tl.where(early, none, levels)) * second
        )
    return sums, mins.to(tl.int8)


@triton.jit
def _add_wide_block(
    totals,
    codes,
    steps,
    scales,
    first_part,
    panels,
    block,
    blocks,
    lane,
    FORMAT: tl.constexpr,
    CPU: tl.constexpr,
):
    PART_BYTES: tl.constexpr = 4 * FORMAT.code_bits * CPU.lanes
    header = panels + (blocks * (8 * PART_BYTES) + block * (FORMAT.header_bytes * CPU.lanes))
    sums, mins = tl.zeros(totals.shape, tl.int32), tl.zeros(totals.shape, tl.int32)
    for part in range(8):
        index = tl.full((), 0, tl.int32) + part  # The interpreter's loop counter is not a tensor.
        x, step = _part_codes(codes, first_part + part), tl.load(steps + first_part + part).to(tl.int32)
        planes = panels + ((index % 4 * 2 * blocks + 2 * block + index // 4) * PART_BYTES + 4 * lane)
        own, own_mins = _part_sums(
            x, _levels(planes, FORMAT, CPU.lanes), header, lane, index, FORMAT, CPU.lanes
        )
        sums += own * step[:, None]
        if FORMAT.has_mins:
            mins += _dot(x, own_mins) * step[:, None]
    scale, x_scale = _half(header, lane, 0, CPU.lanes), tl.load(scales + first_part)[:, None]
    if FORMAT.has_mins:
        offset = mins.to(tl.float32) * (_half(header, lane, 1, CPU.lanes) * -1.0)
        totals = multiply_add(
            multiply_add(sums.to(tl.float32), scale, offset, CPU.fused), x_scale, totals, CPU.fused
        )
    else:
        totals = multiply_add(sums.to(tl.float32), scale * x_scale, totals, CPU.fused)
    return totals


@kernel("codes", "panels", "out")
def multiply_as_cpu(
    codes,
    steps,
    scales,
    outliers,
    input_rows,
    parts,
    sources,
    tiles,
    first_tile,
    panels,
    first_slot,
    slots,
    rows,
    factors,
    has_factors,
    bias,
    has_bias,
    out,
    FORMAT: tl.constexpr,
    CPU: tl.constexpr,
    PLACES: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Multiplies a tile of places by some of their expert's `rows`.

    A place is one token's use of one expert, and `sources` has its row of the input. A tile is its expert,
    that expert's slot among those that were chosen, and its first and last place. `panels` is a stack of the
    experts in `slots` slots.
    """
    tile = tiles + 4 * (first_tile + tl.program_id(0))
    expert, slot, last_place = tl.load(tile), tl.load(tile + 1) - first_slot, tl.load(tile + 3)
    place, row = tl.load(tile + 2) + tl.arange(0, PLACES), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    inside = (place <= last_place)[:, None] & (row < rows)[None, :]
    # Padding repeats the last place and the last row, so that no load needs a mask.
    source, row = tl.load(sources + tl.minimum(place, last_place)).to(tl.int64), tl.minimum(row, rows - 1)
    row_blocks, lane = parts // FORMAT.parts, row % CPU.lanes
    first_block, blocks = (
        (slot * rows + row) // CPU.lanes * row_blocks,
        slots * rows // CPU.lanes * row_blocks,
    )

    products = tl.zeros((PLACES, ROWS), tl.float32)
    if FORMAT.parts == 1:
        BLOCK_BYTES: tl.constexpr = (FORMAT.header_bytes + 4 * FORMAT.code_bits) * CPU.lanes
        for part in range(parts):
            block = first_block + part
            header = panels + (block % 4 * (blocks // 4) + block // 4) * BLOCK_BYTES
            products = _add_narrow_block(
                products, codes, scales, source * parts + part, header, lane, FORMAT, CPU
            )
    else:
        # A row with an outlier is multiplied again, for what its codes rounded away.
        outlier = tl.load(outliers + source).to(tl.int32)
        for remainder in range(1 + tl.max(outlier)):
            totals, start = tl.zeros((PLACES, ROWS), tl.float32), (source + remainder * input_rows) * parts
            for i in range(row_blocks):
                totals = _add_wide_block(
                    totals,
                    codes,
                    steps,
                    scales,
                    start + 8 * i,
                    panels,
                    first_block + i,
                    blocks,
                    lane,
                    FORMAT,
                    CPU,
                )
            products = (
                totals if remainder == 0 else tl.where(outlier[:, None] != 0, products + totals, products)
            )
    if has_factors != 0:
        products *= tl.load(factors + expert)
    if has_bias != 0:
        products += tl.load(bias + expert * rows + row)[None, :]
    tl.store(out + place.to(tl.int64)[:, None] * rows + row[None, :], products, inside)
