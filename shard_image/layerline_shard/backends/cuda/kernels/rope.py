"""The kernel that applies RoPE, and stores a step's keys and values."""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.kv_pages import PAGE, store_rows
from layerline_shard.backends.cuda.launcher import kernel


@kernel("cache")
def rotate_and_store(
    qkv,
    qkv_stride,
    tokens,
    heads,
    kv_heads,
    cos_sin,
    rotary_size,
    rotate_from,
    halves,
    query_norm,
    query_norm_size,
    query_epsilon,
    key_norm,
    key_norm_size,
    key_epsilon,
    cache,
    slots,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEAD_BYTES: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Normalises and rotates queries and keys, and stores keys and values. A slot of -1 is padding.

    The grid is tiles of all tokens' heads, by the three roles: queries, keys and values.
    """
    role = tl.program_id(1)
    own_heads = tl.where(role == 0, heads, kv_heads)
    if tl.program_id(0) * HEADS < tokens * own_heads:
        pair = tl.program_id(0) * HEADS + tl.arange(0, HEADS)
        token, head = pair // own_heads, pair % own_heads
        live = token < tokens
        slot = tl.load(slots + token, live, other=-1)
        place = cache + ((slot // PAGE).to(tl.int64) * kv_heads + head) * HEAD_BYTES
        if role < 2:
            starts = qkv + token * qkv_stride + (role * heads + head) * KEYS.size
            if role == 0:
                norm, norm_size, epsilon = query_norm, query_norm_size, query_epsilon
            else:
                norm, norm_size, epsilon = key_norm, key_norm_size, key_epsilon
            rows = _rotated(
                starts[:, None],
                live[:, None],
                norm,
                norm_size,
                epsilon,
                (cos_sin + token * rotary_size)[:, None],
                rotary_size,
                rotate_from,
                halves,
                KEYS.size,
                WIDTH,
            )
            if role == 1:
                store_rows(place, slot % PAGE, slot >= 0, rows, KEYS)
        else:
            dimension = tl.arange(0, WIDTH)
            starts = qkv + token * qkv_stride + (heads + kv_heads) * KEYS.size + head * VALUES.size
            rows = tl.load(starts[:, None] + dimension, live[:, None] & (dimension < VALUES.size), other=0.0)
            store_rows(place, slot % PAGE, slot >= 0, rows, VALUES)


@triton.jit
def _rotated(
    starts,
    live,
    norm,
    norm_size,
    epsilon,
    cos_sin,
    rotary_size,
    first,
    halves,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Returns the heads at `starts` after their norm and RoPE, and also writes them back."""
    dimension = tl.arange(0, WIDTH)[None, :]
    within = dimension - first
    rotates = (within >= 0) & (within < rotary_size)
    second = tl.where(halves != 0, within >= rotary_size // 2, (within & 1) != 0)
    distance = tl.where(halves != 0, rotary_size // 2, 1)
    other = tl.where(second, dimension - distance, dimension + distance)
    leader = tl.minimum(dimension, other) - first
    angle = cos_sin + tl.where(halves != 0, 2 * leader, leader)

    rows = tl.load(starts + dimension, live & (dimension < SIZE), other=0.0)
    partners = tl.load(starts + other, live & rotates, other=0.0)
    squares = tl.sum(tl.where(dimension < norm_size, rows * rows, 0.0), 1, keep_dims=True)
    scale = tl.rsqrt(squares / tl.maximum(norm_size, 1) + epsilon)
    rows *= tl.where(dimension < norm_size, scale * tl.load(norm + dimension, dimension < norm_size), 1.0)
    normed = rotates & (other < norm_size)
    partners *= tl.where(normed, scale * tl.load(norm + other, normed), 1.0)
    cos, sin = tl.load(angle, live & rotates, other=1.0), tl.load(angle + 1, live & rotates, other=0.0)
    rows = rows * cos + tl.where(second, partners, -partners) * sin
    tl.debug_barrier()  # another thread may not yet have read its partner
    tl.store(starts + dimension, rows, live & (dimension < SIZE))
    return rows
