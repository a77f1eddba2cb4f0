"""Draws each row's token from its summary, by the exponential race of native/cpu/scalar/sampler.cpp.

One program of one compiled variant does a row, so its float sums have the same order in any batch.

The helpers take two tuples. A `row` is its logits, the vocabulary, its summary, the number of groups, its
largest logit and its scale. A `subset` is (floor, centre, reach): the tokens whose logit is at least
`floor`, and whose log2 chance is less than `reach` away from `centre`.
"""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.kernels.logit_summaries import (
    DEPTH,
    FIELDS,
    FLOAT_MAX,
    LANES,
    LEADER,
    LEADER_LOGIT,
    LISTED,
    NO_TOKEN,
    PEAK,
    SPEED,
    TILE,
    best_of,
    counted,
    field_of,
    first_token_of,
    mass_of,
    peak_of,
    race_key,
    waiting_times,
)
from layerline_shard.backends.cuda.kernels.sample_table import (
    COLUMNS,
    COUNTS,
    DRAFT,
    LOG_MIN_P,
    MAX_COUNT_ENTRY,
    NEGLIGIBLE_BITS,
    NUM_ACCEPTED,
    SCALE,
    SLOT,
    TARGET,
    TOP_K,
    TOP_P,
    TYPICAL_P,
    float_at,
    is_processed,
)
from layerline_shard.backends.cuda.launcher import kernel

_GATHERED = tl.constexpr(256)  # how many listed groups are read at once


@kernel()
def pick(
    logits, stride, vocabulary, table, counts, processed, summaries, groups, results, width, last_tokens
):
    """Writes a row's token, or -1 if a logit is not finite. A chunk without draft tokens also keeps it."""
    number = tl.program_id(0).to(tl.int64)
    settings = table + number * COLUMNS
    if tl.load(settings + TARGET) < 0:
        logits += number * stride
        if is_processed(settings):
            logits = processed + number * vocabulary
        summary = summaries + number * FIELDS * groups
        top, token = peak_of(summary, groups)
        scale = float_at(settings + SCALE)
        if (top <= FLOAT_MAX) & (scale > 0):
            token = _draw((logits, vocabulary, summary, groups, top, scale), settings)
        token = tl.where(top <= FLOAT_MAX, token, -1)
        tl.store(results + number * width, token)
        if (tl.load(settings + DRAFT) < 0) & (tl.load(settings + NUM_ACCEPTED) == 0):
            _keep(token, settings, vocabulary, counts, last_tokens)


@kernel()
def accept(vocabulary, table, counts, results, width, last_tokens):
    """Keeps the tokens of a chunk that starts at this row, up to the first that is not its draft token."""
    number = tl.program_id(0)
    settings = table + number * COLUMNS
    going = (tl.load(settings + DRAFT) >= 0) & (tl.load(settings + NUM_ACCEPTED) == 0)
    while going:
        token = tl.load(results + number * width)
        _keep(token, settings, vocabulary, counts, last_tokens)
        going = (token >= 0) & (token == tl.load(table + number * COLUMNS + DRAFT))
        number += 1
        tl.debug_barrier()  # The next token may be the same one.


@triton.jit
def _keep(token, settings, vocabulary, counts, last_tokens):
    """Makes `token` its slot's last, and counts it for the penalties."""
    slot, counts_row = tl.load(settings + SLOT), tl.load(settings + COUNTS).to(tl.int64)
    tl.store(last_tokens + slot, token, slot > 0)
    if (token >= 0) & (counts_row >= 0):
        entry = counts + counts_row * vocabulary + token
        before = tl.load(entry).to(tl.int32) & MAX_COUNT_ENTRY
        tl.debug_barrier()  # Every warp reads it before any writes it.
        tl.store(entry, counted(before).to(tl.int16))


