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
def list_members(chosen, slots, tokens, members, counts, SLOTS: tl.constexpr):
    """Lists the slots that chose each expert. An expert's list has room for one from each token."""
    expert, count = tl.program_id(0), 0
    for start in range(0, slots, SLOTS):
        slot = start + tl.arange(0, SLOTS)
        own = (tl.load(chosen + slot, slot < slots, other=-1) == expert).to(tl.int32)
        place = count + tl.cumsum(own, 0) - 1
        tl.store(members + expert * tokens + place, slot, (own != 0) & (place < tokens))
        count += tl.sum(own)
    tl.store(counts + expert, tl.minimum(count, tokens))


@kernel()
def add_expert_outputs(residual, outputs, weights, used, columns, COLUMNS: tl.constexpr):
    token, column = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    own = column < columns
    total = tl.load(residual + token * columns + column, own)
    for slot in range(token * used, (token + 1) * used):
        total += tl.load(weights + slot) * tl.load(outputs + slot * columns + column, own)
    tl.store(residual + token * columns + column, total, own)


@kernel()
def choose_every_matrix(chosen, slots, matrices, SLOTS: tl.constexpr):
    slot = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    tl.store(chosen + slot, slot % matrices, slot < slots)
