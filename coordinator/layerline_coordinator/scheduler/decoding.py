"""Chooses the decoding sequences of a step, and finds pages for their tokens and draft tokens."""

from collections.abc import Mapping
from itertools import filterfalse
from operator import attrgetter

from layerline.protocol.plan import PAGE_TOKENS, Sizing
from layerline_coordinator.kv_cache import prefix_cache
from layerline_coordinator.kv_cache.fair_share import interleave
from layerline_coordinator.kv_cache.manager import KVCacheManager
from layerline_coordinator.scheduler import scheduling_ahead
from layerline_coordinator.scheduler.scheduled_batch import PipelineLoad, ScheduledBatch
from layerline_coordinator.scheduler.speculative_decoding import SpeculationDecision, SpeculationPolicy
from layerline_coordinator.sequence.sequence import Sequence


class DecodeScheduler:
    """Divides the decoding sequences among the steps in flight, or schedules them ahead of their tokens."""

    def __init__(self, kv_cache: KVCacheManager, speculation: SpeculationPolicy) -> None:
        self.overlaps = False  # The only stage can take a step before the last one's tokens are back.
        self._kv_cache = kv_cache
        self._speculation = speculation
        self._gain = scheduling_ahead.SpeculationGain()

    def fill(
        self, batch: ScheduledBatch, load: PipelineLoad, decoding: list[Sequence], prompts: list[Sequence]
    ) -> int:
        """Adds the sequences whose turn it is, and returns how many make up one step's share."""
        in_flight, sizing, costs, gentle = load
        max_rows, num_steps = min(sizing.step_rows, sizing.step_tokens), sum(b.decodes for b in in_flight)
        may_overlap = self.overlaps and not gentle and len(decoding) <= max_rows
        if not decoding or (may_overlap and num_steps > 1):
            return len(decoding)
        overlapping = may_overlap and scheduling_ahead.suits(decoding)
        groups = 1 if overlapping else costs.groups(len(decoding), sizing.step_rows)
        share = min(-(-len(decoding) // groups), _rows_beside(prompts, sizing))
        last = next(iter(in_flight)) if len(in_flight) == 1 else None
        if num_steps < groups:
            chosen = self._choose(
                [s for s in decoding if not s.num_samples_in_flight and s.may_sample], share
            )
        elif overlapping and last and last.allows_ahead is not False:
            chosen, batch.ahead = self._choose(scheduling_ahead.candidates(decoding), share), True
        else:
            return share
        # A prompt that waits has a surer use for the time than a draft token.
        room = 0 if prompts or gentle else max_rows - len(chosen)
        decisions: Mapping[Sequence, SpeculationDecision] = {}
        waits = not overlapping
        # Right after a step that waited, no new token could change what was decided for that one.
        if not (batch.ahead and last and last.allows_ahead):
            decisions = self._speculation.decide(chosen, room, costs.trip, len(decoding))
            waits = waits or self._gain.pays(decisions, len(chosen), costs)
        if not waits:
            # A sequence under a grammar waits for its tokens anyway, so it may as well keep its draft tokens.
            decisions = {s: decision for s, decision in decisions.items() if s.grammar_state}
            batch.allows_ahead = None if batch.ahead else True
        elif batch.ahead and last:
            last.allows_ahead = batch.ahead = False
            return share
        self._add(batch, chosen, decisions)
        return share

    def _choose(self, candidates: list[Sequence], share: int) -> list[Sequence]:
        """Returns up to `share` sequences with pages for their next token. It preempts if a pool has none."""
        # The ones that waited longest have their turn first.
        chosen = sorted(candidates, key=attrgetter("last_step_id"))
        if len(chosen) > share:
            chosen = interleave(chosen)
        while lacking := self._first_without_page(chosen[:share]):
            # A token that is scheduled ahead may come after an end token, so it is worth no preemption.
            if lacking.num_samples_in_flight or self._kv_cache.awaits_lent_pages(lacking):
                chosen.remove(lacking)
            else:
                self._kv_cache.preemptor.preempt_one()
                # The victim may be any of the chosen, and then the next one takes its place.
                chosen = [s for s in chosen if s.pages]
        return chosen[:share]

    def _first_without_page(self, sequences: list[Sequence]) -> Sequence | None:
        """Allocates for each sequence's next token, until one cannot have a page."""
        for sequence in [s for s in sequences if not s.num_scheduled_tokens % PAGE_TOKENS]:
            end = sequence.num_scheduled_tokens + 1
            if self._kv_cache.extend(sequence, end) < end:
                return sequence
        return None

    def _add(
        self, batch: ScheduledBatch, chosen: list[Sequence], decisions: Mapping[Sequence, SpeculationDecision]
    ) -> None:
        """Adds each sequence's token, with the draft tokens that free pages allow."""
        batch.decodes = bool(chosen)
        speculating = {s: each for s, each in decisions.items() if each.draft_tokens or each.num_to_draft}
        plain = [
            s
            for s in chosen
            if (slot := s.slot) and slot.feeds_itself and slot.outdated_from is None and s not in speculating
        ]
        if plain:
            batch.add_plain(plain)
        if len(plain) < len(chosen):
            for sequence in filterfalse(set(plain).__contains__, chosen):
                if decision := speculating.get(sequence):
                    self._add_speculating(batch, sequence, decision)
                else:
                    batch.advance(sequence, 1)

    def _add_speculating(
        self, batch: ScheduledBatch, sequence: Sequence, decision: SpeculationDecision
    ) -> None:
        length = len(sequence.tokens)
        count = self._kv_cache.extend(sequence, length + len(decision.draft_tokens)) - length
        chunk = batch.advance(sequence, 1, decision.draft_tokens[:count])
        if not decision.num_to_draft:
            return
        chunk.draft.count, slot = decision.num_to_draft, sequence.slot
        if decision.needs_history and not (slot and slot.has_history):
            chunk.draft.scope = prefix_cache.cache_scope(sequence)
            chunk.draft.history.extend(sequence.tokens)
            if slot:
                slot.has_history = True


def _rows_beside(prompts: list[Sequence], sizing: Sizing) -> int:
    """Returns how many sequences may decode in a step, so that prompts keep a quarter of it."""
    if not prompts:
        return min(sizing.step_rows, sizing.step_tokens)
    # A prompt needs only one row, unless its tokens are to be scored.
    scored = any(s.logprob_state and s.logprob_state.missing for s in prompts)
    rows = sizing.step_rows // 4 if scored else min(len(prompts), sizing.step_rows // 4)
    return min(sizing.step_rows - rows, sizing.step_tokens - sizing.step_tokens // 4)
