"""The CPU kernels' matrix product, with the same bits.

It follows narrow_blocks.h, wide_blocks.h and low_bit/level_products.h in shard_image/native/cpu/matmul. A
group's sum is a whole number, so its order is free. Every float operation is the CPU's, in the CPU's order.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.cpu_rows import multiply_add
from layerline_shard.backends.cuda.launcher import kernel


@triton.jit
def _group_sums(codes, levels, group, COLUMNS: tl.constexpr):
    """Tensor cores take at least 32 columns, so a group of 16 is followed by zeros."""
    column = tl.arange(0, 32)
    x = tl.load(codes[:, None] + (group * COLUMNS + column % COLUMNS)[None, :])
    address = levels[None, :] + (group * COLUMNS + column)[:, None]
    weights = tl.load(address) if COLUMNS == 32 else tl.load(address, column[:, None] < COLUMNS, other=0)
    return tl.dot(x, weights, out_dtype=tl.int32)


@triton.jit
def _low(words):
    return words << 16 >> 16


@triton.jit
def _min_sums(terms, factors, stack_rows, block, GROUPS: tl.constexpr):
    """Sums each group's min times its activations' sum over a block, for each byte of that sum in turn."""
    index = tl.arange(0, 32)
    group = block * GROUPS + index
    sums = tl.load(terms[:, None] + group[None, :], index[None, :] < GROUPS, other=0) >> 16
    mins = tl.load(factors[None, :] + group[:, None] * stack_rows, index[:, None] < GROUPS, other=0) >> 16
    high = tl.dot((sums + 128 >> 8).to(tl.int8), mins.to(tl.int8), out_dtype=tl.int32)
    # With an addition, the compiler would chain the two products, in a layout that spills registers.
    return (high << 8) - tl.dot(sums.to(tl.int8), (-mins).to(tl.int8), out_dtype=tl.int32)


@triton.jit
def _add_narrow_block(totals, x, weights, stack_rows, block, ARITHMETIC: tl.constexpr, FUSED: tl.constexpr):
    codes, terms, x_scales = x
    levels, _, scales = weights
    x_scale, scales = (
        tl.load(x_scales + block)[:, None],
        scales + block * (1 + ARITHMETIC.has_mins) * stack_rows,
    )
    sums = _group_sums(codes, levels, block, 32).to(tl.float32)
    totals = multiply_add(sums, tl.load(scales)[None, :] * x_scale, totals, FUSED)
    if ARITHMETIC.has_mins:
        negated_sum = (-(tl.load(terms + block) >> 16)).to(tl.float32)[:, None]
        totals = multiply_add(negated_sum * x_scale, tl.load(scales + stack_rows)[None, :], totals, FUSED)
    return totals


@triton.jit
def _add_wide_block(totals, x, weights, stack_rows, block, ARITHMETIC: tl.constexpr, FUSED: tl.constexpr):
    codes, terms, x_scales = x
    levels, factors, scales = weights
    GROUPS: tl.constexpr = 256 // ARITHMETIC.group_columns
    sums = tl.zeros(totals.shape, tl.int32)
    for group in range(block * GROUPS, (block + 1) * GROUPS):
        step, factor = _low(tl.load(terms + group)), _low(tl.load(factors + group * stack_rows))
        sums += _group_sums(codes, levels, group, ARITHMETIC.group_columns) * step[:, None] * factor[None, :]
    x_scale, scales = (
        tl.load(x_scales + block)[:, None],
        scales + block * (1 + ARITHMETIC.has_mins) * stack_rows,
    )
    if ARITHMETIC.has_mins:
        mins = _min_sums(terms, factors, stack_rows, block, GROUPS).to(tl.float32)
        offset = mins * tl.load(scales + stack_rows)[None, :]
        own = multiply_add(sums.to(tl.float32), tl.load(scales)[None, :], offset, FUSED)
        totals = multiply_add(own, x_scale, totals, FUSED)
    else:
        totals = multiply_add(sums.to(tl.float32), tl.load(scales)[None, :] * x_scale, totals, FUSED)
    return totals


@triton.jit
def _add_level_block(totals, x, weights, stack_rows, block, ARITHMETIC: tl.constexpr, FUSED: tl.constexpr):
    codes, terms, x_scales = x
    levels, factors, _ = weights
    GROUPS: tl.constexpr = 32 * ARITHMETIC.parts // ARITHMETIC.group_columns
    own = tl.zeros_like(totals)
    for group in range(block * GROUPS, (block + 1) * GROUPS):
        sums = (
            _group_sums(codes, levels, group, ARITHMETIC.group_columns)
            * _low(tl.load(terms + group))[:, None]
        )
        factor = tl.load(factors + group * stack_rows).to(tl.float32, bitcast=True)
        own = multiply_add(sums.to(tl.float32), factor[None, :], own, FUSED)
    return multiply_add(own, tl.load(x_scales + block)[:, None], totals, FUSED)


@triton.jit
def _multiply(x, weights, stack_rows, blocks, ARITHMETIC: tl.constexpr, FUSED: tl.constexpr):
    """`x` and `weights` each point at their rows' first bytes, words for groups, and scales for blocks."""
    totals = tl.zeros((x[0].shape[0], weights[0].shape[0]), tl.float32)
    for block in range(blocks):
        if ARITHMETIC.form == "narrow":
            totals = _add_narrow_block(totals, x, weights, stack_rows, block, ARITHMETIC, FUSED)
        elif ARITHMETIC.form == "wide":
            totals = _add_wide_block(totals, x, weights, stack_rows, block, ARITHMETIC, FUSED)
        else:
            totals = _add_level_block(totals, x, weights, stack_rows, block, ARITHMETIC, FUSED)
    return totals


