"""Kernels for the `recur` op. SHAPE is a `StateFormat`, and `chunks` is `DeviceBatch.state_chunks`.

Tokens are numbered from their chunk's first, so the pending ones that it applies have negative numbers. Every
token takes the same arithmetic, whatever its number. Each value of a slot is read and written by one program,
so a slot can be updated in place.
"""

import triton
import triton.language as tl

from layerline.models.features import StateRule
from layerline.protocol.plan import MAX_PENDING_TOKENS
from layerline_shard.backends.cuda.device_batch import STATE_FIELDS
from layerline_shard.backends.cuda.launcher import kernel

_CHANNEL_DELTA, _MAMBA2 = tl.constexpr(int(StateRule.CHANNEL_DELTA)), tl.constexpr(int(StateRule.MAMBA2))
_FIELDS, _MAX_PENDING = tl.constexpr(STATE_FIELDS), tl.constexpr(MAX_PENDING_TOKENS)


@kernel()
def convolve(
    channels,
    channels_stride,
    decay,
    decay_stride,
    beta,
    beta_stride,
    chunks,
    histories,
    conv,
    conv_bias,
    biased,
    decay_bias,
    floored,
    activated,
    SHAPE: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HISTORY: tl.constexpr,
):
    """Writes each token's convolved channels, time steps and beta to `activated`, and renews the history.

    The grid is chunks by tiles of a history row's columns.
    """
    row, length, source, target, applied, pending = _chunk(chunks)
    if length > 0:
        BEHIND: tl.constexpr = SHAPE.conv_width - 1
        column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        own, is_channel = column < SHAPE.row_width, column < SHAPE.first_decay
        is_beta = column >= SHAPE.first_beta
        stride = tl.where(is_channel, channels_stride, tl.where(is_beta, beta_stride, decay_stride))
        others = tl.where(is_beta, beta + (column - SHAPE.first_beta), decay + (column - SHAPE.first_decay))
        inputs = tl.where(is_channel, channels + column, others) + row * stride
        history = histories + source * SHAPE.slot_values + (BEHIND + applied) * SHAPE.row_width + column
        bias = tl.load(conv_bias + column, is_channel & (biased != 0), other=0.0)
        bias += tl.load(decay_bias + (column - SHAPE.first_decay), ~is_channel & ~is_beta, other=0.0)
        results = _own_rows(activated, row, SHAPE) + column

        for start in range(-applied, length, TOKENS):
            token = start + tl.arange(0, TOKENS)[:, None]
            wanted = own & (token < length)
            x = _load_inputs(inputs, stride, history, source, token, wanted, SHAPE)
            x *= tl.load(conv + BEHIND * SHAPE.first_decay + column, is_channel, other=1.0)
            for tap in tl.static_range(BEHIND):
                earlier = _load_inputs(
                    inputs, stride, history, source, token - BEHIND + tap, wanted & is_channel, SHAPE
                )
                x += earlier * tl.load(conv + tap * SHAPE.first_decay + column, is_channel, other=0.0)
            x += bias
            sigmoid = 1 / (1 + tl.exp(-x))
            step = tl.where(floored != 0, x, softplus(x))  # With a floor, the head's rate must come first.
            x = tl.where(is_channel, x * sigmoid, tl.where(is_beta, sigmoid, step))
            tl.store(results + token * SHAPE.row_width, x, wanted)

        index = tl.arange(0, HISTORY)[:, None]
        kept = own & (index < BEHIND + pending)
        rows = _load_inputs(inputs, stride, history, source, length - pending - BEHIND + index, kept, SHAPE)
        tl.debug_barrier()  # the rows move up, and another thread may not yet have read one that is replaced
        tl.store(histories + target * SHAPE.slot_values + index * SHAPE.row_width + column, rows, kept)


