"""Kernels for the small ops on rows of activations."""

import triton
import triton.language as tl

from layerline.models.features import Activation, Gating
from layerline_shard.backends.cuda.kernels.dequantize import (
    GROUP,
    group_columns,
    group_weights,
    load_floats,
)
from layerline_shard.backends.cuda.kernels.weight_fields import PANEL, first_blocks, load_fields
from layerline_shard.backends.cuda.launcher import kernel

# An operation of `combine` is one of these, or a `Gating` of the source that multiplies the target.
COPY, ADD, ZERO = tl.constexpr(-1), tl.constexpr(-2), tl.constexpr(-3)
_IDENTITY, _SIGMOID = tl.constexpr(int(Gating.IDENTITY)), tl.constexpr(int(Gating.SIGMOID))
_GELU, _GELU_MLP = tl.constexpr(int(Gating.GELU)), tl.constexpr(int(Activation.GELU))
_CLAMPED, _CLAMPED_SILU = tl.constexpr(int(Activation.CLAMPED)), tl.constexpr(int(Activation.CLAMPED_SILU))
_SITU, RELU_SQUARED = tl.constexpr(int(Activation.SITU)), tl.constexpr(int(Activation.RELU_SQUARED))


@kernel("weights")
def embed(
    tokens,
    count,
    weights,
    codebook,
    rows,
    columns,
    scale,
    out,
    LAYOUT: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    """Looks up tokens' rows. A token outside the vocabulary gives NaN, since a kernel cannot raise."""
    place = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[None, :]
    index = tl.program_id(1) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    blocks = tl.cdiv(columns, LAYOUT.block_groups * GROUP)
    token = tl.load(tokens + place, place < count, other=-1)
    known = (token >= 0) & (token < rows)
    row = tl.broadcast_to(tl.where(known, token, 0).to(tl.int32), BLOCKS, ROWS)
    block = first_blocks(weights, row, blocks, LAYOUT) + tl.minimum(index, blocks - 1) * LAYOUT.block_size
    if LAYOUT.element == "":
        fields = load_fields(block, 0, row % PANEL, 1, LAYOUT)
    GROUPS: tl.constexpr = LAYOUT.block_groups
    for group in tl.static_range(GROUPS):
        if LAYOUT.element == "":
            tile = group_weights(fields, row % PANEL, codebook, group, LAYOUT)
        else:
            tile = load_floats(block).to(tl.float32)
        tile = tl.where(known[:, :, None], tile * scale, float("nan"))
        column = (index[:, :, None] * LAYOUT.block_groups + group) * GROUP + group_columns(
            LAYOUT.element == ""
        )
        tl.store(
            out + place[:, :, None] * columns + column, tile, (place < count)[:, :, None] & (column < columns)
        )


@kernel()
def rope_cos_sin(positions, rows, ratio, frequencies, count, magnitude, out, ANGLES: tl.constexpr):
    """Computes RoPE's table in float64, since float32 is 0.01 radians off at the end of a long context."""
    index = tl.program_id(0) * ANGLES + tl.arange(0, ANGLES)
    own = index < rows * count
    position = (tl.load(positions + index // count, own, other=0) // ratio * ratio).to(tl.float64)
    angle = position * tl.load(frequencies + index % count, own, other=0.0)
    tl.store(out + 2 * index, (tl.cos(angle) * magnitude).to(tl.float32), own)
    tl.store(out + 2 * index + 1, (tl.sin(angle) * magnitude).to(tl.float32), own)


@kernel()
def query_scales(positions, rows, period, slope, out, ROWS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    periods = tl.load(positions + row, row < rows, other=0) // period
    tl.store(out + row, 1 + slope * tl.log(1 + periods.to(tl.float32)), row < rows)


@kernel()
def combine(
    source,
    source_token,
    source_head,
    source_dimension,
    target,
    target_token,
    target_head,
    heads,
    size,
    operation,
    VALUES: tl.constexpr,
):
    """Applies `operation` to [token, head, dimension] values. Each pointer is followed by its strides."""
    token, index = tl.program_id(0), tl.program_id(1) * VALUES + tl.arange(0, VALUES)
    head, dimension = index // size, index % size
    own = head < heads
    sources = source + token * source_token + head * source_head + dimension * source_dimension
    targets = target + token * target_token + head * target_head + dimension
    values = tl.load(sources, own & (operation != ZERO), other=0.0)
    if operation == ADD:
        values += tl.load(targets, own)
    elif operation >= 0:
        values = _gated(values, operation) * tl.load(targets, own)
    tl.store(targets, values, own)


@triton.jit
def _gated(x, gating):
    if gating != _IDENTITY:
        # GELU's tanh approximation is x times the sigmoid of this cubic.
        exponent = tl.where(gating == _GELU, x * (1.5957691216 + 0.0713548163 * x * x), x)
        x = tl.where(gating == _SIGMOID, 1.0, x) / (1 + tl.exp(-exponent))
    return x


@kernel()
def normalize(
    x,
    x_token,
    x_head,
    out,
    out_token,
    out_head,
    norm,
    norm_head,
    epsilon,
    heads,
    size,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Normalises heads. Each pointer is followed by its strides. The grid is tokens by tiles of heads."""
    token, head = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    starts = x + token * x_token + head * x_head
    squares = tl.zeros((HEADS, COLUMNS), tl.float32)
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(starts + column, (head < heads) & (column < size), other=0.0)
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / size + epsilon)
    tl.debug_barrier()  # `out` may be `x`, which another thread may still be summing
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        own = (head < heads) & (column < size)
        values = tl.load(starts + column, own) * scale * tl.load(norm + head * norm_head + column, own)
        tl.store(out + token * out_token + head * out_head + column, values, own)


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


@kernel()
def activate(both, out, columns, activation, gate_limit, up_limit, COLUMNS: tl.constexpr):
    """Activates rows that have the gate and up side by side."""
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, own = tl.program_id(0).to(tl.int64) * columns, column < columns
    gates = both + 2 * first + column
    gate, up = tl.load(gates, own, other=0.0), tl.load(gates + columns, own, other=0.0)
    tl.store(out + first + column, activated(gate, up, activation, gate_limit, up_limit), own)


@triton.jit
def activated(gate, up, activation, gate_limit, up_limit):
    """Returns any `Activation` that has a gate."""
    exponent = gate
    if activation == _SITU:
        gate = capped(gate, gate_limit)
        if up_limit != 0:
            up = capped(up, up_limit)
    elif activation == _GELU_MLP:
        exponent = gate * (1.5957691216 + 0.0713548163 * gate * gate)
    elif (activation == _CLAMPED) | (activation == _CLAMPED_SILU):
        fixed = activation == _CLAMPED
        gate_limit, up_limit = tl.where(fixed, 7.0, gate_limit), tl.where(fixed, 7.0, up_limit)
        gate = tl.where(gate > gate_limit, gate_limit, gate)  # `where` lets NaN through.
        up = tl.where(up > up_limit, up_limit, tl.where(up < -up_limit, -up_limit, up))
        exponent, up = gate * tl.where(fixed, 1.702, 1.0), up + tl.where(fixed, 1.0, 0.0)
    return gate / (1 + tl.exp(-exponent)) * up


@triton.jit
def capped(x, cap):
    """Returns cap * tanh(x / cap)."""
    return cap * (1 - 2 / (tl.exp(x * (2 / cap)) + 1))