@kernel("codes", "levels", "factors", "scales", "out")
def multiply_as_cpu(
    codes,
    terms,
    x_scales,
    outliers,
    x_rows,
    sources,
    tiles,
    first_tile,
    levels,
    factors,
    scales,
    first_slot,
    slots,
    row_parts,
    parts,
    expert_scales,
    has_expert_scales,
    bias,
    has_bias,
    out,
    ARITHMETIC: tl.constexpr,
    FUSED: tl.constexpr,
    PLACES: tl.constexpr,
    ROWS: tl.constexpr,
):
    """Multiplies a tile of places by some rows of their expert, whose sides are given in parts of 32.

    A place is one token's use of one expert, and `sources` has its row of the input. A tile is its expert,
    that expert's slot among those that were chosen, and its first and last place. The weights are those of
    `slots` experts, unpacked. A tile may read up to ROWS rows past them.
    """
    tile, rows = tiles + 4 * (first_tile + tl.program_id(0)), row_parts * 32
    expert, slot, last_place = tl.load(tile), tl.load(tile + 1) - first_slot, tl.load(tile + 3)
    place, row = tl.load(tile + 2) + tl.arange(0, PLACES), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    source, in_stack = tl.load(sources + tl.minimum(place, last_place)).to(tl.int64), slot * rows + row
    weights = levels + in_stack * (parts * 32), factors + in_stack, scales + in_stack
    groups, blocks = parts * (32 // ARITHMETIC.group_columns), parts // ARITHMETIC.parts

    x = codes + source * (parts * 32), terms + source * groups, x_scales + source * blocks
    products = _multiply(x, weights, slots * rows, blocks, ARITHMETIC, FUSED)
    if ARITHMETIC.parts > 1:
        # A row with an outlier is multiplied again, for what its codes rounded away.
        outlier = tl.load(outliers + source)
        if tl.max(outlier) != 0:
            source += x_rows
            x = codes + source * (parts * 32), terms + source * groups, x_scales + source * blocks
            rest = _multiply(x, weights, slots * rows, blocks, ARITHMETIC, FUSED)
            products = tl.where(outlier[:, None] != 0, products + rest, products)
    if has_expert_scales != 0:
        products *= tl.load(expert_scales + expert)
    if has_bias != 0:
        products += tl.load(bias + expert * rows + row, row < rows)[None, :]
    inside = (place <= last_place)[:, None] & (row < rows)[None, :]
    tl.store(out + place.to(tl.int64)[:, None] * rows + row[None, :], products, inside)
