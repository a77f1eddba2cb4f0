"""Turns a chunk's logits into its result: accepted draft tokens, a sampled token and log probabilities."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sample, Score, SequenceChunk
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import Rows
from layerline_shard.sampling.logits_processors import needs_logits_processors, process_and_sample


def num_logit_rows(chunk: SequenceChunk) -> int:
    """Returns how many of the chunk's last rows need logits. Raises ValueError if it has too few rows."""
    num_targets, num_drafted = len(chunk.scoring.targets), len(chunk.draft_tokens)
    count = num_targets + (1 + num_drafted if chunk.HasField("sampling") else 0)
    if count > chunk.length or num_drafted >= chunk.length:
        raise ValueError(
            f"a chunk of {chunk.length} tokens has {num_drafted} draft tokens and {num_targets} targets"
        )
    return count


def sample_chunk(chunk: SequenceChunk, rows: range, token_of: Callable[[int], int], logits: Rows) -> Sample:
    """Samples the chunk's `rows` of `logits` in turn, until a token differs from the draft token there.

    `token_of` is the backend's sampler, which serves when no logits processor applies. Raises
    FloatingPointError if a logit is not finite.
    """
    targets, draft_tokens = chunk.scoring.targets[:], chunk.draft_tokens[:]
    processed = needs_logits_processors(chunk)
    result, tokens = Sample(), targets[:]
    for accepted, row in enumerate(rows[len(targets) :]):
        token = process_and_sample(_finite(logits[row]), chunk, accepted) if processed else token_of(row)
        if token < 0:
            raise FloatingPointError
        tokens.append(token)
        if accepted == len(draft_tokens) or token != draft_tokens[accepted]:
            returned = to_host(logits[row]).tobytes() if chunk.sampling.return_logits else b""
            result = Sample(token=token, accepted=accepted, logits=returned)
            break
    if chunk.HasField("scoring"):
        result.scores.extend(
            _score(_finite(logits[row]), token, chunk.scoring.alternatives)
            for row, token in zip(rows, tokens, strict=False)
        )
    return result


def _finite(row: Rows) -> NDArray[np.float32]:
    logits = to_host(row)
    if not np.isfinite(logits).all():
        raise FloatingPointError
    return logits


def _score(logits: NDArray[np.float32], token: int, alternatives: int) -> Score:
    """Returns the log probability of `token`, and of the `alternatives` likeliest tokens."""
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    score = Score(logprob=float(shifted[token]) - total)
    if count := min(alternatives, len(logits)):
        # Ties go to the lowest ids, so that the choice is the same on every machine.
        top = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = top[np.argsort(-shifted[top], kind="stable")[:count]]
        score.top_tokens.extend(top.tolist())
        score.top_logprobs.extend((shifted[top].astype(np.float64) - total).tolist())
    return score
