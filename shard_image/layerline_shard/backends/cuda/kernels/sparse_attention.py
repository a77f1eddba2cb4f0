"""The kernel that attends over a window of one cache and the selected rows of another."""

import triton.language as tl

from layerline_shard.backends.cuda.kernels.attention import load_queries, products, values_of
from layerline_shard.backends.cuda.kernels.attention_splits import (
    LOG2_E,
    after_run,
    after_split,
    empty_state,
    finish,
    queries_of,
    run_start,
    runs_of,
    splits_used,
    workers_for,
)
from layerline_shard.backends.cuda.kernels.kv_pages import PAGE
from layerline_shard.backends.cuda.kernels.row_lists import listed_rows, page_rows, row_places, rows_seen
from layerline_shard.backends.cuda.kernels.row_ops import capped
from layerline_shard.backends.cuda.launcher import kernel


@kernel("qkv", "cache", "recent", "partial", "out")
def attend_sparse(
    qkv,
    qkv_quads,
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
    splits,
    scratch_rows,
    partial,
    counters,
    out,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_REST: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    POSITIONS: tl.constexpr,
    MERGED: tl.constexpr,
):
    """Attends over some splits of a token's rows, for a tile of its queries that share a key head.

    The grid is all tokens' tiles, by key heads, by workers. The rows that a token sees are numbered from 0,
    the window's first, and are split by those numbers as `attend` splits positions.
    """
    TILES: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    token, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * QUERIES
    kv_head, kv_heads, worker = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    tile = token, first, tl.minimum(first + QUERIES, GROUP), kv_head * GROUP, kv_heads * GROUP
    table, recent_table = tl.load(row_tables + token), tl.load(recent_tables + token)
    end = tl.where(table >= 0, tl.load(positions + token) + 1, 0)  # padding sees nothing
    visible, in_window = end // ratio, tl.minimum(window, end)
    blocks += token.to(tl.int64) * blocks_token + kv_head * blocks_list
    selected, tail_start = rows_seen(blocks, budget, block, tail, visible)
    entries = in_window + selected + visible - tail_start
    used = splits_used(0, entries, splits)
    workers = workers_for(tile, used, scratch_rows, GROUP)

    if worker < workers:
        _, head, live = queries_of(tile, first, QUERIES, GROUP)
        starts = qkv + token.to(tl.int64) * qkv_quads * 4 + head * KEYS.size
        queries = load_queries(starts, live, scale * LOG2_E, KEYS, KEY_WIDTH, KEY_REST)
        state = empty_state(QUERIES, VALUE_WIDTH)
        for index in tl.range(worker, used, workers, disable_licm=True):
            origin, first_run, end_run = runs_of(index, 0, entries, splits, POSITIONS)
            own = empty_state(QUERIES, VALUE_WIDTH)
            for run in range(first_run, end_run):
                # The window's entries are the negative ones.
                entry = run_start(origin, run, splits, POSITIONS) + tl.arange(0, POSITIONS) - in_window
                row, seen = listed_rows(entry, blocks, block, selected, tail_start, visible)
                windowed = entry < 0
                seen |= windowed
                place, slot = row_places(
                    tl.where(windowed, recent, cache),
                    pages + tl.where(windowed, recent_table, table),
                    tl.where(windowed, end + entry, row),
                    seen,
                    tl.where(windowed, 1, ratio),
                    tl.where(windowed, PAGE, page_rows(ratio)),
                    kv_head,
                    kv_heads,
                    ROW_BYTES,
                )
                scores, keys = products(queries, place, slot, seen, KEYS, KEY_WIDTH, KEY_REST)
                if cap > 0:
                    scores = capped(scores, cap * LOG2_E)
                scores = tl.where(seen[None, :], scores, float("-inf"))
                own = after_run(own, scores, values_of(keys, place, slot, seen, VALUES, VALUE_WIDTH))
            state = after_split(
                state, own, index, used, workers, tile, splits, partial, out, VALUE_SIZE, GROUP
            )
        finish(
            state,
            used,
            workers,
            tile,
            splits,
            partial,
            counters,
            sinks,
            has_sinks,
            out,
            VALUE_SIZE,
            GROUP,
            MERGED,
        )
