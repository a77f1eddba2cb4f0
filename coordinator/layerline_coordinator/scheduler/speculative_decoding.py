"""Decides which draft tokens a step carries: those likely to yield tokens faster than it would without.

What is said of the draft model here also holds for a multi-token prediction (MTP) head in its place.
"""

import itertools
import math
from typing import NamedTuple

from layerline.models.draft_model import MAX_SEQUENCES
from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import MAX_DRAFT_TOKENS
from layerline.protocol.proto.layerline_pb2 import Sample
from layerline_coordinator.scheduler.step_cost_model import StepCost
from layerline_coordinator.sequence.draft_proposer import Proposal
from layerline_coordinator.sequence.sequence import Sequence, Token

# The chances and the costs are both estimates, so a draft token must win by this factor.
_MARGIN = 1.15
_MIN_CHANCE_FOR_MASK = 0.3
_MAX_DRAFTING_SEQUENCES = 4  # The draft model keeps the KV of only this many.
# If an n-gram proposal should yield more tokens than this, the draft model would only repeat them at a cost.
_COPYING_TOKENS = 3.0
# A search for an n-gram takes the host about so long, and so much longer for each token of the sequence.
_SEARCH_SECONDS, _SEARCH_TOKEN_SECONDS = 1e-5, 1e-9
# A step's searches may take this share of its time, or so many seconds if that is more.
_SEARCH_SHARE, _MIN_SEARCH_BUDGET = 0.01, 5e-5
_NO_DRAFT = Sample()


class SpeculationDecision(NamedTuple):
    """Says how one sequence speculates in a step."""

    draft_tokens: list[int]
    num_to_draft: int  # The draft model is to propose this many tokens for the next step.
    needs_history: bool = True  # An MTP head does not, since it follows every step.
    expected_tokens: float = 0.0  # So many of the draft tokens are likely to be accepted.


