"""Chooses the decoding sequences of a step, and finds pages for their tokens and draft tokens."""

from collections.abc import Mapping

from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.fair_share import interleave
from layerline_coordinator.kv_cache.manager import KVCacheManager
from layerline_coordinator.scheduler.scheduled_batch import ScheduledBatch
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision
from layerline_coordinator.sequence.sequence import Sequence


def choose_decoding(kv_cache: KVCacheManager, decoding: list[Sequence], share: int) -> list[Sequence]:
    """Returns up to `share` sequences with pages for their next token. It preempts if a pool has none."""
    # The ones that waited longest have their turn first.
    chosen = sorted(
        (s for s in decoding if not s.sampling_in_flight and s.may_sample), key=lambda s: s.last_step_id
    )
    if len(chosen) > share:
        chosen = interleave(chosen)
    taken = 0
    while taken < min(share, len(chosen)):
        length = len(chosen[taken].tokens)
        if kv_cache.extend(chosen[taken], length) == length:
            taken += 1
        elif kv_cache.awaits_lent_pages(chosen[taken]):
            del chosen[taken]
        else:
            kv_cache.preemptor.preempt_one()
            # The victim may be any of the chosen, and then the next one takes its place.
            chosen, taken = [s for s in chosen if s.pages], 0
    return chosen[:taken]


def add_decode_chunks(
    batch: ScheduledBatch,
    kv_cache: KVCacheManager,
    chosen: list[Sequence],
    decisions: Mapping[Sequence, SpeculationDecision],
) -> None:
    """Adds each sequence's token, with the draft tokens that free pages allow. None is worth a preemption."""
    for sequence in chosen:
        if not (decision := decisions.get(sequence)):
            batch.advance(sequence, 1)
            continue
        length = len(sequence.tokens)
        count = kv_cache.extend(sequence, length + len(decision.draft_tokens)) - length
        chunk = batch.advance(sequence, 1, decision.draft_tokens[:count])
        if decision.num_to_draft:
            chunk.draft.count = decision.num_to_draft
        if decision.num_to_draft and decision.needs_history:
            chunk.draft.scope = prefix_cache.cache_scope(sequence)
            chunk.draft.history.extend(sequence.tokens)
    batch.decodes = bool(chosen)
