"""Samples a step on the CPU."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from layerline.protocol.proto.layerline_pb2 import Sample, Sampling, Score
from layerline_shard.backends.device_copies import to_device, to_host
from layerline_shard.backends.host_sampler import sample
from layerline_shard.backends.interface import Rows
from layerline_shard.sampling.logits_processors import draw
from layerline_shard.sampling.sample_plan import ChunkPlan, SamplePlan
from layerline_shard.sampling.sampler import Draws, Sampler
from layerline_shard.sampling.verification import verify


class HostSampler(Sampler):
    """Does all of a step's work when it is queued. The rows after a rejected draft token cost nothing."""

    _last_tokens: tuple[Tensor, NDArray[np.int32]] | None = None  # and the array that stands for them here

    def _start(self, plan: SamplePlan, logits: Rows, last_tokens: Tensor) -> Callable[[], Draws]:
        if not self._last_tokens or self._last_tokens[0] is not last_tokens:
            self._last_tokens = last_tokens, to_host(last_tokens)
        latest = self._last_tokens[1]
        rows, tokens = to_host(logits), []
        for row, slot in enumerate(plan.decode_slots.tolist()):
            latest[slot] = token = self._decode(rows[row], slot, plan.decode_positions.item(row))
            tokens.append(token)
        decoded, samples = np.array(tokens, np.int32), []
        for own in plan.chunks:
            samples.append(result := self._sample(own, rows))
            if own.state and own.slot:
                latest[own.slot] = result.token if result else -1
        if not last_tokens.is_cpu:
            to_device(latest, last_tokens.device, into=last_tokens)
        scores = None if plan.decode_scored is None else _decode_scores(rows, decoded, plan.decode_scored)
        return lambda: Draws(decoded, scores, samples)

    def _decode(self, logits: NDArray[np.float32], slot: int, position: int) -> int:
        state = self._states[slot]
        assert state
        if (token := draw(logits, state, position)) >= 0:
            state.extend([token])
        return token

    def _sample(self, own: ChunkPlan, logits: NDArray[np.float32]) -> Sample | None:
        def token_of(row: int) -> int:
            assert own.state
            accepted = row - own.sampled.start
            mask = own.masks[accepted] if own.masks else None
            return draw(logits[row], own.state, own.position + accepted, own.draft_tokens[:accepted], mask)

        def score_of(row: int, token: int) -> Score | None:
            return _score(logits[row], token, own.chunk.scoring.alternatives)

        self._advance(own, result := verify(own, token_of, score_of, lambda row: logits[row].tobytes()))
        return result


def draw_drafts(
    logits: Rows, settings: Sequence[Sampling], positions: Sequence[int]
) -> list[tuple[int, float]]:
    """Implements `DrawDrafts`."""
    drawn = []
    for row, sampling, position in zip(to_host(logits), settings, positions, strict=True):
        if (token := sample(row, sampling, position)) < 0:
            drawn.append((token, 0.0))
        else:
            weights = np.exp(row - row.max())
            drawn.append((token, float(weights[token] / weights.sum())))
    return drawn


def _decode_scores(
    logits: NDArray[np.float32], tokens: NDArray[np.int32], num_scored: NDArray[np.int64]
) -> NDArray[np.int32]:
    words = np.zeros((len(tokens), 2 * num_scored.max()), np.int32)
    for row, (token, count) in enumerate(zip(tokens.tolist(), num_scored.tolist(), strict=True)):
        if count and token >= 0 and (score := _score(logits[row], token, count - 1)):
            words[row, : 2 * count : 2] = token, *score.top_tokens
            words.view(np.float32)[row, 1 : 2 * count : 2] = score.logprob, *score.top_logprobs
    return words


def _score(logits: NDArray[np.float32], token: int, alternatives: int) -> Score | None:
    """Returns the log probabilities of `token` and of the likeliest tokens, or None if one is not finite."""
    if not np.isfinite(logits).all():
        return None
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    result = Score(logprob=float(shifted[token]) - total)
    if count := min(alternatives, len(logits)):
        # Ties go to the lowest ids, so that the choice is the same on every machine.
        top = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = top[np.argsort(-shifted[top], kind="stable")[:count]]
        result.top_tokens.extend(top.tolist())
        result.top_logprobs.extend((shifted[top].astype(np.float64) - total).tolist())
    return result