@triton.jit
def _draw(row, settings):
    """Applies top_k, top_p, min_p and typical_p, and returns the winner of those that they leave."""
    _, vocabulary, summary, groups, top, scale = row
    top_k, top_p, typical_p = (
        tl.load(settings + TOP_K),
        float_at(settings + TOP_P),
        float_at(settings + TYPICAL_P),
    )
    zero, anywhere = tl.zeros((), tl.float32), tl.full((), float("inf"), tl.float32)
    floor = tl.maximum(top - NEGLIGIBLE_BITS / scale, -FLOAT_MAX)
    limited = (top_k > 0) & (top_k < vocabulary)
    if limited:
        floor = _cut(row, _top_k_bound(row, floor, top_k), top_k.to(tl.float32), zero)
    quota = anywhere
    if top_p < 1:
        if limited:
            quota = top_p * _mass(row, (floor, zero, anywhere))[0]
        else:
            quota = top_p * mass_of(summary, groups, top, scale)
    floor = tl.maximum(floor, top + float_at(settings + LOG_MIN_P) / scale)
    centre = zero
    if typical_p > 0:
        if top_p < 1:
            floor = _cut(row, floor, quota, scale)
        total, moment = _mass(row, (floor, zero, anywhere))
        centre, quota = moment / total, typical_p * total

    # top_p keeps the tokens nearest to the likeliest, and typical_p those nearest to the mean, until they
    # make up the quota. The winner among many also wins in any subset that has it, so nothing is sorted.
    key, reach, winner, going = race_key(settings), anywhere, tl.zeros((), tl.int32), top <= FLOAT_MAX
    while going:
        winner = _race(row, (floor, centre, reach), key)
        going = quota < anywhere
        if going:
            reach = tl.abs((tl.load(row[0] + winner) - top) * scale - centre)
            nearer = _mass(row, (floor, centre, reach))[0]
            going = (nearer > 0) & (nearer >= quota)
    return winner


@triton.jit
def _race(row, subset, key):
    """Returns the token of the subset that has the highest chance divided by its waiting time.

    Only a group whose leader is outside the subset, and faster than every leader inside, is read again.
    """
    _, _, summary, groups, top, scale = row
    best, winner = tl.full((), -1.0, tl.float32), tl.full((), NO_TOKEN, tl.int32)
    for first in range(0, groups, TILE):
        inside = _is_in(field_of(summary, groups, LEADER_LOGIT, first, float("-inf")), row, subset)
        speeds = tl.where(inside, _leaders_speeds(row, first), -2.0)
        best, winner = best_of(
            speeds, field_of(summary, groups, LEADER, first, 0.0).to(tl.int32), best, winner
        )
    count = _list_groups(row, subset, best)
    for first in range(0, count, _GATHERED):
        tokens, values = _gather(row, first, count)
        speeds = tl.exp2((values - top) * scale) / waiting_times(key, tokens)
        best, winner = best_of(tl.where(_is_in(values, row, subset), speeds, -2.0), tokens, best, winner)
    return winner


@triton.jit
def _leaders_speeds(row, first):
    _, _, summary, groups, top, scale = row
    peaks = field_of(summary, groups, PEAK, first, float("-inf"))
    return field_of(summary, groups, SPEED, first, 0.0) * tl.exp2((peaks - top) * scale)


@triton.jit
def _mass(row, subset):
    """Returns the sum of the subset's chances, and the sum of each chance times its log2."""
    count = _list_groups(row, subset, -1.0)
    totals, moments = tl.zeros((_GATHERED,), tl.float32), tl.zeros((_GATHERED,), tl.float32)
    for first in range(0, count, _GATHERED):
        values = _gather(row, first, count)[1]
        inside = _is_in(values, row, subset)
        logs = tl.where(inside, (values - row[4]) * row[5], 0.0)
        chances = tl.where(inside, tl.exp2(logs), 0.0)
        totals += tl.sum(chances, 0)
        moments += tl.sum(chances * logs, 0)
    return tl.sum(totals), tl.sum(moments)


