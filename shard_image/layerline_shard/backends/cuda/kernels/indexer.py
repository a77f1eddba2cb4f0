"""Kernels that score a cache's rows and keep the best, in memory that does not depend on the context.

A shortlist is CAPACITY ranks and then CAPACITY block numbers. Blocks are offered in ascending order and stay
in it, so ties go to the lower number and nothing is sorted. A full shortlist is trimmed to the budget.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.attention import load_queries, products
from layerline_shard.backends.cuda.kernels.row_lists import listed_rows, page_rows, row_places, rows_seen
from layerline_shard.backends.cuda.launcher import kernel

# These are the ranks of the two infinities, and one for no block at all.
_HIGHEST, _LOWEST, _ABSENT = tl.constexpr(0x7F800000), tl.constexpr(-0x7F800000), tl.constexpr(-0x7F800001)


@kernel("cache")
def shortlist_blocks(
    queries,
    query_token,
    query_head,
    group,
    weights,
    has_weights,
    weight_token,
    cache,
    ratio,
    pages,
    row_tables,
    positions,
    candidates,
    candidate_token,
    candidate_budget,
    candidate_block,
    candidate_tail,
    rectified,
    block,
    span,
    pinned,
    budget,
    shortlists,
    counts,
    KEYS: tl.constexpr,
    ROW_BYTES: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    KEY_REST: tl.constexpr,
    HEADS: tl.constexpr,
    POSITIONS: tl.constexpr,
    CAPACITY: tl.constexpr,
):
    """Leaves the best blocks of one split of a token's rows. The grid is tokens by lists by splits.

    `span` neighbouring lanes score one block, so it is a power of two that divides both that and POSITIONS.
    """
    token, split, splits = tl.program_id(0), tl.program_id(2), tl.num_programs(2)
    own = (token * tl.num_programs(1) + tl.program_id(1)) * splits + split
    shortlist, table = shortlists + own * 2 * CAPACITY, tl.load(row_tables + token)
    visible = tl.where(table >= 0, (tl.load(positions + token) + 1) // ratio, 0)
    candidates += token * candidate_token
    selected, run_start = rows_seen(candidates, candidate_budget, candidate_block, candidate_tail, visible)
    # The last candidate block may be unfinished, and pinning needs the exact number of rows.
    last = selected - candidate_block
    last_start, listed = listed_rows(last, candidates, candidate_block, selected, run_start, visible)
    selected -= tl.where(listed, tl.maximum(last_start + candidate_block - run_start, 0), 0)
    blocks = (selected + visible - run_start + block - 1) // block

    live = tl.arange(0, HEADS) < group
    head = tl.program_id(1) * group + tl.arange(0, HEADS)
    starts = queries + token * query_token + head * query_head
    # A ranking does not depend on the queries' scale, so each is divided by its peak to fit float16.
    peak = tl.full((HEADS,), 1e-30, tl.float32)
    for first in range(0, KEYS.size, KEY_WIDTH):
        dimension = first + tl.arange(0, KEY_WIDTH)
        piece = tl.load(starts[:, None] + dimension, live[:, None] & (dimension < KEYS.size), other=0.0)
        peak = tl.maximum(peak, tl.max(tl.abs(piece), 1))
    scaled = load_queries(starts, live, 1 / peak[:, None], KEYS, KEY_WIDTH, KEY_REST)
    factors = peak * tl.load(weights + token * weight_token + head, live & (has_weights != 0), other=1.0)

    lane, each_run = tl.arange(0, POSITIONS), POSITIONS // span
    share = ((blocks + each_run - 1) // each_run + splits - 1) // splits * each_run
    count, threshold = 0, _ABSENT
    for start in tl.range(
        split * share, tl.minimum((split + 1) * share, blocks), each_run, disable_licm=True
    ):
        number = start + lane // span
        ranks = tl.full((POSITIONS,), _LOWEST, tl.int32)
        for offset in range(0, tl.where(blocks > budget, block, 0), span):
            entry = number * block + offset + lane % span
            row, seen = listed_rows(entry, candidates, candidate_block, selected, run_start, visible)
            place, slot = row_places(
                cache, pages + table, row, seen, ratio, page_rows(ratio), 0, 1, ROW_BYTES
            )
            scores, _ = products(scaled, place, slot, seen, KEYS, KEY_WIDTH, KEY_REST)
            scores = tl.where((rectified != 0) & (scores < 0), 0.0, scores)
            scores = tl.sum(tl.where(live[:, None], scores * factors[:, None], 0.0), 0)
            ranks = tl.maximum(ranks, tl.where(seen, _ranks_of(scores), _LOWEST))
        distance = 1
        while distance < span:
            ranks = tl.maximum(ranks, tl.gather(ranks, lane ^ distance, 0))
            distance *= 2
        ranks = tl.where(number >= blocks - pinned, _HIGHEST, ranks)
        ranks = tl.where((number < blocks) & (lane % span == 0), ranks, _ABSENT)
        if block == 1:
            number = listed_rows(number, candidates, candidate_block, selected, run_start, visible)[0]
        count, threshold = _offer(shortlist, count, threshold, ranks, number, budget, CAPACITY)
    if count > budget:
        count, threshold = _trim(shortlist, count, budget, CAPACITY)
    tl.store(counts + own, count)


@kernel()
def merge_shortlists(shortlists, counts, splits, budget, out, out_token, out_list, CAPACITY: tl.constexpr):
    """Merges the splits' shortlists into the first, and writes the result. The grid is tokens by lists."""
    own = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * splits
    shortlist, index = shortlists + own * 2 * CAPACITY, tl.arange(0, CAPACITY // 2)
    count, threshold = tl.load(counts + own), _ABSENT
    for split in tl.range(1, splits, disable_licm=True):
        later, held = shortlist + split * 2 * CAPACITY + index, index < tl.load(counts + own + split)
        ranks, numbers = tl.load(later, held, other=_ABSENT), tl.load(later + CAPACITY, held, other=0)
        count, threshold = _offer(shortlist, count, threshold, ranks, numbers, budget, CAPACITY)
    if count > budget:
        count, threshold = _trim(shortlist, count, budget, CAPACITY)
    tl.debug_barrier()
    numbers = tl.load(shortlist + CAPACITY + index, index < count, other=-1).to(tl.float32)
    tl.store(
        out + tl.program_id(0) * out_token + tl.program_id(1) * out_list + index, numbers, index < budget
    )


@triton.jit
def _ranks_of(scores):
    """Returns integers in the order of the scores. Both zeros have one rank, and NaN has the lowest."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > _HIGHEST, _LOWEST, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _offer(shortlist, count, threshold, ranks, numbers, budget, CAPACITY: tl.constexpr):
    """Appends at most CAPACITY / 2 blocks, those above `threshold`. Returns the new count and threshold."""
    passing = (ranks > threshold).to(tl.int32)
    added = tl.sum(passing)
    if count + added > CAPACITY:
        count, threshold = _trim(shortlist, count, budget, CAPACITY)
    places = shortlist + count + tl.cumsum(passing, 0) - 1
    tl.store(places, ranks, passing != 0)
    tl.store(places + CAPACITY, numbers, passing != 0)
    return count + added, threshold


@triton.jit
def _trim(shortlist, count, budget, CAPACITY: tl.constexpr):
    """Drops all but the best `budget` blocks. Returns their count, and the last one's rank."""
    tl.debug_barrier()  # other threads wrote the entries
    index = tl.arange(0, CAPACITY)
    ranks = tl.load(shortlist + index, index < count, other=_ABSENT)
    low, high = _LOWEST, _HIGHEST
    while low < high:
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        too_few = tl.sum((ranks > middle).to(tl.int32)) < budget
        low, high = tl.where(too_few, low, middle + 1), tl.where(too_few, middle, high)
    ties = budget - tl.sum((ranks > low).to(tl.int32))
    kept = (ranks > low) | ((ranks == low) & (tl.cumsum((ranks == low).to(tl.int32), 0) <= ties))
    places = tl.cumsum(kept.to(tl.int32), 0) - 1
    tl.debug_barrier()  # another thread may not yet have read what this one overwrites
    tl.store(shortlist + places, ranks, kept)
    numbers = tl.load(shortlist + CAPACITY + index, kept, other=0)
    tl.debug_barrier()
    tl.store(shortlist + CAPACITY + places, numbers, kept)
    return budget, low
