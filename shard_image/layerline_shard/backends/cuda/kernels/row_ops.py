"""Kernels for the small ops on rows of activations."""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.dequantize import GROUP, load_weights
from layerline_shard.backends.cuda.launcher import kernel


@kernel("weights")
def embed(
    tokens,
    count,
    weights,
    rows,
    columns,
    scale,
    out,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Looks up tokens' rows. A token outside the vocabulary gives NaN, since a kernel cannot raise."""
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None]
    groups = (columns + GROUP - 1) // GROUP
    token = tl.load(tokens + place, place < count, other=-1)
    known = (token >= 0) & (token < rows)
    tile = load_weights(weights, token.to(tl.int32), group, groups, known & (group < groups), LAYOUT)
    tile = tl.where(known[:, :, None], tile * scale, float("nan"))
    column = group[:, :, None] * GROUP + tl.arange(0, GROUP)
    tl.store(
        out + place[:, :, None] * columns + column, tile, (place < count)[:, :, None] & (column < columns)
    )


@kernel()
def rope_cos_sin(positions, rows, frequencies, count, magnitude, out, ANGLES: tl.constexpr):
    """Computes RoPE's table in float64, since float32 is 0.01 radians off at the end of a long context."""
    index = tl.program_id(0) * ANGLES + tl.arange(0, ANGLES)
    own = index < rows * count
    position = tl.load(positions + index // count, own, other=0).to(tl.float64)
    angle = position * tl.load(frequencies + index % count, own, other=0.0)
    tl.store(out + 2 * index, (tl.cos(angle) * magnitude).to(tl.float32), own)
    tl.store(out + 2 * index + 1, (tl.sin(angle) * magnitude).to(tl.float32), own)


@kernel()
def copy(
    source, source_token, source_head, target, target_token, target_head, heads, size, VALUES: tl.constexpr
):
    """Copies [token, head, dimension] values. Each pointer is followed by its token and head strides."""
    token, index = tl.program_id(0), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    head, dimension = index // size, index % size
    values = tl.load(source + token * source_token + head * source_head + dimension, head < heads)
    tl.store(target + token * target_token + head * target_head + dimension, values, head < heads)


@kernel()
def add_normalised(residual, x, norm, epsilon, columns, COLUMNS: tl.constexpr):
    first = tl.program_id(0) * columns
    squares = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + first + column, column < columns, other=0.0)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / columns + epsilon)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        own = column < columns
        values = tl.load(x + first + column, own) * scale * tl.load(norm + column, own)
        tl.store(residual + first + column, tl.load(residual + first + column, own) + values, own)


@kernel()
def soft_cap(x, columns, cap, COLUMNS: tl.constexpr):
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    values = x + tl.program_id(0).to(tl.int64) * columns + column
    tl.store(values, capped(tl.load(values, column < columns), cap), column < columns)


@triton.jit
def capped(x, cap):
    """Returns cap * tanh(x / cap)."""
    return cap * (1 - 2 / (tl.exp(x * (2 / cap)) + 1))
