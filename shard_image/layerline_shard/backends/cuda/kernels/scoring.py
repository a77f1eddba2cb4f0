"""Computes log probabilities from the summaries of the model's own logits."""

import triton.language as tl

from layerline_shard.backends.cuda.kernels.logit_summaries import (
    DEPTH,
    FIELDS,
    FLOAT_MAX,
    LANES,
    LEADER,
    LOG2_E,
    NO_TOKEN,
    PEAK,
    SPAN,
    first_token_of,
    mass_of,
    peak_of,
)
from layerline_shard.backends.cuda.kernels.sample_table import ALTERNATIVES, COLUMNS, TARGET
from layerline_shard.backends.cuda.launcher import kernel


@kernel()
def score(logits, stride, vocabulary, table, summaries, groups, results, width):
    """Writes pairs of a token and its log probability: the row's own token, and then its alternatives.

    The own token is the target, or else the one that was sampled. It is -1 if a logit is not finite.
    """
    row = tl.program_id(0).to(tl.int64)
    settings = table + row * COLUMNS
    alternatives = tl.load(settings + ALTERNATIVES)
    if alternatives >= 0:
        logits += row * stride
        results += row * width
        summary = summaries + row * FIELDS * groups
        token = tl.load(settings + TARGET)
        if token < 0:
            token = tl.load(results)
        top, leader = peak_of(summary, groups)
        total = tl.log(mass_of(summary, groups, top, LOG2_E))
        token = tl.where(top <= FLOAT_MAX, token, -1)
        tl.store(results, token)
        if token >= 0:
            tl.store(results + 1, (tl.load(logits + token) - top - total).to(tl.int32, bitcast=True))
            value = top
            for rank in range(alternatives):
                tl.store(results + 2 + 2 * rank, leader)
                tl.store(results + 3 + 2 * rank, (value - top - total).to(tl.int32, bitcast=True))
                # The leader's group is summarised again with only the tokens that come after it in order.
                group = leader // SPAN * LANES + leader % LANES
                tokens = first_token_of(group) + tl.arange(0, DEPTH) * LANES
                values = tl.load(logits + tokens, tokens < vocabulary, other=float("-inf"))
                later = (values < value) | (values == value) & (tokens > leader)
                peak = tl.max(tl.where(later, values, float("-inf")))
                successor = tl.min(tl.where(later & (values == peak), tokens, NO_TOKEN))
                tl.debug_barrier()
                tl.store(summary + PEAK * groups + group, peak)
                tl.store(summary + LEADER * groups + group, successor.to(tl.float32))
                tl.debug_barrier()
                value, leader = peak_of(summary, groups)