@triton.jit
def _top_k_bound(row, low, top_k):
    """Returns a logit, from `low` up, that at least the best `top_k` tokens reach and few others do."""
    _, _, summary, groups, high, _ = row
    peaks = tl.full((TILE,), float("-inf"), tl.float32)
    for first in range(0, groups, TILE):
        peaks = tl.maximum(peaks, field_of(summary, groups, PEAK, first, float("-inf")))
    while low < high:
        cut = _between(low, high)
        count = tl.sum((peaks >= cut).to(tl.int32))
        if count >= top_k:
            low = tl.min(tl.where(peaks >= cut, peaks, high))
            high = tl.where(count == top_k, low, high)
        else:
            high = tl.max(tl.where(peaks < cut, peaks, low))
    return low


@triton.jit
def _cut(row, low, quota, scale):
    """Returns the highest logit, from `low` up, whose tokens and those above have a mass of `quota`.

    The mass is at that `scale`, so with 0 it is their number. Each pass moves a bound onto a token's logit.
    """
    top = row[4]
    count = _list_groups(row, (low, 0.0, float("inf")), -1.0)
    cut, high = low, top  # The first try is `low`, since the bound for top_k is often exact.
    while low < high:
        totals = tl.zeros((_GATHERED,), tl.float32)
        above, below = tl.zeros_like(totals) + high, tl.zeros_like(totals) + low
        for first in range(0, count, _GATHERED):
            values = _gather(row, first, count)[1]
            totals += tl.sum(tl.where(values >= cut, tl.exp2((values - top) * scale), 0.0), 0)
            above = tl.minimum(above, tl.min(tl.where(values >= cut, values, high), 0))
            below = tl.maximum(below, tl.max(tl.where(values < cut, values, low), 0))
        total = tl.sum(totals)
        if total >= quota:
            low = tl.min(above)
            high = tl.where(total == quota, low, high)
        else:
            high = tl.max(below)
        cut = _between(low, high)
    return low


@triton.jit
def _between(low, high):
    """Returns their middle, or `high` if no float lies between them."""
    middle = 0.5 * low + 0.5 * high
    return tl.where(middle > low, middle, high)


@triton.jit
def _is_in(values, row, subset):
    floor, centre, reach = subset
    return (values >= floor) & (tl.abs((values - row[4]) * row[5] - centre) < reach)


@triton.jit
def _list_groups(row, subset, speed):
    """Lists the groups that may reach into the subset and whose leader beats `speed`. Returns how many."""
    _, _, summary, groups, top, scale = row
    floor, centre, reach = subset
    count = tl.zeros((), tl.int32)
    tl.debug_barrier()  # Other warps may still be reading the last list.
    for first in range(0, groups, TILE):
        peaks = field_of(summary, groups, PEAK, first, float("-inf"))
        wanted = (peaks >= floor) & (centre - (peaks - top) * scale < reach)
        wanted &= _leaders_speeds(row, first) > speed
        ends = count + tl.cumsum(wanted.to(tl.int32), 0)
        tl.store(summary + LISTED * groups + ends - 1, (first + tl.arange(0, TILE)).to(tl.float32), wanted)
        count = tl.max(ends)
    tl.debug_barrier()
    return count


@triton.jit
def _gather(row, first, count):
    """Returns the tokens and the logits of some listed groups, with a column for each."""
    logits, vocabulary, summary, groups, _, _ = row
    entries = first + tl.arange(0, _GATHERED)
    group = tl.load(summary + LISTED * groups + entries, entries < count, other=0.0).to(tl.int32)
    start = tl.where(entries < count, first_token_of(group), vocabulary)
    tokens = tl.arange(0, DEPTH)[:, None] * LANES + start[None, :]
    return tokens, tl.load(logits + tokens, tokens < vocabulary, other=float("-inf"))
