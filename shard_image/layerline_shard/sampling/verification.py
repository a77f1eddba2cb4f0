"""Turns a chunk's rows into its sample: accepted draft tokens, a sampled token and log probabilities."""

from collections.abc import Callable

from layerline.protocol.proto.layerline_pb2 import Sample, Score
from layerline_shard.sampling.sample_plan import ChunkPlan


def verify(
    own: ChunkPlan,
    token_of: Callable[[int], int],
    score_of: Callable[[int, int], Score | None],
    logits_of: Callable[[int], bytes],
) -> Sample | None:
    """Takes the sampled rows' tokens in turn, until one differs from the draft token there.

    The three functions take a row's number. Where a logit is not finite, the first two give -1 and None, and
    this returns None.
    """
    result, tokens, draft_tokens = Sample(), [*(own.targets or ())], own.draft_tokens
    for accepted, row in enumerate(own.sampled):
        if (token := token_of(row)) < 0:
            return None
        tokens.append(token)
        if accepted == len(draft_tokens) or token != draft_tokens[accepted]:
            result.token, result.accepted = token, accepted
            if own.state and own.state.sampling.return_logits:
                result.logits = logits_of(row)
            break
    if own.targets is not None:
        for row, token in enumerate(tokens, own.scored.start):
            if (score := score_of(row, token)) is None:
                return None
            result.scores.append(score)
    return result
