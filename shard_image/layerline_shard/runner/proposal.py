"""Grows runs of draft tokens, one token for each pass of whatever proposes them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, TypeVar

from layerline.protocol.proto.layerline_pb2 import Sample, Sampling, StepResult
from layerline_shard.backends.interface import Rows
from layerline_shard.sampling.sample_plan import SamplePlan
from layerline_shard.sampling.sampler import DrawDrafts
from layerline_shard.sampling.sequence_state import SequenceState

MAX_FAULTS = 3  # After so many failures, a proposer stops proposing.
# A proposal stops growing once the chance that all of it is right falls below this, because one more pass
# then costs more than it gains.
_MIN_CONFIDENCE = 0.5


@dataclass
class Proposal:
    """The draft tokens being generated for one sequence, which accumulate in `result.draft`."""

    sampling: Sampling
    position: int  # the first draft token's position in the whole sequence
    count: int  # the most tokens to propose
    result: Sample
    confidence: float = field(default=1.0, init=False)

    def extend(self, token: int, probability: float) -> None:
        """Adds a token. Raises FloatingPointError for -1, which says that a logit was not finite."""
        if token < 0:
            raise FloatingPointError("a logit is not finite")
        self.confidence *= probability
        self.result.draft.append(token)


ProposalT = TypeVar("ProposalT", bound=Proposal)


class DraftOrder(NamedTuple):
    """A chunk that asks for draft tokens, and has a sampled token for them to follow."""

    number: int  # among the step's decodes and chunks
    state: SequenceState
    position: int  # the first draft token's
    limit: int  # the most tokens to propose
    result: Sample


def draft_orders(plan: SamplePlan, result: StepResult) -> list[DraftOrder]:
    return [
        DraftOrder(number, own.state, own.position + sample.accepted + 1, own.chunk.draft.count, sample)
        for number, own, sample in zip(count(len(plan.decode_slots)), plan.chunks, result.samples)
        if own.state and own.chunk.draft.count and not sample.error
    ]


def grow(
    proposals: Sequence[ProposalT], next_logits: Callable[[Sequence[ProposalT]], Rows], draw: DrawDrafts
) -> None:
    """Extends the proposals until each is complete or too unlikely. `next_logits` runs one pass for them."""
    while proposals:
        started = time.perf_counter()
        # Use the same random numbers that the target model will, so that similar logits give the same token.
        positions = [p.position + len(p.result.draft) for p in proposals]
        drawn = draw(next_logits(proposals), [p.sampling for p in proposals], positions)
        for proposal, (token, probability) in zip(proposals, drawn, strict=True):
            proposal.extend(token, probability)
        seconds_each = (time.perf_counter() - started) / len(proposals)
        for proposal in proposals:
            proposal.result.draft_seconds += seconds_each
        proposals = [
            p for p in proposals if len(p.result.draft) < p.count and p.confidence >= _MIN_CONFIDENCE
        ]
