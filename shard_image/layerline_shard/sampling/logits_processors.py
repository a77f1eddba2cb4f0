"""What a request does to the logits before the draw: biases, penalties, a grammar's mask and typical_p.

It is done on the host whatever the device, since few requests ask for it.
"""

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sampling, SequenceChunk
from layerline_shard.backends.host_sampler import sample

_FORBIDDEN = np.float32(-1e30)  # the sampler refuses infinities
_NEGLIGIBLE = -21.0  # the logarithm of a chance, beside the likeliest token's, that the sampler rounds to 0


def needs_logits_processors(span: SequenceChunk) -> bool:
    return bool(span.masks or span.HasField("seen") or span.sampling.logit_bias or span.sampling.typical_p)


def process_and_sample(raw: NDArray[np.float32], span: SequenceChunk, accepted: int) -> int:
    """The token after so many of the span's guesses."""
    logits, sampling = raw.copy(), span.sampling
    if bias := dict(sampling.logit_bias):
        logits[list(bias)] += np.array(list(bias.values()), np.float32)
    if span.HasField("seen"):
        _penalize(logits, span, accepted)
    if span.masks:
        bits = np.unpackbits(np.frombuffer(span.masks[accepted], np.uint8), count=len(raw), bitorder="little")
        logits = np.where(bits.view(np.bool_), logits, _FORBIDDEN)
    if sampling.typical_p and sampling.temperature > 0:
        kept, every = _typical(logits, sampling), logits
        logits = np.full_like(every, _FORBIDDEN)
        logits[kept] = every[kept]
        sampling = Sampling(temperature=sampling.temperature, top_p=1, seed=sampling.seed)
    return sample(logits, sampling, span.position + span.length - len(span.draft_tokens) + accepted)


def _penalize(logits: NDArray[np.float32], span: SequenceChunk, accepted: int) -> None:
    sampling = span.sampling
    tokens, counts = np.frombuffer(span.seen.tokens, "<u4"), np.frombuffer(span.seen.counts, "<u4").copy()
    for guess in span.draft_tokens[:accepted]:
        if guess not in tokens:
            tokens, counts = np.append(tokens, guess), np.append(counts, 0)
        counts[tokens == guess] += 1
    values = logits[tokens].astype(np.float64)
    if factor := sampling.repetition_penalty:
        values = np.where(values > 0, values / factor, values * factor)
    logits[tokens] = values - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _typical(logits: NDArray[np.float32], sampling: Sampling) -> NDArray[np.intp]:
    """Of the tokens that the other cuts leave, those whose surprise is nearest to the entropy."""
    scaled = (logits.astype(np.float64) - logits.max()) / max(sampling.temperature, 1e-30)
    tokens = np.flatnonzero(scaled > _NEGLIGIBLE)
    falling = -np.sort(-scaled[tokens])
    if sampling.top_k:
        falling = falling[falling >= falling[: sampling.top_k][-1]]
    least = np.exp(falling[_reaching(np.exp(falling), sampling.top_p)])
    tokens = tokens[np.exp(scaled[tokens]) >= max(least, sampling.min_p)]

    surprise = np.log(np.exp(scaled[tokens]).sum()) - scaled[tokens]
    chances = np.exp(-surprise)
    distance = np.abs(surprise - (chances * surprise).sum())
    order = np.argsort(distance)
    kept: NDArray[np.intp] = tokens[
        distance <= distance[order[_reaching(chances[order], sampling.typical_p)]]
    ]
    return kept


def _reaching(weights: NDArray[np.float64], share: float) -> int:
    """The first index at which they add up to that share of their total."""
    totals = np.cumsum(weights)
    return int(np.searchsorted(totals, share * totals[-1]))
