"""The one pass over whole rows of logits, which applies the logits processors and summarises groups.

Later kernels read the summaries, and only the few groups that these leave in question. A group is DEPTH
tokens that are LANES apart, so that one thread summarises it while its warp reads neighbouring addresses.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.sample_table import (
    ALTERNATIVES,
    BIASES,
    COLUMNS,
    COUNTS,
    DRAFT,
    FREQUENCY,
    MASK,
    MAX_COUNT_ENTRY,
    NUM_ACCEPTED,
    NUM_BIASES,
    POSITION,
    PRESENCE,
    REPETITION,
    SCALE,
    SEED_HIGH,
    SEED_LOW,
    TARGET,
    float_at,
    is_processed,
)
from layerline_shard.backends.cuda.launcher import kernel

DEPTH = tl.constexpr(32)
LANES = tl.constexpr(128)
SPAN = tl.constexpr(32 * 128)  # the tokens of one program

# A row's summary is FIELDS arrays of float32, with an entry for each group. Chances are relative to its peak.
PEAK = tl.constexpr(0)  # the largest logit, or infinity if one is not finite
MASS = tl.constexpr(1)  # the sum of the chances
LEADER = tl.constexpr(2)  # the token that wins the race, or without a race the first that has the peak
LEADER_LOGIT = tl.constexpr(3)
SPEED = tl.constexpr(4)  # the leader's chance divided by its waiting time
LISTED = tl.constexpr(5)  # room for a list of groups
FIELDS = tl.constexpr(6)

TILE = tl.constexpr(2048)  # how many groups' summaries a later kernel reads at once
FLOAT_MAX = tl.constexpr(3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
NO_TOKEN = tl.constexpr(1 << 24)  # Token ids are below this, so a float32 holds them exactly.
_MASKED_LOGIT = tl.constexpr(-1e30)


@kernel()
def summarize(logits, stride, vocabulary, table, counts, processed, summaries, scoring):
    """Summarises a span of a row that is sampled, or with `scoring` of one that is scored.

    Scores are of the model's own logits. A row that is processed for sampling is written to `processed`.
    """
    span, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    settings = table + row * COLUMNS
    if tl.where(scoring != 0, tl.load(settings + ALTERNATIVES) >= 0, tl.load(settings + TARGET) < 0):
        logits += row * stride
        tokens = _span_of(0)
        values = tl.load(_span_of(logits), tokens < vocabulary, other=0.0)
        broken = _has_non_finite(values)
        if (scoring == 0) & is_processed(settings):
            processed += row * vocabulary
            values = _biased(values, tokens, logits, vocabulary, table, settings, processed)
            values = _penalized(values, tokens, vocabulary, settings, counts)
            values = _masked(values, tokens, vocabulary, table, settings)
            tl.store(_span_of(processed), values, tokens < vocabulary)
            broken |= _has_non_finite(values)
        values = tl.where(tokens < vocabulary, values, float("-inf"))

        groups = tl.num_programs(0) * LANES
        summary = summaries + row * FIELDS * groups + span * LANES + tl.arange(0, LANES)
        peak = tl.max(values, 0)
        tl.store(summary + PEAK * groups, tl.where(broken, float("inf"), peak))
        scale = tl.where(scoring != 0, LOG2_E, float_at(settings + SCALE))
        merits = values
        if scale > 0:
            chances = tl.exp2((values - tl.maximum(peak, -FLOAT_MAX)[None, :]) * scale)
            tl.store(summary + MASS * groups, tl.sum(chances, 0))
            if scoring == 0:
                merits = chances / waiting_times(race_key(settings), tokens)
        best = tl.max(merits, 0)
        leader = tl.min(tl.where(merits == best[None, :], tokens, NO_TOKEN), 0)
        leading = tl.where(tokens == leader[None, :], values, float("-inf"))
        tl.store(summary + LEADER * groups, leader.to(tl.float32))
        tl.store(summary + LEADER_LOGIT * groups, tl.max(leading, 0))
        tl.store(summary + SPEED * groups, best)


@triton.jit
def _span_of(start):
    """Adds the program's tokens to `start`, in an order that leaves each thread one address and constants."""
    firsts = start + tl.program_id(0) * SPAN + tl.arange(0, LANES)
    return firsts[None, :] + tl.arange(0, DEPTH)[:, None] * LANES


@triton.jit
def _has_non_finite(values):
    return tl.max(tl.where(tl.abs(values) <= FLOAT_MAX, 0, 1), 0) > 0


