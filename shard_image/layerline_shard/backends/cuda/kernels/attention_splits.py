"""Splits a token's positions among programs, and merges their results, in a way that no batch can change.

Segment n is the SEGMENT positions from n * SEGMENT on, and belongs to split n % splits. Each split has its
own online softmax over its segments, and the splits are merged in the order of their numbers. Positions and
splits that a token does not see change none of its bits. So it does not matter which tokens share its tile,
nor whether one worker takes all of the tile's splits or several share them.

A `state` is a softmax's top score, total weight and weighted values, with scores in powers of two. A `tile`
is a chunk's first row, the first and the end of some of its queries, a key head's first query head, and the
number of all heads. The queries of a chunk and a key head are numbered by row and then by head.
"""

import triton
import triton.language as tl

SEGMENT = tl.constexpr(256)
LOG2_E = tl.constexpr(1.4426950408889634)
# This stands for no score. It is finite, because the difference of two infinities would be NaN.
_NOTHING = tl.constexpr(-1e30)
_MERGED_SPLITS = tl.constexpr(8)  # A merge waits once for the loads of so many.


@triton.jit
def queries_of(tile, first, COUNT: tl.constexpr, GROUP: tl.constexpr):
    """Returns the rows and heads of COUNT queries from `first` on, and which of them the tile has."""
    first_row, _, end, first_head, _ = tile
    query = first + tl.arange(0, COUNT)
    return first_row + query // GROUP, first_head + query % GROUP, query < end


