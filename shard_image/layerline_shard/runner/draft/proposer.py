"""Proposes tokens. They are only guesses, so nothing here can change an answer or may fail a step."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from layerline.models.draft_model import PASS_TOKENS, pool_pages, window_of
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import Sample, Sampling, SequenceChunk
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.device_copies import to_host
from layerline_shard.backends.host_sampler import sample
from layerline_shard.model.forward_pass import pack_tokens
from layerline_shard.runner.draft.kv_cache import DraftKvCache, DraftSequence, fit_to_window
from layerline_shard.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)
_MIN_CONFIDENCE = 0.5  # that all of a proposal is right, below which one more pass costs more than it gains
_SMALL_BACKLOG_TOKENS = 4  # so few tokens cost about as much as one
_MAX_FAULTS = 3


@dataclass
class _Proposal:
    sequence: DraftSequence
    sampling: Sampling
    position: int  # of its first token, in the whole sequence
    count: int
    result: Sample
    confidence: float = 1.0


class DraftModelProposer:
    """`model` is loaded whole. `vocabulary` is that of the model that it guesses for."""

    def __init__(self, model: ModelRunner, vocabulary: int) -> None:
        self.model = model
        self._vocabulary = min(vocabulary, model.architecture.vocabulary)
        self._window = window_of(model.architecture)
        self._trails = DraftKvCache(pool_pages(model.architecture))
        self._faults = 0

    def propose(self, spans: Sequence[SequenceChunk], samples: Sequence[Sample]) -> None:
        """Fills in the drafts that the spans ask for. It reuses the back end's buffers."""
        asked = [
            (span, result)
            for span, result in zip(spans, samples, strict=True)
            if span.draft.count and span.HasField("sampling") and not result.error
        ]
        if not asked or self._faults == _MAX_FAULTS:
            return
        try:
            self._trails.next_round()
            proposals = [proposal for pair in asked if (proposal := self._begin(*pair))]
            self._catch_up([proposal.sequence for proposal in proposals])
            self._decode([p for p in proposals if len(p.sequence.backlog) <= _SMALL_BACKLOG_TOKENS])
        except Exception:
            self._faults += 1
            self._trails = DraftKvCache(pool_pages(self.model.architecture))
            log.exception("the draft model failed (%d of at most %d times)", self._faults, _MAX_FAULTS)

    def _begin(self, span: SequenceChunk, result: Sample) -> _Proposal | None:
        tokens = [*span.draft.history[:], *span.draft_tokens[: result.accepted], result.token]
        seen = fit_to_window(tokens, self._window)
        # The last token of a proposal is never run.
        count = min(span.draft.count, self._window - len(seen) + 1)
        sequence = self._trails.follow(seen, count - 1, span.draft.scope)
        return _Proposal(sequence, span.sampling, len(tokens), count, result) if sequence else None

    def _catch_up(self, sequences: list[DraftSequence]) -> None:
        """By one pass in each step, so that a long history does not stall other streams."""
        pieces, left = {}, PASS_TOKENS
        for sequence in sorted(sequences, key=lambda sequence: len(sequence.backlog)):
            if left and len(sequence.backlog) > _SMALL_BACKLOG_TOKENS:
                pieces[sequence] = sequence.backlog[:-1][:left]
                left -= len(pieces[sequence])
        if pieces:
            self._run(pieces, sampled=False)

    def _decode(self, proposals: list[_Proposal]) -> None:
        while proposals:
            started = time.perf_counter()
            pieces = {p.sequence: p.sequence.backlog or [p.result.draft[-1]] for p in proposals}
            logits = self._run(pieces, sampled=True)
            for proposal, row in zip(proposals, logits, strict=True):
                _sample_draft_token(proposal, row[: self._vocabulary])
            share = (time.perf_counter() - started) / len(proposals)
            for proposal in proposals:
                proposal.result.draft_seconds += share
            proposals = [
                p for p in proposals if len(p.result.draft) < p.count and p.confidence >= _MIN_CONFIDENCE
            ]

    def _run(self, pieces: dict[DraftSequence, list[int]], *, sampled: bool) -> NDArray[np.float32]:
        """If `sampled`, returns the logits after each piece."""
        spans = []
        for sequence, piece in pieces.items():
            position = len(sequence.computed)
            pages = sequence.pages[: pages_for(position + len(piece))]
            spans.append(SequenceChunk(position=position, length=len(piece), pages=pages))
            sequence.computed += piece
        # Only the larger model has some special tokens.
        tokens = [token if token < self._vocabulary else 0 for piece in pieces.values() for token in piece]
        layers, batch = range(self.model.architecture.layers), batch_of(spans, self._window)
        return to_host(
            self.model.forward_to_logits(layers, pack_tokens(tokens), batch, [int(sampled)] * len(spans)).rows
        )


def _sample_draft_token(proposal: _Proposal, logits: NDArray[np.float32]) -> None:
    # With the very random number that the model will draw, so that like odds give the same token.
    token = sample(logits, proposal.sampling, proposal.position + len(proposal.result.draft))
    weights = np.exp(logits - logits.max())
    proposal.confidence *= float(weights[token] / weights.sum())
    proposal.result.draft.append(token)