class SpeculationPolicy:
    """Weighs each draft token's chance of acceptance against the time that it adds to a step."""

    def __init__(self, *, has_draft: bool, max_tokens: int = MAX_DRAFT_TOKENS) -> None:
        self.options = EngineOptions()
        self.has_mtp = False
        self._has_draft = has_draft
        self._max_tokens = max_tokens  # One chunk of this model can have no more draft tokens.
        self._draft_seconds = 0.0  # It is the draft model's mean time for one token.
        self._search_period = 1  # A sequence's text is searched at every so many of its tokens.
        self._turns = itertools.count()

    def add(self, sequence: Sequence) -> None:
        """Prepares for a new sequence, so that no decode step has to read its whole prompt."""
        sequence.proposer.turn = next(self._turns)
        if self.options.lookup and self.options.guesses and not sequence.parked:
            sequence.proposer.read(sequence.tokens)

    def record(self, sample: Sample) -> None:
        """Learns how long the draft model takes from a sample for which it ran."""
        if seconds := sample.draft_seconds / max(1, len(sample.draft)):
            mean = self._draft_seconds or seconds
            self._draft_seconds = mean + (min(seconds, 2 * mean) - mean) / 8

    def learn(self, sequence: Sequence, new: list[int], sample: Sample) -> None:
        """Tells the sequence's proposer which tokens really came next, and the draft model's new ones."""
        sequence.proposer.record_ngram_outcome(new)
        if self._has_draft or self.has_mtp:
            sequence.proposer.record_draft_outcome(new, sample.draft)

    def learn_from_plain(self, outcomes: list[tuple[Sequence, list[Token]]]) -> None:
        """Does what `learn` does for a step's `decodes`, of which most have nothing to learn."""
        may_draft = (self._has_draft or self.has_mtp) and len(outcomes) <= MAX_SEQUENCES
        for sequence, new in outcomes if may_draft else [o for o in outcomes if o[0].proposer.has_proposal]:
            self.learn(sequence, [new[0].id], _NO_DRAFT)

    def propose_for_masks(self, sequence: Sequence) -> tuple[Proposal, int]:
        """Returns the draft tokens that are worth a grammar mask, and how many are allowed at all.

        Under a grammar each draft token needs its mask before the step. The limit also bounds the tokens that
        the grammar forces.
        """
        if not (sequence.may_speculate and sequence.begun):
            return Proposal(), 0
        proposal = self._best_proposal(sequence, self._propose_ngram(sequence))
        count = sum(chance >= _MIN_CHANCE_FOR_MASK for chance in proposal.chances)
        return Proposal(proposal.tokens[:count], proposal.chances[:count]), self._max_draft_tokens(sequence)

    def decide(
        self, sequences: list[Sequence], room: int, trip: StepCost, num_decoding: int
    ) -> dict[Sequence, SpeculationDecision]:
        """Decides for a step of `sequences` that has `room` for more tokens.

        `num_decoding` counts the decoding sequences of all steps. A sequence that is missing from the result
        does not speculate.
        """
        # The yield is in tokens, and the cost in units of the time that one token takes.
        expected, cost = float(len(sequences)), trip.overhead + len(sequences)
        if not self.options.guesses or room <= 0 or _MARGIN * expected >= cost:
            return {}
        drafting = (
            num_decoding <= _MAX_DRAFTING_SEQUENCES
            if self._has_draft
            else self.has_mtp and len(sequences) <= MAX_SEQUENCES
        )
        period = self._search_period = _search_period(sequences, trip)
        hopeful = [
            s
            for s in sequences
            if not (len(s.tokens) + s.proposer.turn) % period or s.proposer.has_proposal or s.grammar_state
        ]
        ngram = {s: self._propose_ngram(s) for s in (sequences if drafting else hopeful) if s.may_speculate}
        proposals = {sequence: self._proposal_for(sequence, proposal) for sequence, proposal in ngram.items()}
        counts = dict.fromkeys(proposals, 0)
        ranked = [(chance, sequence) for sequence, offered in proposals.items() for chance in offered.chances]
        for chance, sequence in sorted(ranked, key=lambda item: -item[0])[:room]:
            if chance * cost < _MARGIN * expected:
                break
            counts[sequence] += 1
            expected, cost = expected + chance, cost + 1
        return {
            sequence: SpeculationDecision(
                list(offered.tokens[: counts[sequence]]),
                self._num_to_draft(sequence, ngram[sequence], len(sequences), trip) if drafting else 0,
                needs_history=self._has_draft,
                expected_tokens=sum(offered.chances[: counts[sequence]]),
            )
            for sequence, offered in proposals.items()
        }

    def _max_draft_tokens(self, sequence: Sequence, after: int = 0) -> int:
        return min(
            self.options.guesses, self._max_tokens, sequence.max_length - len(sequence.tokens) - after - 1
        )

    def _propose_ngram(self, sequence: Sequence) -> Proposal:
        if not self.options.lookup:
            return Proposal()
        proposer, tokens = sequence.proposer, sequence.tokens
        is_turn = not (len(tokens) + proposer.turn) % self._search_period
        propose = proposer.propose_ngram if is_turn else proposer.follow_ngram
        return propose(tokens, self._max_draft_tokens(sequence))

    def _proposal_for(self, sequence: Sequence, ngram: Proposal) -> Proposal:
        """Returns the best proposal, or under a grammar the one whose masks are ready."""
        if not sequence.grammar_state:
            return self._best_proposal(sequence, ngram)
        (tokens, chances), limit = sequence.grammar_state.proposal, self._max_draft_tokens(sequence)
        return Proposal(tokens[:limit], chances[:limit])

    def _best_proposal(self, sequence: Sequence, ngram: Proposal) -> Proposal:
        drafted = sequence.proposer.propose_drafted(self._max_draft_tokens(sequence))
        return max(drafted, ngram, key=lambda proposal: sum(proposal.chances))

    def _num_to_draft(self, sequence: Sequence, ngram: Proposal, batch_size: int, trip: StepCost) -> int:
        """Returns how many tokens are worth asking of the draft model for the sequence's next step."""
        if sequence.proposer.is_resting:
            return 0
        acceptance, sure = sequence.proposer.draft_rate, sequence.proposer.sure_rate
        if sum(ngram.chances) > min(acceptance / (1 - acceptance) + 1, _COPYING_TOKENS):
            return 0  # The sequence is copying earlier text, and will most likely go on.
        draft_cost = 1 + self._draft_seconds / trip.token_seconds
        plain_cost = trip.overhead / batch_size + 1
        if acceptance * plain_cost < draft_cost:
            # The estimate decays, or one slow measurement would end all drafting for good.
            self._draft_seconds *= 0.995
            return 0
        # The draft model stops when it is unsure, so a further token costs nothing unless the others are
        # sure.
        count, rate = 0, (1 + acceptance) / (plain_cost + draft_cost)
        while (
            count < self._max_draft_tokens(sequence, after=1)
            and acceptance * sure**count >= rate * draft_cost
        ):
            count += 1
        return count


def _search_period(sequences: list[Sequence], trip: StepCost) -> int:
    """Returns over how many steps to spread the sequences' searches, each of which reads a whole text."""
    num_tokens = sum([len(sequence.tokens) for sequence in sequences])
    seconds = len(sequences) * _SEARCH_SECONDS + num_tokens * _SEARCH_TOKEN_SECONDS
    return max(1, math.ceil(seconds / max(_MIN_SEARCH_BUDGET, _SEARCH_SHARE * trip.seconds(len(sequences)))))