@triton.jit
def splits_used(start, end, splits):
    """Returns how many splits have positions from `start` to `end`. It is 1 if both are 0."""
    return tl.minimum((end - 1) // SEGMENT - start // SEGMENT + 1, splits)


@triton.jit
def workers_for(tile, used, scratch_rows, GROUP: tl.constexpr):
    """Returns how many programs share a tile. Only a step's first rows have room for partial results."""
    first_row, _, end, _, _ = tile
    return tl.where(first_row + (end - 1) // GROUP < scratch_rows, tl.minimum(tl.num_programs(2), used), 1)


@triton.jit
def runs_of(index, start, end, splits, POSITIONS: tl.constexpr):
    """Returns the first position of the `index`th used split's segments, and the range of its runs."""
    RUNS: tl.constexpr = SEGMENT // POSITIONS
    first = start // SEGMENT
    # The splits with the lowest numbers may be those of the later segments.
    wrapped = tl.maximum(first % splits + splits_used(start, end, splits) - splits, 0)
    origin = (first + tl.where(index < wrapped, splits - first % splits + index, index - wrapped)) * SEGMENT
    last, period = end - 1 - origin, splits * SEGMENT
    end_run = last // period * RUNS + tl.minimum(last % period // POSITIONS + 1, RUNS)
    return origin, tl.maximum(start - origin, 0) // POSITIONS, end_run


@triton.jit
def run_start(origin, run, splits, POSITIONS: tl.constexpr):
    own = run * POSITIONS
    return tl.multiple_of(origin + own + own // SEGMENT * (splits - 1) * SEGMENT, POSITIONS)


@triton.jit
def empty_state(COUNT: tl.constexpr, WIDTH: tl.constexpr):
    top, total = tl.full((COUNT,), _NOTHING, tl.float32), tl.zeros((COUNT,), tl.float32)
    return top, total, tl.zeros((COUNT, WIDTH), tl.float32)


@triton.jit
def after_run(state, scores, values):
    """Returns the state after one more run of positions."""
    top, total, mixed = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * fading[:, None])
    return new_top, tl.fma(total, fading, tl.sum(weights, 1)), mixed


@triton.jit
def after_split(
    earlier, state, index, used, workers, tile, splits, partial, out, SIZE: tl.constexpr, GROUP: tl.constexpr
):
    """Stores a shared tile's split, or else merges it into the earlier ones. Returns what `finish` takes."""
    row, head, live = queries_of(tile, tile[1], state[2].shape[0], GROUP)
    result, dimension = row * tile[4] + head, tl.arange(0, state[2].shape[1])
    wanted = live[:, None] & (dimension < SIZE)
    if workers > 1:
        record = partial + (result * splits + index) * (SIZE + 4)
        tl.store(record[:, None] + dimension, state[2], wanted)
        tl.store(record + SIZE, state[0], live)
        tl.store(record + SIZE + 1, state[1], live)
    else:
        # The earlier splits' values wait in `out`, because a second accumulator would not fit in registers.
        waiting = out + result.to(tl.int64)[:, None] * SIZE + dimension
        if index > 0:
            tl.debug_barrier()  # Other threads stored them.
            state = _merged((earlier[0], earlier[1], tl.load(waiting, wanted, other=0.0)), state)
            tl.debug_barrier()  # Another thread may not yet have read what this one overwrites.
        if index < used - 1:
            tl.store(waiting, state[2], wanted)
    return state


@triton.jit
def finish(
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
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    MERGED: tl.constexpr,
):
    """Writes a tile's results. Of several workers, the last to arrive merges MERGED queries at a time."""
    first_row, first, end, first_head, heads = tile
    if workers == 1:
        _write(state, tile, first, sinks, has_sinks, out, SIZE, GROUP)
    else:
        counter = counters + (first_row + first // GROUP) * heads + first_head + first % GROUP
        tl.debug_barrier()  # One thread releases the stores of them all.
        if tl.atomic_add(counter, 1, sem="acq_rel") == workers - 1:
            tl.store(counter, 0)
            for some in range(first, end, MERGED):
                merged = _merge_splits(
                    tile, some, used, splits, partial, SIZE, GROUP, MERGED, state[2].shape[1]
                )
                _write(merged, tile, some, sinks, has_sinks, out, SIZE, GROUP)


@triton.jit
def _merge_splits(
    tile,
    first,
    used,
    splits,
    partial,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
):
    row, head, live = queries_of(tile, first, COUNT, GROUP)
    records, dimension = partial + (row * tile[4] + head) * splits * (SIZE + 4), tl.arange(0, WIDTH)
    state = empty_state(COUNT, WIDTH)
    for start in range(0, used, _MERGED_SPLITS):
        for offset in tl.static_range(_MERGED_SPLITS):
            record, held = records + (start + offset) * (SIZE + 4), live & (start + offset < used)
            wanted = held[:, None] & (dimension < SIZE)
            top = tl.load(record + SIZE, held, other=_NOTHING, cache_modifier=".cg")
            total = tl.load(record + SIZE + 1, held, other=0.0, cache_modifier=".cg")
            mixed = tl.load(record[:, None] + dimension, wanted, other=0.0, cache_modifier=".cg")
            state = _merged(state, (top, total, mixed))
    return state


@triton.jit
def _merged(earlier, later):
    """Merges two states. It reduces nothing, so its bits do not depend on the tile's shape or layout."""
    top = tl.maximum(earlier[0], later[0])
    fading, weight = tl.exp2(earlier[0] - top), tl.exp2(later[0] - top)
    mixed = tl.fma(later[2], weight[:, None], earlier[2] * fading[:, None])
    return top, tl.fma(later[1], weight, earlier[1] * fading), mixed


@triton.jit
def _write(state, tile, first, sinks, has_sinks, out, SIZE: tl.constexpr, GROUP: tl.constexpr):
    top, total, mixed = state
    row, head, live = queries_of(tile, first, mixed.shape[0], GROUP)
    sink = tl.load(sinks + head, live & (has_sinks != 0), other=float("-inf")) * LOG2_E
    total += tl.exp2(sink - top)  # If this overflows, the results are rightly zero.
    mixed *= (1 / tl.where(total == 0, 1.0, total))[:, None]  # A query may see nothing.
    dimension, result = tl.arange(0, mixed.shape[1]), (row * tile[4] + head).to(tl.int64)
    tl.store(out + result[:, None] * SIZE + dimension, mixed, live[:, None] & (dimension < SIZE))
