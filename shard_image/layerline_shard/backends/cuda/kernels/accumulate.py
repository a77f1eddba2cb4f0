"""The inner loop of the matrix products.

A group's 32 columns are summed in integers, on tensor cores. Then each result takes

    sum = fma(integer * the weights' scale, the activations' scale, sum)

for one group after another. A row is cut into parts by its width alone, and the parts' sums are added in
order. So no tile, and no way of sharing out the parts, changes a bit.

A tile is [warp, row, slot]. With the warps as the dots' batch, each unpacks only its own rows, and Hopper
uses the synchronous instruction, which suits dots this short.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.activations import BLOCK_GROUPS, SUM_GROUPS
from layerline_shard.backends.cuda.kernels.dequantize import (
    GROUP,
    as_levels,
    group_terms,
    load_floats,
    offsets_term,
)
from layerline_shard.backends.cuda.kernels.weight_fields import (
    PANEL,
    first_blocks,
    load_fields,
    load_runs,
    unstacked,
)


@triton.jit
def accumulate(
    weights,
    row,
    codebook,
    codes,
    scales,
    token,
    tokens,
    columns,
    first_part,
    parts,
    part_blocks,
    LAYOUT: tl.constexpr,
    STAGES: tl.constexpr,
    DIALECT: tl.constexpr,
):
    """Returns the products of the [warp, row] rows with some of the `tokens`, over some parts."""
    STEP: tl.constexpr = LAYOUT.step_groups
    # Activations wait in registers if there are no stages, or if weights go through shared memory again.
    AT_ONCE: tl.constexpr = 1 if STAGES == 1 else STEP // 2 if LAYOUT.stored_words else STEP
    groups, blocks = tl.cdiv(columns, GROUP), tl.cdiv(columns, BLOCK_GROUPS * GROUP)
    own_blocks = groups // LAYOUT.block_groups
    starts, lane = first_blocks(weights, row, own_blocks, LAYOUT), row % PANEL

    part_steps = part_blocks * (BLOCK_GROUPS // STEP)
    left, end = part_steps, tl.minimum((first_part + parts) * part_steps, tl.cdiv(groups, STEP))
    sums = tl.zeros((row.shape[0], row.shape[1], token.shape[0]), tl.float32)
    total = tl.zeros(sums.shape, tl.float32)
    for step in tl.range(first_part * part_steps, end, num_stages=STAGES):
        index = step * (STEP // LAYOUT.block_groups)
        block = starts + index * LAYOUT.block_size
        if LAYOUT.element != "":
            x, x_scales = _load_groups(codes, scales, token, tokens, step, 1)
            sums = _add_floats(sums, load_floats(block), x[0], x_scales[0], LAYOUT)
        else:
            # Past its end a row repeats its last block, against activations of zero.
            fields = load_fields(block, own_blocks - 1 - index, lane, STEP // LAYOUT.block_groups, LAYOUT)
            for group in tl.static_range(STEP):
                if group % AT_ONCE == 0:
                    x, x_scales = _load_groups(codes, scales, token, tokens, step * STEP + group, AT_ONCE)
                terms = group_terms(fields, lane, codebook, group, LAYOUT, DIALECT == "ptx")
                for term in tl.static_range(len(terms)):
                    sums = _add_term(
                        sums, terms[term], x[group % AT_ONCE], x_scales[group % AT_ONCE], DIALECT
                    )
        if LAYOUT.factor_bits == 12:
            offsets = offsets_term(fields, lane, LAYOUT)
            x, x_scales = _load_groups(
                codes, scales, token, tokens, blocks * BLOCK_GROUPS + step * SUM_GROUPS, SUM_GROUPS
            )
            for group in tl.static_range(SUM_GROUPS):
                sums = _add_term(sums, offsets, x[group], x_scales[group], DIALECT)
        left -= 1
        if left == 0:
            if DIALECT == "ptx":  # An effect keeps this a branch, where a select would cost every turn.
                tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], tl.int32, is_pure=False, pack=1)
            total, sums, left = total + sums, tl.zeros(sums.shape, tl.float32), part_steps
    return total + sums


@triton.jit
def prefetch(weights, row, columns, first_block, LAYOUT: tl.constexpr):
    """Starts 4 KiB of each panel on its way to L2, from the activations' block `first_block` on."""
    blocks = columns // (GROUP * LAYOUT.block_groups)
    first = first_block * (BLOCK_GROUPS // LAYOUT.block_groups) * LAYOUT.block_size
    line = row[:, :, None] % PANEL + tl.arange(0, 2) * PANEL
    words = first_blocks(weights, row, blocks, LAYOUT)[:, :, None]
    words += tl.minimum(first + line * 32, blocks * LAYOUT.block_size - 1)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;",
        "=r,l",
        [words.to(tl.int64)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _load_groups(codes, scales, token, tokens, first, COUNT: tl.constexpr):
    """Returns tuples of so many groups' [slot, 32] codes and of their scales."""
    first = tokens.to(tl.int64) * first
    place = tl.arange(0, COUNT)[:, None] * tokens + token
    x_scales = tl.load(scales + first + tl.reshape(place, place.numel))
    return load_runs(codes + first * GROUP + place * GROUP, GROUP), unstacked(
        tl.reshape(x_scales, place.shape)
    )


@triton.jit
def _add_term(sums, term, x, x_scale, DIALECT: tl.constexpr):
    """Adds a term's product with one group of activations. Every dialect gives the same bits."""
    levels, scale, x = as_levels(term[0], DIALECT == "ptx"), term[1][:, :, None], _shared(x, sums)
    if DIALECT == "ptx":
        # Integers that start from the bits of 1.5 * 2 ** 23 are floats already, which spares a conversion. A
        # scale has at most 22 bits, so the constant's share is exact and the fma rounds only the product.
        biased = tl.dot(levels, x, tl.full(sums.shape, 0x4B400000, tl.int32), out_dtype=tl.int32)
        products = tl.fma(biased.to(tl.float32, bitcast=True), scale, scale * (-1.5 * 2**23))
    elif DIALECT == "no_int8":  # These floats are exact, in any order.
        products = tl.dot(levels.to(tl.float16), x.to(tl.float16)) * scale
    else:
        products = tl.dot(levels, x, out_dtype=tl.int32).to(tl.float32) * scale
    return tl.fma(products, x_scale, sums)


@triton.jit
def _add_floats(sums, tile, x, x_scale, LAYOUT: tl.constexpr):
    halves, x = tile.to(tl.float16), _shared(x, sums)
    products = tl.dot(halves, x)
    if LAYOUT.element == "F32":  # A second dot takes what float16 rounds away.
        products = tl.dot((tile - halves.to(tl.float32)).to(tl.float16), x, products)
    return tl.fma(products, x_scale, sums)


@triton.jit
def _shared(x, sums):
    """Returns the same activations for every warp."""
    return tl.broadcast_to(tl.trans(x)[None, :, :], sums.shape[0], GROUP, x.shape[0])
