"""Proposes draft tokens with the draft model.

The target model verifies every draft token, so nothing here can change the output. Nothing here may fail a
step either.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from layerline.models.draft_model import PASS_TOKENS, pool_pages, state_slots, window_of
from layerline.protocol.proto.layerline_pb2 import StepResult
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.interface import Backend, Rows
from layerline_shard.model.forward_pass import pack_tokens
from layerline_shard.runner.draft.kv_cache import DraftKvCache, DraftSequence, fit_to_window
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.runner.proposal import MAX_FAULTS, DraftOrder, Proposal, draft_orders, grow
from layerline_shard.sampling.sample_plan import SamplePlan
from layerline_shard.sampling.selection import draft_drawing_for

log = logging.getLogger(__name__)
_SMALL_BACKLOG_TOKENS = 4  # a pass over this many tokens costs about as much as a pass over one


@dataclass
class _Proposal(Proposal):
    """A proposal with its sequence in the draft model's KV pool."""

    sequence: DraftSequence


class DraftModelProposer:
    """Runs the draft model after each step, to propose how the sampled sequences continue.

    `model` must have all its layers loaded. `vocabulary` is the size of the target model's vocabulary. After
    a few failures the proposer stops proposing.
    """

    def __init__(self, model: ModelRunner, backend: Backend[Any], vocabulary: int) -> None:
        self.model = model
        self._vocabulary = min(vocabulary, model.architecture.vocabulary)
        self._window = window_of(model.architecture)
        self._kv_cache = self._empty_cache()
        self._num_faults = 0
        self._draw = draft_drawing_for(backend)

    def add_drafts(self, plan: SamplePlan, result: StepResult) -> None:
        """Adds draft tokens to the samples of the chunks that ask for them.

        It reuses the backend's buffers, so the step's logits are invalid afterwards.
        """
        asked = draft_orders(plan, result)
        if not asked or self._num_faults == MAX_FAULTS:
            return
        try:
            self._kv_cache.next_round()
            proposals = [proposal for order in asked if (proposal := self._begin(order))]
            self._catch_up([proposal.sequence for proposal in proposals])
            ready = [p for p in proposals if len(p.sequence.backlog) <= _SMALL_BACKLOG_TOKENS]
            grow(ready, self._next_logits, self._draw)
        except Exception:
            self._num_faults += 1
            self._kv_cache = self._empty_cache()
            log.exception("the draft model failed (%d of at most %d times)", self._num_faults, MAX_FAULTS)

    def _empty_cache(self) -> DraftKvCache:
        return DraftKvCache(pool_pages(self.model.architecture), state_slots(self.model.architecture))

    def _begin(self, order: DraftOrder) -> _Proposal | None:
        """Starts a proposal after the token just sampled, or returns None if the KV pool has no room."""
        state = order.state
        if state.history is None:
            return None
        seen = fit_to_window(state.history, self._window)[:]  # The history grows with the sequence.
        # The last token of a proposal is never run, so it needs no room.
        count = min(order.limit, self._window - len(seen) + 1)
        sequence = self._kv_cache.allocate_for(seen, count - 1, state.scope)
        return (
            _Proposal(state.sampling, len(state.history), count, order.result, sequence) if sequence else None
        )

    def _catch_up(self, sequences: list[DraftSequence]) -> None:
        """Prefills part of the long backlogs, in one pass per step so that other streams do not stall."""
        pieces, left = {}, PASS_TOKENS
        for sequence in sorted(sequences, key=lambda sequence: len(sequence.backlog)):
            if left and len(sequence.backlog) > _SMALL_BACKLOG_TOKENS:
                pieces[sequence] = sequence.backlog[:-1][:left]
                left -= len(pieces[sequence])
        if pieces:
            self._run(pieces, sampled=False)

    def _next_logits(self, proposals: Sequence[_Proposal]) -> Rows:
        pieces = {p.sequence: p.sequence.backlog or [p.result.draft[-1]] for p in proposals}
        return self._run(pieces, sampled=True)[:, : self._vocabulary]

    def _run(self, pieces: dict[DraftSequence, list[int]], *, sampled: bool) -> Rows:
        """Runs each sequence's next tokens. If `sampled`, it returns the logits that follow each piece."""
        chunks = [sequence.advance(piece) for sequence, piece in pieces.items()]
        # The target model may have special tokens that the draft model lacks.
        tokens = [token if token < self._vocabulary else 0 for piece in pieces.values() for token in piece]
        layers, batch = range(self.model.architecture.layers), batch_of(chunks, self._window, tokens)
        # A pass that samples is waited for with its tokens. Any other is here, or it would count as drafting.
        forward = self.model.queue_to_logits if sampled else self.model.forward_to_logits
        return forward(layers, pack_tokens(tokens), batch, [int(sampled)] * len(chunks)).rows
