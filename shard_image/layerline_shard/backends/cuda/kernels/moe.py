"""Kernels that choose experts and sum their outputs, without synchronising with the host."""

import triton
import triton.language as tl

from layerline.models.features import ExpertScoring
from layerline_shard.backends.cuda.kernels.recurrence import softplus
from layerline_shard.backends.cuda.launcher import kernel

_SOFTMAX, _SIGMOID = tl.constexpr(int(ExpertScoring.SOFTMAX)), tl.constexpr(int(ExpertScoring.SIGMOID))


@kernel()
def route(
    logits,
    logits_stride,
    bias,
    biased,
    experts,
    used,
    scoring,
    normalize,
    scale,
    groups,
    groups_used,
    group_best,
    chosen,
    weights,
    EXPERTS: tl.constexpr,
):
    """Chooses each token's experts, best first, and their weights. A program takes one token."""
    token, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    free = expert < experts
    scores = _scores(tl.load(logits + token * logits_stride + expert, free, other=float("-inf")), scoring)
    merits = scores + tl.load(bias + expert, free & (biased != 0), other=0.0)
    # A NaN is chosen first, so that it shows in the weights and not as an expert that does not exist.
    merits = tl.where(merits == merits, merits, float("inf"))
    if groups > 1:
        free = _in_best_groups(merits, expert // (experts // groups), free, groups, groups_used, group_best)

    ranks = tl.full((EXPERTS,), -1, tl.int32)
    for rank in range(used):
        ranks = tl.where(expert == _best(merits, free & (ranks < 0))[1], rank, ranks)
    if normalize != 0:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20
    scores *= scale
    tl.store(chosen + token * used + ranks, expert, ranks >= 0)
    tl.store(weights + token * used + ranks, scores, ranks >= 0)


@kernel()
def route_by_token(
    logits,
    logits_stride,
    tokens,
    table,
    vocabulary,
    experts,
    used,
    scoring,
    normalize,
    scale,
    chosen,
    weights,
    EXPERTS: tl.constexpr,
):
    """Looks up one token's experts, and weights them. A token outside the vocabulary gives NaN."""
    row, expert = tl.program_id(0), tl.arange(0, EXPERTS)
    scores = tl.load(logits + row * logits_stride + expert, expert < experts, other=float("-inf"))
    scores = _scores(scores, scoring)
    token = tl.load(tokens + row)
    known = (token >= 0) & (token < vocabulary)
    listed = table + tl.where(known, token, 0) * 2 * used
    ranks = tl.full((EXPERTS,), -1, tl.int32)
    for rank in range(used):
        ranks = tl.where(expert == tl.load(listed + rank), rank, ranks)
    scores *= tl.load(listed + used + ranks, ranks >= 0, other=0).to(tl.float32)
    if normalize != 0:
        scores /= tl.sum(tl.where(ranks >= 0, scores, 0.0)) + 1e-20
    tl.store(chosen + row * used + ranks, expert, ranks >= 0)
    tl.store(weights + row * used + ranks, tl.where(known, scores * scale, float("nan")), ranks >= 0)


@triton.jit
def _scores(logits, scoring):
    if scoring == _SIGMOID:
        scores = 1 / (1 + tl.exp(-logits))
    elif scoring == _SOFTMAX:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    else:
        scores = tl.sqrt(softplus(logits))
    return scores


@triton.jit
def _best(merits, free):
    """Returns the highest merit among the `free` experts, and the first of them that has it."""
    expert = tl.arange(0, merits.shape[0])
    top = tl.max(tl.where(free, merits, float("-inf")))
    return top, tl.min(tl.where(free & ~(merits < top), expert, merits.shape[0]))


@triton.jit
def _in_best_groups(merits, group, free, groups, groups_used, group_best):
    """Returns the mask of the experts that are in the best `groups_used` groups."""
    expert = tl.arange(0, merits.shape[0])
    standings = tl.zeros(merits.shape, tl.float32)
    for index in range(groups):
        left = group == index
        for _ in range(group_best):
            top, best = _best(merits, left)
            standings += tl.where(group == index, top, 0.0)
            left &= expert != best
    losing = free
    for _ in range(groups_used):
        losing &= group != tl.sum(tl.where(expert == _best(standings, losing)[1], group, 0))
    return free & ~losing


@kernel()
def list_tiles(chosen, slots, size, tiles, counters, matrices, members, VALUES: tl.constexpr):
    """Deals the slots that chose each expert into tiles of `size`. A program takes one expert.

    It writes each tile's expert to `matrices` and its slots to `members`, with -1 where there is none. The
    tiles come in any order, which changes no result. The counters are of tiles taken and of programs done.
    """
    expert, lane = tl.program_id(0), tl.arange(0, VALUES)
    hits = tl.zeros((VALUES,), tl.int32)
    for start in range(0, slots, VALUES):
        hits += (tl.load(chosen + start + lane, start + lane < slots, other=-1) == expert).to(tl.int32)
    count = tl.sum(hits)
    if count > 0:
        needed = tl.cdiv(count, size)
        first = tl.atomic_add(counters, needed, sem="relaxed")
        _fill(matrices, first, first + needed, expert, VALUES)
        _fill(members, first * size + count, (first + needed) * size, -1, VALUES)
        listed = first * size
        for start in range(0, slots, VALUES):
            own = (tl.load(chosen + start + lane, start + lane < slots, other=-1) == expert).to(tl.int32)
            tl.store(members + listed + tl.cumsum(own, 0) - 1, start + lane, own != 0)
            listed += tl.sum(own)
    if tl.atomic_add(counters + 1, 1, sem="acq_rel") == tl.num_programs(0) - 1:
        _fill(matrices, tl.atomic_xchg(counters, 0, sem="relaxed"), tiles, -1, VALUES)
        tl.store(counters + 1, 0)


@triton.jit
def _fill(array, first, end, value, VALUES: tl.constexpr):
    for start in range(first, end, VALUES):
        place = start + tl.arange(0, VALUES)
        tl.store(array + place, value, place < end)


@kernel()
def add_expert_outputs(residual, outputs, weights, used, columns, COLUMNS: tl.constexpr):
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = column < columns
    total = tl.load(residual + token * columns + column, own)
    outputs += token.to(tl.int64) * used * columns + column
    for slot in range(used):
        total += tl.load(weights + token * used + slot) * tl.load(outputs + slot * columns, own)
    tl.store(residual + token * columns + column, total, own)
