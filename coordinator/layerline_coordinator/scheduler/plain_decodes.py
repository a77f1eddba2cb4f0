"""Applies the results of a step's `decodes`, which are nearly all the tokens of a busy pipeline."""

from collections.abc import Container

from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import Score, StepResult
from layerline_coordinator.kv_cache.manager import KVCacheManager
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.sequence.sequence import Sequence, Token


def append_decoded(
    batch: ScheduledBatch, result: StepResult, kv_cache: KVCacheManager, stop_ids: Container[int]
) -> list[tuple[Sequence, list[Token]]]:
    """Gives each sequence that has not ended its token, and returns those. It does not remove any sequence.

    It does what `Sequence.append` and the scheduler do for a chunk, without all that a plain one cannot need.
    """
    outcomes = []
    scores = _scores_of(batch.plain, result.decode_scores)
    # This spares the named tuple's constructor, which would take a third of the loop's time.
    make = tuple.__new__
    for sequence, page_generation, position, token, score in zip(
        batch.plain,
        batch.plain_generations,
        batch.plain_positions,
        memoryview(result.decoded).cast("I"),
        scores,
        strict=True,
    ):
        if sequence.done:
            continue
        end = position + 1
        sequence.tokens.append(token)
        sequence.num_samples_in_flight -= 1
        sequence.num_failed_steps = 0
        if sequence.penalty_state:
            sequence.penalty_state.count((token,))
        if sequence.page_generation == page_generation:
            sequence.num_computed_tokens = sequence.max_computed_tokens = end
            if not end % PAGE_TOKENS:
                kv_cache.commit(sequence)
        stopped = token in stop_ids and not sequence.ignore_eos
        reason = "stop" if stopped else "length" if end + 1 >= sequence.max_length else ""
        outcomes.append(
            (sequence, [make(Token, (token, reason, b"", sequence.num_cached_tokens, score, ()))])
        )
    return outcomes


def _scores_of(sequences: list[Sequence], rows: bytes) -> list[Score | None]:
    """Reads `StepResult.decode_scores`, in which tokens and their log probabilities alternate."""
    scores: list[Score | None] = [None] * len(sequences)
    if rows:
        tokens, logprobs = (
            memoryview(rows).cast("I")[::2].tolist(),
            memoryview(rows).cast("f")[1::2].tolist(),
        )
        width = len(tokens) // len(sequences)
        for index, sequence in enumerate(sequences):
            if state := sequence.logprob_state:
                own = index * width
                top = slice(own + 1, own + min(width, 1 + state.alternatives))
                scores[index] = Score(
                    logprob=logprobs[own], top_tokens=tokens[top], top_logprobs=logprobs[top]
                )
    return scores
