"""The kernel that attends over the paged cache. One variant serves steps of every size."""

import triton
import triton.language as tl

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
from layerline_shard.backends.cuda.kernels.kv_pages import PAGE, load_rows
from layerline_shard.backends.cuda.kernels.row_ops import capped
from layerline_shard.backends.cuda.launcher import kernel

_SEARCHED = tl.constexpr(256)


@kernel("qkv", "cache", "partial", "out")
def attend(
    qkv,
    qkv_quads,
    cache,
    chunks,
    num_chunks,
    pages,
    window,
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
    HEAD_BYTES: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_REST: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    POSITIONS: tl.constexpr,
    MERGED: tl.constexpr,
):
    """Attends over some splits of the positions, for a tile of queries that share a chunk and a key head.

    The grid is tiles, by key heads, by workers. A row of `qkv` has `qkv_quads` times four values. Widths are
    powers of two, so a key is read as KEY_WIDTH dimensions and then KEY_REST more, or in steps of KEY_WIDTH.
    """
    kv_head, kv_heads, worker = tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    number = _chunk_of(chunks, num_chunks, GROUP, QUERIES)
    tile = _tile_in(chunks, number, GROUP, QUERIES)
    first_row, first, position = tile[0], tile[1], tl.load(chunks + 4 * number + 2)
    pages += tl.load(chunks + 4 * number + 3)
    reach = tl.where(window > 0, window, 1 << 30)
    start = tl.maximum(position + first // GROUP - reach + 1, 0)
    end = position + (tile[2] - 1) // GROUP + 1
    used = splits_used(start, end, splits)
    workers = workers_for(tile, used, scratch_rows, GROUP)

    if (first < tile[2]) & (worker < workers):
        row, head, live = queries_of(tile, first, QUERIES, GROUP)
        starts = qkv + row.to(tl.int64) * qkv_quads * 4 + head * KEYS.size
        queries = load_queries(starts, live, scale * LOG2_E, KEYS, KEY_WIDTH, KEY_REST)
        at = position + row - first_row
        state = empty_state(QUERIES, VALUE_WIDTH)
        for index in tl.range(worker, used, workers, disable_licm=True):
            origin, first_run, end_run = runs_of(index, start, end, splits, POSITIONS)
            own = empty_state(QUERIES, VALUE_WIDTH)
            for run in range(first_run, end_run):
                seen = run_start(origin, run, splits, POSITIONS) + tl.arange(0, POSITIONS)
                # What lies outside these positions may be NaN, which even a weight of zero would let through.
                visible = (seen >= start) & (seen < end)
                paged = (seen // PAGE >= start // PAGE) & (seen // PAGE * PAGE < end)
                page = tl.load(pages + seen // PAGE, paged, other=0)
                place = cache + (page.to(tl.int64) * kv_heads + kv_head) * HEAD_BYTES
                slot = tl.arange(0, POSITIONS) % PAGE
                # Whole pages load faster by column, and the scores of the other slots are replaced.
                keyed = paged if KEYS.by_column else visible
                scores, keys = products(queries, place, slot, keyed, KEYS, KEY_WIDTH, KEY_REST)
                if cap > 0:
                    scores = capped(scores, cap * LOG2_E)
                distance = (at[:, None] - seen).to(tl.uint32, bitcast=True)  # A later position is far.
                scores = tl.where(distance < reach.to(tl.uint32), scores, float("-inf"))
                own = after_run(own, scores, values_of(keys, place, slot, visible, VALUES, VALUE_WIDTH))
            # Reading the tile again keeps the compiler from holding the results' addresses through the runs.
            tile = _tile_in(chunks, number, GROUP, QUERIES)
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


@triton.jit
def _tile_in(chunks, number, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    first_row, length = tl.load(chunks + 4 * number), tl.load(chunks + 4 * number + 1)
    first = (tl.program_id(0) - _first_tile(number, first_row, GROUP, QUERIES)) * QUERIES
    end = tl.minimum(first + QUERIES, length * GROUP)
    return first_row, first, end, tl.program_id(1) * GROUP, tl.num_programs(1) * GROUP


@triton.jit
def _first_tile(number, first_row, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """Returns a chunk's first tile. Each chunk thus has the tiles that it needs, and at most one more."""
    return number + first_row * GROUP // QUERIES


@triton.jit
def _chunk_of(chunks, num_chunks, GROUP: tl.constexpr, QUERIES: tl.constexpr):
    """Returns the number of the last chunk whose tiles start at or before this program's."""
    # A tensor in place of this scalar would hide the loads' alignment from the compiler.
    found = -1
    for start in range(0, num_chunks, _SEARCHED):
        number = start + tl.arange(0, _SEARCHED)
        first_row = tl.load(chunks + 4 * number, number < num_chunks, other=0)
        length = tl.load(chunks + 4 * number + 1, number < num_chunks, other=0)
        begun = (length > 0) & (_first_tile(number, first_row, GROUP, QUERIES) <= tl.program_id(0))
        found += tl.sum(begun.to(tl.int32))
    return found


@triton.jit
def load_queries(starts, live, factor, KEYS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_REST: tl.constexpr):
    """Returns what `products` takes for the queries at `starts` times `factor`."""
    source = starts, live, factor
    if KEYS.size > KEY_WIDTH + KEY_REST:
        return source
    elif KEY_REST:  # noqa: RET505 (Triton would also compile what follows a return.)
        return _piece(source, 0, KEY_WIDTH, KEYS), _piece(source, KEY_WIDTH, KEY_REST, KEYS)
    else:
        return (_piece(source, 0, KEY_WIDTH, KEYS),)


@triton.jit
def _piece(source, first, WIDTH: tl.constexpr, KEYS: tl.constexpr):
    """Returns some dimensions of the queries, in the type that `load_rows` gives the keys."""
    starts, live, factor = source
    dimension = first + tl.arange(0, WIDTH)
    piece = factor * tl.load(starts[:, None] + dimension, live[:, None] & (dimension < KEYS.size), other=0.0)
    return piece.to(tl.float32 if KEYS.kind == "F32" or KEYS.kind == "BF16" else tl.float16)


@triton.jit
def products(
    queries, place, slot, wanted, KEYS: tl.constexpr, KEY_WIDTH: tl.constexpr, KEY_REST: tl.constexpr
):
    """Returns the products of the queries with a run of keys, and those keys' first KEY_WIDTH dimensions."""
    keys = load_rows(place, slot, wanted, 0, KEY_WIDTH, KEYS)
    if KEYS.size > KEY_WIDTH + KEY_REST:
        scores = tl.zeros((queries[0].shape[0], slot.shape[0]), tl.float32)
        for first in range(0, KEYS.size, KEY_WIDTH):
            some = load_rows(place, slot, wanted, first, KEY_WIDTH, KEYS)
            scores = tl.dot(_piece(queries, first, KEY_WIDTH, KEYS), tl.trans(some), scores)
    else:
        scores = tl.dot(queries[0], tl.trans(keys))
        if KEY_REST:
            rest = load_rows(place, slot, wanted, KEY_WIDTH, KEY_REST, KEYS)
            scores = tl.dot(queries[1], tl.trans(rest), scores)
    return scores, keys


@triton.jit
def values_of(keys, place, slot, wanted, VALUES: tl.constexpr, WIDTH: tl.constexpr):
    """Returns a run's values. A latent cache's are the first part of its keys, if that is as wide."""
    if VALUES.first_byte == 0 and keys.shape[1] == WIDTH:
        values = keys
    else:
        values = load_rows(place, slot, wanted, 0, WIDTH, VALUES)
    return values
