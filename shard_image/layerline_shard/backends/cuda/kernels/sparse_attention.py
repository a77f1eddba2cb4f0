"""The kernel that attends over a window of one cache and the selected rows of another."""

import triton.language as tl

from layerline_shard.backends.cuda.kernels.attention import NOTHING, fold_run, load_queries, products
from layerline_shard.backends.cuda.kernels.row_lists import listed_rows, row_places, rows_seen
from layerline_shard.backends.cuda.kernels.row_ops import capped
from layerline_shard.backends.cuda.launcher import kernel


@kernel("cache", "recent")
def attend_sparse(
    qkv,
    qkv_stride,
    heads,
    kv_heads,
    positions,
    pages,
    cache,
    row_tables,
    ratio,
    recent,
    recent_tables,
    window,
    blocks,
    blocks_token,
    blocks_list,
    budget,
    block,
    tail,
    scale,
    cap,
    sinks,
    has_sinks,
    out,
    log_sums,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_REST: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    POSITIONS: tl.constexpr,
):
    """Attends over one split of a token's rows, for some of its queries that share a key head.

    The grid is the parts of all tokens, by key heads, by splits. The results are as those of `attend`.
    """
    group = heads // kv_heads
    parts = (group + QUERIES - 1) // QUERIES
    token, query = tl.program_id(0) // parts, tl.program_id(0) % parts * QUERIES + tl.arange(0, QUERIES)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    live, head = query < group, kv_head * group + query
    first, rest, peak = load_queries(
        qkv + token * qkv_stride + head * KEYS.size, live, KEYS, KEY_WIDTH, KEY_REST
    )

    table, recent_table = tl.load(row_tables + token), tl.load(recent_tables + token)
    end = tl.where(table >= 0, tl.load(positions + token) + 1, 0)  # padding sees nothing
    visible, in_window = end // ratio, tl.minimum(window, end)
    blocks += token * blocks_token + kv_head * blocks_list
    selected, run_start = rows_seen(blocks, budget, block, tail, visible)
    runs = (in_window + selected + visible - run_start + POSITIONS - 1) // POSITIONS
    own_runs = (runs + splits - 1) // splits

    with_sink = live & (has_sinks != 0) & (split == 0)
    top, total = tl.load(sinks + head, with_sink, other=NOTHING), with_sink.to(tl.float32)
    mixed = tl.zeros((QUERIES, VALUE_WIDTH), tl.float32)
    for run in range(split * own_runs, tl.minimum((split + 1) * own_runs, runs)):
        # The window's entries are the negative ones.
        entry = run * POSITIONS + tl.arange(0, POSITIONS) - in_window
        row, seen = listed_rows(entry, blocks, block, selected, run_start, visible)
        place, slot = row_places(cache, pages + table, row, seen, ratio, kv_head, kv_heads, ROW_BYTES)
        windowed = entry < 0
        recent_place, recent_slot = row_places(
            recent, pages + recent_table, end + entry, windowed, 1, kv_head, kv_heads, ROW_BYTES
        )
        place, slot = tl.where(windowed, recent_place, place), tl.where(windowed, recent_slot, slot)
        seen |= windowed
        scores, keys = products(first, rest, place, slot, seen, KEYS, KEY_WIDTH, KEY_REST)
        scores *= (peak * scale)[:, None]
        if cap > 0:
            scores = capped(scores, cap)
        scores = tl.where(seen[None, :], scores, float("-inf"))
        top, total, mixed = fold_run(top, total, mixed, scores, keys, place, slot, seen, VALUES)

    total = tl.where(total == 0, 1.0, total)  # the split may have had no row
    result, dimension = (token * heads + head) * splits + split, tl.arange(0, VALUE_WIDTH)
    wanted = live[:, None] & (dimension < VALUE_SIZE)
    tl.store(out + result[:, None] * VALUE_SIZE + dimension, mixed / total[:, None], wanted)
    tl.store(log_sums + result, top + tl.log(total), live)
