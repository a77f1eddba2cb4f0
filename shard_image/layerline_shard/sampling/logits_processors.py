"""Applies a request's logit biases, penalties, grammar mask and typical_p before sampling.

This is the host's way. backends/cuda/kernels/ has the same for a GPU.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sampling
from layerline_shard.backends.host_sampler import sample
from layerline_shard.sampling.sequence_state import SequenceState

_MASKED_LOGIT = np.float32(-1e30)  # the sampler refuses infinities
# The sampler rounds a token's probability to 0 below this log ratio to the likeliest token's.
_NEGLIGIBLE = -21.0


def draw(
    raw: NDArray[np.float32],
    state: SequenceState,
    position: int,
    accepted: Sequence[int] = (),
    mask: bytes | None = None,
) -> int:
    """Samples the token that follows the `accepted` draft tokens, or returns -1 if a logit is not finite."""
    sampling = state.sampling
    if not (len(state.biases) or state.counts or sampling.typical_p) and mask is None:
        return sample(raw, sampling, position)
    if not np.isfinite(raw).all():
        return -1
    logits = raw.copy()
    logits[state.biases["token"]] += state.biases["value"]
    if state.counts:
        _penalize(logits, sampling, *state.counts.read(accepted))
    if mask is not None:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(raw), bitorder="little")
        logits = np.where(bits.view(np.bool_), logits, _MASKED_LOGIT)
    if sampling.typical_p and sampling.temperature > 0:
        kept, every = _typical_tokens(logits, sampling), logits
        logits = np.full_like(every, _MASKED_LOGIT)
        logits[kept] = every[kept]
        sampling = Sampling(temperature=sampling.temperature, top_p=1, seed=sampling.seed)
    return sample(logits, sampling, position)


def _penalize(
    logits: NDArray[np.float32], sampling: Sampling, tokens: NDArray[np.uint32], counts: NDArray[np.uint32]
) -> None:
    """Applies the repetition, frequency and presence penalties in place."""
    values = logits[tokens].astype(np.float64)
    if factor := sampling.repetition_penalty:
        values = np.where(values > 0, values / factor, values * factor)
    logits[tokens] = values - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)


def _typical_tokens(logits: NDArray[np.float32], sampling: Sampling) -> NDArray[np.intp]:
    """Returns the tokens that typical_p keeps.

    Of those that top_k, top_p and min_p leave, they are the ones whose surprise is nearest to the entropy.
    """
    scaled = (logits.astype(np.float64) - logits.max()) / max(sampling.temperature, 1e-30)
    tokens = np.flatnonzero(scaled > _NEGLIGIBLE)
    falling = -np.sort(-scaled[tokens])
    if sampling.top_k:
        falling = falling[falling >= falling[: sampling.top_k][-1]]
    least = np.exp(falling[_index_reaching(np.exp(falling), sampling.top_p)])
    tokens = tokens[np.exp(scaled[tokens]) >= max(least, sampling.min_p)]

    surprise = np.log(np.exp(scaled[tokens]).sum()) - scaled[tokens]
    chances = np.exp(-surprise)
    distance = np.abs(surprise - (chances * surprise).sum())
    order = np.argsort(distance)
    kept: NDArray[np.intp] = tokens[
        distance <= distance[order[_index_reaching(chances[order], sampling.typical_p)]]
    ]
    return kept


def _index_reaching(weights: NDArray[np.float64], share: float) -> int:
    """Returns the first index at which the running sum of `weights` reaches `share` of their total."""
    totals = np.cumsum(weights)
    return int(np.searchsorted(totals, share * totals[-1]))
