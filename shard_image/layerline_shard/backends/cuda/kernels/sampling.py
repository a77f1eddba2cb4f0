"""The sampler of native/cpu/scalar/sampler.cpp, with the same generator but waiting times in float32."""

import triton
import triton.language as tl

from layerline_shard.backends.cuda.launcher import kernel

CHANCE_BITS = tl.constexpr(30)  # chances are integers, and the likeliest token's is 2 to this power
_FLOAT_MAX = tl.constexpr(3.4028234663852886e38)


@kernel()
def draw(logits, stride, vocabulary, settings, tokens, TOKENS: tl.constexpr):
    """Samples one row in each program. A row's settings are five words that cuda/sampling.py packs."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    settings += 5 * row
    key, top_k, least_chance = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2).to(tl.int32)
    scale = tl.load(settings + 3).to(tl.float64, bitcast=True).to(tl.float32)
    top_p = tl.load(settings + 4).to(tl.float64, bitcast=True)

    top, winner = _peak(logits, vocabulary, TOKENS)
    if (winner >= 0) & (scale > 0):
        least = tl.full((), -_FLOAT_MAX, tl.float32)
        if (top_k > 0) & (top_k < vocabulary):
            least = _cut_for(top_k, logits, vocabulary, top, scale, TOKENS)
        candidates = (logits, vocabulary, least, top, scale)
        quota = tl.full((), float("inf"), tl.float64)
        if top_p < 1:
            quota = top_p * _total_above(0, candidates, TOKENS).to(tl.float64)
        # The winner among many tokens also wins in any subset that includes it, so top_p needs no sorting.
        while least_chance > 0:
            winner, chance = _race(key, least_chance, candidates, TOKENS)
            least_chance = 0
            if top_p < 1:
                ahead = _total_above(chance, candidates, TOKENS)
                least_chance = tl.where((ahead > 0) & (ahead.to(tl.float64) >= quota), chance + 1, 0)
    tl.store(tokens + row, winner)


@triton.jit
def _peak(logits, vocabulary, TOKENS: tl.constexpr):
    """Returns the largest logit and the first token that has it. The token is -1 if any is not finite."""
    tops, leaders = tl.full((TOKENS,), float("-inf"), tl.float32), tl.zeros((TOKENS,), tl.int32)
    non_finite = tl.zeros((TOKENS,), tl.int32)
    for start in range(0, vocabulary, TOKENS):
        token = start + tl.arange(0, TOKENS)
        values = tl.load(logits + token, token < vocabulary, other=-_FLOAT_MAX)
        non_finite |= tl.where(tl.abs(values) <= _FLOAT_MAX, 0, 1)
        tops, leaders = tl.where(values > tops, values, tops), tl.where(values > tops, token, leaders)
    top = tl.max(tops)
    return top, tl.where(tl.max(non_finite) > 0, -1, tl.min(tl.where(tops == top, leaders, vocabulary)))


@triton.jit
def _cut_for(top_k, logits, vocabulary, top, scale, TOKENS: tl.constexpr):
    """Bisects for a logit that only the best `top_k` tokens, and those that tie with them, reach."""
    low = _ordered(tl.maximum(top - (CHANCE_BITS + 2) / scale, -_FLOAT_MAX).to(tl.int32, bitcast=True)).to(
        tl.int64
    )
    high = _ordered(top.to(tl.int32, bitcast=True)).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        cut = _ordered(middle.to(tl.int32)).to(tl.float32, bitcast=True)
        counts = tl.zeros((TOKENS,), tl.int32)
        for start in range(0, vocabulary, TOKENS):
            token = start + tl.arange(0, TOKENS)
            counts += (tl.load(logits + token, token < vocabulary, other=float("-inf")) >= cut).to(tl.int32)
        count = tl.sum(counts)
        low = tl.where(count >= top_k, middle, low)
        high = tl.where(count > top_k, high, tl.where(count == top_k, middle, middle - 1))
    return _ordered(low.to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def _ordered(bits):
    """Maps a float's bits to an integer that orders as the float does. It is its own inverse."""
    return bits ^ (bits >> 31 & 0x7FFFFFFF)


@triton.jit
def _chances(token, candidates):
    logits, vocabulary, least, top, scale = candidates
    values = tl.load(logits + token, token < vocabulary, other=float("-inf"))
    chances = (tl.exp2((values - top) * scale) * 2.0**CHANCE_BITS + 0.5).to(tl.int32)
    return tl.where(values >= least, chances, 0)


@triton.jit
def _total_above(bar, candidates, TOKENS: tl.constexpr):
    totals = tl.zeros((TOKENS,), tl.int64)
    for start in range(0, candidates[1], TOKENS):
        chances = _chances(start + tl.arange(0, TOKENS), candidates)
        totals += tl.where(chances > bar, chances, 0)
    return tl.sum(totals)


@triton.jit
def _race(key, least_chance, candidates, TOKENS: tl.constexpr):
    """Returns the token with the highest chance divided by its waiting time, and that chance."""
    speeds = tl.zeros((TOKENS,), tl.float32)
    leaders, merits = tl.zeros((TOKENS,), tl.int32), tl.zeros((TOKENS,), tl.int32)
    for start in range(0, candidates[1], TOKENS):
        token = start + tl.arange(0, TOKENS)
        chances = _chances(token, candidates)
        speed = tl.where(chances >= least_chance, chances / _waiting_time(key, token), 0.0)
        faster = speed > speeds
        speeds = tl.where(faster, speed, speeds)
        leaders, merits = tl.where(faster, token, leaders), tl.where(faster, chances, merits)
    winner = tl.min(tl.where(speeds == tl.max(speeds), leaders, candidates[1]))
    return winner, tl.max(tl.where(leaders == winner, merits, 0))


@triton.jit
def _waiting_time(key, token):
    """Returns -log(1 - u) for a u from SplitMix64.

    Winners have a small u, which 1 - u would round away, so a series is used for those.
    """
    bits = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    whole = ((bits ^ bits >> 31) >> 11 | 1).to(tl.int64)
    u, rest = whole.to(tl.float32) * 2.0**-53, (2**53 - whole).to(tl.float32) * 2.0**-53
    return tl.where(u < 0.03125, u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4)))), -tl.log(rest))
