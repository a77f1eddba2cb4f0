"""Kernels that multiply activations by a matrix, or by one matrix of a stack.

A slot is a row of the result. With a stack, `fan` consecutive slots read the same activations, and each has
its own matrix. Tiles start at whole panels, so they may begin in the matrix above.
"""

import triton
import triton.language as tl

from layerline.models.features import Activation
from layerline_shard.backends.cuda.kernels.dequantize import GROUP, PANEL, load_weights, multiply_groups
from layerline_shard.backends.cuda.launcher import kernel

# An epilogue is one of these, or an `Activation` whose `up` is the product and whose gate, if it has one, is
# already in the output.
STORE, ADD = tl.constexpr(-1), tl.constexpr(-2)
_GELU, _CLAMPED = tl.constexpr(int(Activation.GELU)), tl.constexpr(int(Activation.CLAMPED))
_RELU_SQUARED = tl.constexpr(int(Activation.RELU_SQUARED))
_HALVES_PEAK = tl.constexpr(2.0**14)


@kernel("weights")
def multiply_vector(
    x,
    x_stride,
    norm,
    normed,
    epsilon,
    weights,
    codebook,
    rows,
    columns,
    chosen,
    fan,
    scale,
    scaled,
    bias,
    biased,
    out,
    out_stride,
    epilogue,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Multiplies one row at a time, in float32. The grid is row tiles by slots.

    `fan` is 0 without a stack.
    """
    slot = tl.program_id(1)
    index = tl.load(chosen + slot, fan > 0, other=0)
    first = index * rows
    row = first // PANEL * PANEL + tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    held = row[None, :] < (first + rows + PANEL - 1) // PANEL * PANEL
    x += slot // tl.maximum(fan, 1) * x_stride
    groups = (columns + GROUP - 1) // GROUP
    sums = tl.zeros((GROUPS, ROWS), tl.float32)
    squares = tl.zeros((GROUPS, 1, GROUP), tl.float32)
    for start in range(0, groups, GROUPS):
        group = start + tl.arange(0, GROUPS)[:, None]
        column = group[:, :, None] * GROUP + tl.arange(0, GROUP)
        values = tl.load(x + column, column < columns, other=0.0)
        squares += values * values
        values *= tl.load(norm + column, (column < columns) & (normed != 0), other=1.0)
        sums += multiply_groups(
            weights, codebook, row[None, :], group, groups, held & (group < groups), values, LAYOUT
        )
    product = tl.sum(sums, 0) * tl.where(normed != 0, tl.rsqrt(tl.sum(squares) / columns + epsilon), 1.0)
    own = (row >= first) & (row < first + rows)
    product *= tl.load(scale + index, scaled != 0, other=1.0)
    product += tl.load(bias + row, own & (biased != 0), other=0.0)
    _epilogue(product, out + slot.to(tl.int64) * out_stride + (row - first), own, epilogue)


@kernel()
def to_halves(x, x_stride, norm, normed, epsilon, columns, halves, scales, COLUMNS: tl.constexpr):
    """Converts a normalised row to float16 in whole groups, with a scale that keeps outliers in range."""
    token = tl.program_id(0)
    padded = (columns + GROUP - 1) // GROUP * GROUP
    x += token * x_stride
    squares, peaks = tl.zeros((COLUMNS,), tl.float32), tl.full((COLUMNS,), 1e-30, tl.float32)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + column, column < columns, other=0.0)
        squares += values * values
        values *= tl.load(norm + column, (column < columns) & (normed != 0), other=1.0)
        peaks = tl.maximum(peaks, tl.abs(values))
    scale = tl.max(peaks) / _HALVES_PEAK
    tl.store(
        scales + token, scale * tl.where(normed != 0, tl.rsqrt(tl.sum(squares) / columns + epsilon), 1.0)
    )
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + column, column < columns, other=0.0)
        values *= tl.load(norm + column, (column < columns) & (normed != 0), other=1.0)
        tl.store(halves + token * padded + column, (values * (1 / scale)).to(tl.float16), column < padded)


@kernel("weights", "halves")
def multiply_tiles(
    halves,
    scales,
    weights,
    codebook,
    rows,
    groups,
    members,
    counts,
    tokens,
    fan,
    parts,
    scale,
    scaled,
    bias,
    biased,
    out,
    out_stride,
    epilogue,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
):
    """Multiplies many rows on tensor cores.

    The grid is slot tiles, by row tiles, by either matrices or `parts` of the columns. With a stack, matrix i
    has `counts[i]` slots, which are listed from `members[i * tokens]` on. Parts write their sums one below
    another.
    """
    index, part = tl.program_id(2) // parts, tl.program_id(2) % parts
    count = tl.load(counts + index, fan > 0, other=tokens)
    first = index * rows
    row = first // PANEL * PANEL + tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    held = row[None, :] < (first + rows + PANEL - 1) // PANEL * PANEL
    own = (row >= first) & (row < first + rows)
    matrix_scale = tl.load(scale + index, scaled != 0, other=1.0)
    share = (groups + parts * GROUPS - 1) // (parts * GROUPS) * GROUPS
    for first_place in range(tl.program_id(0) * SLOTS, count, tl.num_programs(0) * SLOTS):
        place = first_place + tl.arange(0, SLOTS)
        live = place < count
        slot = tl.where(fan > 0, tl.load(members + index * tokens + place, live & (fan > 0), other=0), place)
        token = slot // tl.maximum(fan, 1)
        sums = tl.zeros((ROWS, SLOTS), tl.float32)
        for start in range(part * share, tl.minimum((part + 1) * share, groups), GROUPS):
            group = start + tl.arange(0, GROUPS)[:, None]
            tile = load_weights(
                weights, codebook, row[None, :], group, groups, held & (group < groups), LAYOUT
            )
            tile = tl.reshape(tl.permute(tile.to(tl.float16), 1, 0, 2), ROWS, GROUPS * GROUP)
            column = start * GROUP + tl.arange(0, GROUPS * GROUP)[:, None]
            wanted = live[None, :] & (column < groups * GROUP)
            sums = tl.dot(tile, tl.load(halves + token * groups * GROUP + column, wanted, other=0.0), sums)
        product = sums * (tl.load(scales + token, live, other=0.0) * matrix_scale)
        product += tl.load(bias + row, own & (biased != 0), other=0.0)[:, None]
        targets = out + (part * tokens + slot).to(tl.int64) * out_stride + (row - first)[:, None]
        _epilogue(product, targets, own[:, None] & live, epilogue)


@kernel()
def sum_parts(partial, parts, rows, bias, biased, out, out_stride, epilogue, ROWS: tl.constexpr):
    """Sums the parts in order, so that the bits are repeatable. The grid is tokens by row tiles."""
    token, row = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    product = tl.load(bias + row, (row < rows) & (biased != 0), other=0.0)
    for part in range(parts):
        product += tl.load(partial + (part * tl.num_programs(0) + token) * rows + row, row < rows, other=0.0)
    _epilogue(product, out + token.to(tl.int64) * out_stride + row, row < rows, epilogue)


@triton.jit
def _epilogue(product, targets, wanted, epilogue):
    if epilogue == _RELU_SQUARED:
        product = tl.where(product < 0, 0.0, product * product)
    elif epilogue != STORE:
        there = tl.load(targets, wanted, other=0.0)
        if epilogue == ADD:
            product += there
        else:
            # Each gated activation is gate * sigmoid(a * gate + b * gate^3) * up. `where` lets NaN through.
            a = tl.where(epilogue == _GELU, 1.5957691216, tl.where(epilogue == _CLAMPED, 1.702, 1.0))
            b = tl.where(epilogue == _GELU, 0.0713548163, 0.0)
            limit = tl.where(epilogue == _CLAMPED, 7.0, float("inf"))
            gate = tl.where(there > limit, limit, there)
            up = tl.where(product > limit, limit, tl.where(product < -limit, -limit, product))
            up += tl.where(epilogue == _CLAMPED, 1.0, 0.0)
            product = gate / (1 + tl.exp(-gate * (a + b * gate * gate))) * up
    tl.store(targets, product, wanted)