@kernel()
def advance_state(
    activated,
    chunks,
    states,
    decay_rate,
    decay_floor,
    skip,
    epsilon,
    tiled,
    out,
    SHAPE: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
):
    """Takes a chunk's tokens in order through some columns of one head's state, which stay in registers.

    The grid is chunks, by heads, by tiles of a value's dimensions.
    """
    row, length, source, target, applied, pending = _chunk(chunks)
    if length > 0:
        head = tl.program_id(1)
        key_head = tl.where(tiled != 0, head % SHAPE.key_heads, head // (SHAPE.heads // SHAPE.key_heads))
        across, along = tl.arange(0, KEYS)[:, None], tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
        in_key, in_value = across < SHAPE.key_size, along < SHAPE.value_size
        key_column, value_column = key_head * SHAPE.key_size + across, head * SHAPE.value_size + along
        within = (head * SHAPE.key_size + across) * SHAPE.value_size + along
        wanted = in_key & in_value
        state = tl.load(states + source * SHAPE.slot_values + within, wanted & (source >= 0), other=0.0)
        rate = tl.load(decay_rate + head)
        own_rows = _own_rows(activated, row, SHAPE)

        for token in range(-applied, length):
            inputs = own_rows + token * SHAPE.row_width
            query = tl.load(inputs + SHAPE.first_query + key_column, in_key, other=0.0)
            key = tl.load(inputs + SHAPE.first_key + key_column, in_key, other=0.0)
            value = tl.load(inputs + SHAPE.first_value + value_column, in_value, other=0.0)
            if SHAPE.rule == _CHANNEL_DELTA:
                step = tl.load(inputs + SHAPE.first_decay + head * SHAPE.key_size + across, in_key, other=0.0)
                exponent = step * rate
                if decay_floor != 0:
                    exponent = decay_floor / (1 + tl.exp(exponent))
            else:
                step = tl.load(inputs + SHAPE.first_decay + head)
                exponent = step * rate
            state *= tl.exp(exponent)
            if SHAPE.rule == _MAMBA2:
                state += key * (step * value)
                result = tl.sum(query * state, 0, keep_dims=True) + tl.load(skip + head) * value
            else:
                key *= tl.rsqrt(tl.sum(key * key) + epsilon)
                beta = tl.load(inputs + SHAPE.first_beta + head)
                state += key * (beta * (value - tl.sum(key * state, 0, keep_dims=True)))
                scale = tl.rsqrt((tl.sum(query * query) + epsilon) * SHAPE.key_size)
                result = tl.sum(query * state, 0, keep_dims=True) * scale
            results = out + (row + token) * (SHAPE.heads * SHAPE.value_size) + value_column
            tl.store(results, result, in_value & (token >= 0))
            if token == length - pending - 1:
                tl.store(states + target * SHAPE.slot_values + within, state, wanted)


@triton.jit
def _chunk(chunks):
    """Returns this program's row of `chunks`. The slots are int64, because a pool may exceed 2**31 values."""
    fields = chunks + _FIELDS * tl.program_id(0)
    source, target = tl.load(fields + 2).to(tl.int64), tl.load(fields + 3).to(tl.int64)
    return tl.load(fields), tl.load(fields + 1), source, target, tl.load(fields + 4), tl.load(fields + 5)


@triton.jit
def _own_rows(activated, row, SHAPE: tl.constexpr):
    """Returns the place of the chunk's token 0, before which each chunk has room for pending tokens."""
    return activated + (row + _MAX_PENDING * (tl.program_id(0) + 1)) * SHAPE.row_width


@triton.jit
def _load_inputs(inputs, stride, history, source, token, wanted, SHAPE: tl.constexpr):
    """Loads tokens' inputs, from the history if they are before the chunk. Both pointers are for token 0."""
    places = tl.where(token >= 0, inputs + token * stride, history + token * SHAPE.row_width)
    return tl.load(places, wanted & ((token >= 0) | (source >= 0)), other=0.0)


@triton.jit
def softplus(x):
    """Returns log(1 + exp(x)). The quotient undoes the sum's rounding, which would swamp a small result."""
    small = tl.exp(-tl.abs(x))
    total = 1 + small
    return tl.maximum(x, 0.0) + tl.where(total == 1, small, tl.log(total) * small / (total - 1))
