"""Kernels that make and store the rows of compressed caches and of indexers' keys."""

import triton.language as tl

from layerline_shard.backends.cuda.kernels.kv_pages import PAGE, store_rows
from layerline_shard.backends.cuda.launcher import kernel


@kernel()
def rotate(x, x_token, x_head, heads, size, cos_sin, halves, direction, PAIRS: tl.constexpr):
    """Rotates pairs of dimensions in place. The grid is tokens by tiles of all heads' pairs."""
    token, index = tl.program_id(0), tl.program_id(1) * PAIRS + tl.arange(0, PAIRS)
    head, pair = index // (size // 2), index % (size // 2)
    own = head < heads
    first = x + token * x_token + head * x_head + tl.where(halves != 0, pair, 2 * pair)
    second, angle = first + tl.where(halves != 0, size // 2, 1), cos_sin + token * size + 2 * pair
    one, other = tl.load(first, own), tl.load(second, own)
    cos, sin = tl.load(angle, own), tl.load(angle + 1, own) * direction
    tl.store(first, one * cos - other * sin, own)
    tl.store(second, one * sin + other * cos, own)


@kernel()
def centre(x, x_token, x_head, size, COLUMNS: tl.constexpr):
    """Subtracts each head's mean in place. The grid is tokens by heads."""
    head = x + tl.program_id(0) * x_token + tl.program_id(1) * x_head
    sums = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        sums += tl.load(head + column, column < size, other=0.0)
    mean = tl.sum(sums) / size
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        tl.store(head + column, tl.load(head + column, column < size) - mean, column < size)


@kernel("cache")
def store_ended_rows(
    rows,
    stride,
    tokens,
    cache,
    slots,
    positions,
    ratio,
    KEYS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    TOKENS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Stores the rows of the tokens that end a group. A slot of -1 is padding."""
    token, dimension = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, WIDTH)
    slot = tl.load(slots + token, token < tokens, other=-1)
    ends = (slot >= 0) & ((tl.load(positions + token, token < tokens, other=0) + 1) % ratio == 0)
    values = tl.load(
        rows + token[:, None] * stride + dimension, ends[:, None] & (dimension < KEYS.size), other=0.0
    )
    place = cache + (slot // PAGE).to(tl.int64) * ((ratio + PAGE - 1) // ratio) * ROW_BYTES
    store_rows(place, slot % PAGE // ratio, ends, values, KEYS)


@kernel()
def pool(
    recent,
    row_size,
    pages,
    row_tables,
    positions,
    ratio,
    gated,
    overlap,
    bias,
    has_bias,
    out,
    size,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Pools a group by an online softmax. The grid is tokens by tiles of columns."""
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    table, end = tl.load(row_tables + token), tl.load(positions + token) + 1
    width = size * (1 + overlap)
    first = tl.where((table >= 0) & (end % ratio == 0), tl.maximum(end - ratio * (1 + overlap), 0), end)
    top = tl.full((COLUMNS,), -1e30, tl.float32)
    total, weighted = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    for start in range(first, end, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        wanted = (row < end) & (column < size)
        page = tl.load(pages + table + row // PAGE, row < end, other=0)
        own = column + tl.where(row >= end - ratio, width - size, 0)
        values = recent + (page.to(tl.int64) * PAGE + row % PAGE) * row_size + own
        gates = tl.load(values + width, wanted & (gated != 0), other=0.0)
        gates += tl.load(bias + row % ratio * width + own, wanted & (has_bias != 0), other=0.0)
        gates = tl.where(row < end, gates, float("-inf"))
        new_top = tl.maximum(top, tl.max(gates, 0))
        weights, fading = tl.exp(gates - new_top), tl.exp(top - new_top)
        top, total = new_top, total * fading + tl.sum(weights, 0)
        weighted = weighted * fading + tl.sum(weights * tl.load(values, wanted, other=0.0), 0)
    tl.store(out + token * size + column, weighted / tl.where(total == 0, 1.0, total), column < size)


@kernel()
def add_convolution(
    x, recent, pages, row_tables, positions, taps, count, dilation, size, COLUMNS: tl.constexpr
):
    """Convolves some channels of one token's recent rows. The grid is tokens by tiles of columns."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    table, position = tl.load(row_tables + token), tl.load(positions + token)
    total = tl.zeros((COLUMNS,), tl.float32)
    for tap in range(count):
        row = position - (count - 1 - tap) * dilation
        exists = (table >= 0) & (row >= 0)
        page = tl.load(pages + table + row // PAGE, exists, other=0)
        own = recent + (page.to(tl.int64) * PAGE + row % PAGE) * size + column
        weights = tl.load(taps + tap * size + column, column < size, other=0.0)
        total += weights * tl.load(own, exists & (column < size), other=0.0)
    target = x + token * size + column
    tl.store(target, tl.load(target, column < size) + total * tl.sigmoid(total), column < size)
