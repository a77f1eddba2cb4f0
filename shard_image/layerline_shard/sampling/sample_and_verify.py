"""From a span's rows of logits to its result: scores, accepted guesses and a token."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import Sample, Score, SequenceChunk
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.interface import Rows
from layerline_shard.sampling.logits_processors import needs_logits_processors, process_and_sample


def num_logit_rows(span: SequenceChunk) -> int:
    """They are the span's last."""
    targets, guesses = len(span.scoring.targets), len(span.draft_tokens)
    count = targets + (1 + guesses if span.HasField("sampling") else 0)
    if count > span.length or guesses >= span.length:
        raise ValueError(f"a span of {span.length} tokens has {guesses} guesses and {targets} targets")
    return count


def sample_chunk(span: SequenceChunk, rows: range, token_of: Callable[[int], int], logits: Rows) -> Sample:
    """`token_of` is the back end's plain draw. Raises FloatingPointError if a logit is not finite."""
    targets, guesses, shaped = span.scoring.targets[:], span.draft_tokens[:], needs_logits_processors(span)
    result, tokens = Sample(), targets[:]
    for accepted, row in enumerate(rows[len(targets) :]):
        token = process_and_sample(_finite(logits[row]), span, accepted) if shaped else token_of(row)
        if token < 0:
            raise FloatingPointError
        tokens.append(token)
        if accepted == len(guesses) or token != guesses[accepted]:
            returned = to_host(logits[row]).tobytes() if span.sampling.return_logits else b""
            result = Sample(token=token, accepted=accepted, logits=returned)
            break
    if span.HasField("scoring"):
        result.scores.extend(
            _score(_finite(logits[row]), token, span.scoring.alternatives)
            for row, token in zip(rows, tokens, strict=False)
        )
    return result


def _finite(row: Rows) -> NDArray[np.float32]:
    logits = to_host(row)
    if not np.isfinite(logits).all():
        raise FloatingPointError
    return logits


def _score(logits: NDArray[np.float32], token: int, alternatives: int) -> Score:
    shifted = logits - logits.max()
    total = float(np.log(np.exp(shifted).sum(dtype=np.float64)))
    score = Score(logprob=float(shifted[token]) - total)
    if count := min(alternatives, len(logits)):
        # Of tokens that tie, the lowest ids, so that the choice is the same on every machine.
        top = np.flatnonzero(shifted >= np.partition(shifted, -count)[-count])
        top = top[np.argsort(-shifted[top], kind="stable")[:count]]
        score.top_tokens.extend(top.tolist())
        score.top_logprobs.extend((shifted[top].astype(np.float64) - total).tolist())
    return score