@triton.jit
def _biased(values, tokens, logits, vocabulary, table, settings, processed):
    """Adds the biases. They are a list, so they reach the threads that hold their tokens through memory."""
    count = tl.load(settings + NUM_BIASES)
    if count > 0:
        biases = table + tl.load(settings + BIASES)
        tl.store(_span_of(processed), values, tokens < vocabulary)
        tl.debug_barrier()
        for first in range(0, count, 2 * LANES):
            entries = first + tl.arange(0, 2 * LANES)
            token = tl.load(biases + 2 * entries, entries < count, other=0)
            own = (entries < count) & (token // SPAN == tl.program_id(0))
            bias = tl.load(biases + 2 * entries + 1, own, other=0).to(tl.float32, bitcast=True)
            tl.store(processed + token, tl.load(logits + token, own, other=0.0) + bias, own)
        tl.debug_barrier()
        values = tl.load(_span_of(processed), tokens < vocabulary, other=0.0)
    return values


@triton.jit
def _penalized(values, tokens, vocabulary, settings, counts):
    """Applies the penalties, as if the draft tokens before this row had been accepted."""
    counts_row = tl.load(settings + COUNTS).to(tl.int64)
    if counts_row >= 0:
        entries = tl.load(_span_of(counts + counts_row * vocabulary), tokens < vocabulary, other=0)
        entries = entries.to(tl.int32) & MAX_COUNT_ENTRY
        for back in range(tl.load(settings + NUM_ACCEPTED)):
            drafted = tl.load(settings - (back + 1) * COLUMNS + DRAFT)
            entries = tl.where(tokens == drafted, counted(entries), entries)
        factor = float_at(settings + REPETITION)
        lowered = tl.where(values > 0, values / factor, values * factor)
        lowered -= float_at(settings + FREQUENCY) * (entries - 1).to(tl.float32)
        lowered -= tl.where(entries > 1, float_at(settings + PRESENCE), 0.0)
        values = tl.where(entries > 0, lowered, values)
    return values


@triton.jit
def counted(entries):
    """Returns entries of the counts after one more of their token."""
    return tl.minimum(tl.maximum(entries, 1) + 1, MAX_COUNT_ENTRY)


@triton.jit
def _masked(values, tokens, vocabulary, table, settings):
    start = tl.load(settings + MASK)
    if start >= 0:
        lanes = tl.arange(0, LANES)[None, :]
        firsts = table + start + (tl.program_id(0) * SPAN + lanes) // 32
        words = tl.load(firsts + tl.arange(0, DEPTH)[:, None] * (LANES // 32), tokens < vocabulary, other=0)
        values = tl.where((words >> lanes % 32 & 1) != 0, values, _MASKED_LOGIT)
    return values


@triton.jit
def race_key(settings):
    """Returns the key of the row's random numbers, which depends only on its seed and its position."""
    low = tl.load(settings + SEED_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(settings + SEED_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64)
    return _random_bits(_random_bits(high << 32 | low, tl.zeros((), tl.int32)), tl.load(settings + POSITION))


@triton.jit
def _random_bits(key, index):
    """Returns SplitMix64's output number `index`."""
    bits = key + (index + 1).to(tl.uint32, bitcast=True).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


@triton.jit
def waiting_times(key, tokens):
    """Returns -log(1 - u) for each token's u, as native/cpu/scalar/sampler.cpp does but in float32.

    Winners have a small u, which 1 - u would round away, so a series is used for those. The two halves are
    converted apart, because small cards convert 64 bits slowly.
    """
    bits = _random_bits(key, tokens)
    high, low = (bits >> 32).to(tl.uint32).to(tl.float32), (bits.to(tl.uint32) | 1).to(tl.float32)
    u = high * 2.0**-32 + low * 2.0**-64
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 0.03125, series, -tl.log(tl.maximum(1 - u, 2.0**-25)))


@triton.jit
def first_token_of(group):
    return group // LANES * SPAN + group % LANES


@triton.jit
def field_of(summary, groups, FIELD: tl.constexpr, first, other):
    """Returns a field of TILE groups from `first` on, and `other` past the last group."""
    group = first + tl.arange(0, TILE)
    return tl.load(summary + FIELD * groups + group, group < groups, other=other)


@triton.jit
def best_of(merits, tokens, best, winner):
    """Returns the highest merit and the lowest token that has it, of these and of the best so far."""
    highest = tl.maximum(tl.max(merits), best)
    lowest = tl.min(tl.where(merits == highest, tokens, NO_TOKEN))
    return highest, tl.minimum(lowest, tl.where(best == highest, winner, NO_TOKEN))


@triton.jit
def peak_of(summary, groups):
    """Returns the row's largest logit, and if the row had no race, the first token that has it."""
    top, winner = tl.full((), float("-inf"), tl.float32), tl.full((), NO_TOKEN, tl.int32)
    for first in range(0, groups, TILE):
        peaks = field_of(summary, groups, PEAK, first, float("-inf"))
        top, winner = best_of(peaks, field_of(summary, groups, LEADER, first, 0.0).to(tl.int32), top, winner)
    return top, winner


@triton.jit
def mass_of(summary, groups, top, scale):
    """Returns the sum of the row's chances, relative to that of its largest logit."""
    totals = tl.zeros((TILE,), tl.float32)
    for first in range(0, groups, TILE):
        peaks = field_of(summary, groups, PEAK, first, float("-inf"))
        totals += field_of(summary, groups, MASS, first, 0.0) * tl.exp2((peaks - top) * scale)
    return tl.sum(totals)
