"""Kernels that apply RoPE, store a step's keys and values, and attend over the paged cache."""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.kv_pages import PAGE, load_rows, store_rows
from layerline_shard.backends.cuda.kernels.row_ops import capped
from layerline_shard.backends.cuda.launcher import kernel

# This stands for no score. It is finite, because the difference of two infinities would be NaN.
NOTHING = tl.constexpr(-1e30)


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


@kernel("cache")
def attend(
    qkv,
    qkv_stride,
    heads,
    kv_heads,
    cache,
    tiles,
    pages,
    tile_parts,
    scale,
    window,
    cap,
    sinks,
    has_sinks,
    out,
    log_sums,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    HEAD_BYTES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_REST: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    POSITIONS: tl.constexpr,
):
    """Attends over one split of the positions, for queries that share a key head and their pages.

    The grid is the parts of all tiles, by key heads, by splits. `out` is [row, head, split, dimension], so
    with one split it is final. Widths are powers of two, so a key is read as KEY_WIDTH dimensions and then
    KEY_REST more.
    """
    tile, first_query = tiles + 4 * (tl.program_id(0) // tile_parts), tl.program_id(0) % tile_parts * QUERIES
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group, count = heads // kv_heads, tl.load(tile + 1)
    if first_query < count * group:
        position, own_pages = tl.load(tile + 2), pages + tl.load(tile + 3)
        query = first_query + tl.arange(0, QUERIES)
        live = query < count * group
        row, head, at = (
            tl.load(tile) + query // group,
            kv_head * group + query % group,
            position + query // group,
        )

        starts = qkv + row * qkv_stride + head * KEYS.size
        queries, rest, peak = load_queries(starts, live, KEYS, KEY_WIDTH, KEY_REST)

        end = position + tl.minimum(count, (first_query + QUERIES - 1) // group + 1)
        reach = tl.where(window > 0, window, 1 << 30)
        start = tl.maximum(position + first_query // group - reach + 1, 0)
        first_run = start // POSITIONS
        runs = (end + POSITIONS - 1) // POSITIONS
        own_runs = (runs - first_run + splits - 1) // splits
        first_run += split * own_runs

        with_sink = live & (has_sinks != 0) & (split == 0)
        top, total = tl.load(sinks + head, with_sink, other=NOTHING), with_sink.to(tl.float32)
        mixed = tl.zeros((QUERIES, VALUE_WIDTH), tl.float32)
        for run in range(first_run, tl.minimum(first_run + own_runs, runs)):
            seen = run * POSITIONS + tl.arange(0, POSITIONS)
            # What lies outside these positions may be NaN, which even a weight of zero would let through.
            visible = (seen >= start) & (seen < end)
            paged = (seen // PAGE >= start // PAGE) & (seen // PAGE * PAGE < end)
            page = tl.load(own_pages + seen // PAGE, paged, other=0)
            place = cache + (page.to(tl.int64) * kv_heads + kv_head) * HEAD_BYTES
            # Whole pages load faster by column, and the scores of the other slots are replaced.
            keyed = paged if KEYS.by_column else visible
            scores, keys = products(queries, rest, place, seen % PAGE, keyed, KEYS, KEY_WIDTH, KEY_REST)
            scores *= (peak * scale)[:, None]
            if cap > 0:
                scores = capped(scores, cap)
            distance = at[:, None] - seen
            scores = tl.where((distance >= 0) & (distance < reach), scores, float("-inf"))
            top, total, mixed = fold_run(top, total, mixed, scores, keys, place, seen % PAGE, visible, VALUES)

        total = tl.where(total == 0, 1.0, total)  # the split may have had no position
        result, dimension = (row * heads + head) * splits + split, tl.arange(0, VALUE_WIDTH)
        wanted = live[:, None] & (dimension < VALUE_SIZE)
        tl.store(out + result[:, None] * VALUE_SIZE + dimension, mixed / total[:, None], wanted)
        tl.store(log_sums + result, top + tl.log(total), live)


@triton.jit
def load_queries(starts, live, KEYS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_REST: tl.constexpr):
    """Returns the queries' two parts and their peaks. Dividing each by its peak has made it fit float16."""
    queries = tl.load(starts[:, None] + tl.arange(0, KEY_WIDTH), live[:, None], other=0.0)
    peak = tl.maximum(tl.max(tl.abs(queries), 1), 1e-30)
    if KEY_REST:
        dimension = KEY_WIDTH + tl.arange(0, KEY_REST)
        rest = tl.load(starts[:, None] + dimension, live[:, None] & (dimension < KEYS.size), other=0.0)
        peak = tl.maximum(peak, tl.max(tl.abs(rest), 1))
    else:
        rest = queries  # which is never used
    OPERAND: tl.constexpr = tl.float32 if KEYS.kind == "F32" or KEYS.kind == "BF16" else tl.float16
    return (queries / peak[:, None]).to(OPERAND), (rest / peak[:, None]).to(OPERAND), peak


@triton.jit
def products(
    queries, rest, place, slot, wanted, KEYS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_REST: tl.constexpr
):
    """Returns the products of `load_queries`' parts with a run of keys, and those keys' first part."""
    keys = load_rows(place, slot, wanted, 0, KEY_WIDTH, KEYS)
    scores = tl.dot(queries, tl.trans(keys))
    if KEY_REST:
        scores = tl.dot(rest, tl.trans(load_rows(place, slot, wanted, KEY_WIDTH, KEY_REST, KEYS)), scores)
    return scores, keys


@triton.jit
def fold_run(top, total, mixed, scores, keys, place, slot, visible, VALUES: tl.constexpr):
    """Returns an online softmax's peak, total and weighted values after one more run of positions."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    if VALUES.first_byte == 0 and mixed.shape[1] == keys.shape[1]:
        values = keys
    else:
        values = load_rows(place, slot, visible, 0, mixed.shape[1], VALUES)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
    return new_top, total * fading + tl.sum(weights, 1), mixed


@kernel()
def merge_splits(
    partial,
    log_sums,
    splits,
    results,
    size,
    out,
    RESULTS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Merges the splits of `attend`. The grid is tiles of all rows' heads, by tiles of dimensions."""
    result = tl.program_id(0) * RESULTS + tl.arange(0, RESULTS)[:, None]
    split, dimension = tl.arange(0, SPLITS), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    place, wanted = result * splits + split, (result < results) & (split < splits)
    logs = tl.load(log_sums + place, wanted, other=float("-inf"))
    weights = tl.exp(logs - tl.maximum(tl.max(logs, 1, keep_dims=True), NOTHING))
    parts = tl.load(
        partial + place[:, :, None] * size + dimension, wanted[:, :, None] & (dimension < size), other=0.0
    )
    merged = tl.sum(parts * weights[:, :, None], 1) / tl.sum(weights, 1, keep_dims=True)
    tl.store(out + result * size + dimension, merged, (result < results) & (dimension < size))
