"""Kernels for a residual of several streams. The pointer to those is followed by its two outer strides."""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.launcher import kernel


@kernel()
def mixing_weights(
    logits, logits_stride, width, count, scales, bias, iterations, epsilon, out, STREAMS: tl.constexpr
):
    """Turns one token's logits into a hyper-connection's weights. The head's `width` is only `count`."""
    logits += tl.program_id(0) * logits_stride
    out += tl.program_id(0) * width
    stream = tl.arange(0, STREAMS)
    own = stream < count
    tl.store(out + stream, tl.sigmoid(_scaled(logits, scales, bias, stream, own)) + epsilon, own)
    if width > count:
        shares = 2 * tl.sigmoid(_scaled(logits, scales + 1, bias, count + stream, own))
        tl.store(out + count + stream, shares, own)
        column, held = (2 + stream[:, None]) * count + stream[None, :], own[:, None] & own[None, :]
        matrix = tl.where(own[None, :], _scaled(logits, scales + 2, bias, column, held), float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        matrix = tl.where(held, matrix / tl.sum(matrix, 1, keep_dims=True) + epsilon, 0.0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        for _ in range(1, iterations):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + epsilon
            matrix /= tl.sum(matrix, 0, keep_dims=True) + epsilon
        tl.store(out + column, matrix, held)


@triton.jit
def _scaled(logits, scale, bias, column, wanted):
    x = tl.load(logits + column, wanted, other=0.0)
    return x * tl.load(scale) + tl.load(bias + column, wanted, other=0.0)


@kernel()
def score_streams(
    x, x_token, x_stream, count, size, query, epsilon, out, STREAMS: tl.constexpr, COLUMNS: tl.constexpr
):
    """Scores one token's streams, and takes the softmax."""
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)
    scores = tl.full((STREAMS,), float("-inf"), tl.float32)
    for index in range(count):
        squares, products = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
        for start in range(0, size, COLUMNS):
            column = start + tl.arange(0, COLUMNS)
            values = tl.load(x + token * x_token + index * x_stream + column, column < size, other=0.0)
            squares += values * values
            products += values * tl.load(query + column, column < size, other=0.0)
        scores = tl.where(
            stream == index, tl.sum(products) * tl.rsqrt(tl.sum(squares) / size + epsilon), scores
        )
    weights = tl.exp(scores - tl.max(scores))
    tl.store(out + token * count + stream, weights / tl.sum(weights), stream < count)


@kernel()
def gate_streams(
    x,
    x_token,
    x_stream,
    count,
    size,
    keys,
    keys_token,
    keys_stream,
    weights,
    epsilon,
    out,
    COLUMNS: tl.constexpr,
):
    """The grid is tokens by streams."""
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    squares, key_squares = tl.zeros((COLUMNS,), tl.float32), tl.zeros((COLUMNS,), tl.float32)
    products = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, size, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + token * x_token + stream * x_stream + column, column < size, other=0.0)
        key = tl.load(keys + token * keys_token + stream * keys_stream + column, column < size, other=0.0)
        squares += values * values
        key_squares += key * key
        products += values * key * tl.load(weights + stream * size + column, column < size, other=0.0)
    score = tl.sum(products) * tl.rsqrt(tl.sum(squares) / size + epsilon)
    score *= tl.rsqrt(tl.sum(key_squares) / size + epsilon)
    root = tl.sqrt(tl.where(tl.abs(score) < 1e-6, 1e-6, tl.abs(score)))
    tl.store(out + token * count + stream, 1 / (1 + tl.exp(tl.where(score < 0, root, -root))))


@kernel()
def sum_streams(x, x_token, x_stream, count, size, weights, weights_stride, out, COLUMNS: tl.constexpr):
    """The grid is tokens by tiles of dimensions."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for stream in range(count):
        values = tl.load(x + token * x_token + stream * x_stream + column, column < size, other=0.0)
        total += values * tl.load(weights + token * weights_stride + stream)
    tl.store(out + token * size + column, total, column < size)


@kernel()
def update_streams(
    x,
    x_token,
    x_stream,
    count,
    size,
    output,
    output_stride,
    shares,
    shares_stride,
    mixing,
    mixing_stride,
    mixed,
    STREAMS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """Updates some dimensions of all of one token's streams. The grid is tokens by tiles of dimensions."""
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, STREAMS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    starts, own = x + token * x_token + column, (stream < count) & (column < size)
    total = tl.load(starts + stream * x_stream, own & (mixed == 0), other=0.0)
    for source in range(count * mixed):
        weights = tl.load(mixing + token * mixing_stride + source * count + stream, stream < count, other=0.0)
        total += weights * tl.load(starts + source * x_stream, column < size, other=0.0)
    share = tl.load(shares + token * shares_stride + stream, stream < count, other=0.0)
    total += share * tl.load(output + token * output_stride + column, column < size, other=0.0)
    tl.debug_barrier()  # another thread may not yet have read a stream that this one replaces
    tl.store(starts + stream * x_stream, total, own)
