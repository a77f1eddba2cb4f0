"""Which guesses a step carries: those likely to yield tokens faster than the step does without them."""

from typing import NamedTuple

from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto.layerline_pb2 import Sample
from layerline_coordinator.scheduler.step_cost_model import StepCost
from layerline_coordinator.sequence.draft_proposer import Proposal
from layerline_coordinator.sequence.sequence import Sequence

# The odds and the costs are both estimates, so a guess must win by this much.
_MARGIN = 1.15
_MIN_CHANCE_FOR_MASK = 0.3
_MAX_DRAFTING_SEQUENCES = 4  # sequences; the draft model keeps the KV of so few
_COPYING_TOKENS = (
    3.0  # tokens expected of a lookup. The draft would guess the same ones, and not for nothing.
)


class SpeculationDecision(NamedTuple):
    guesses: list[int]
    draft: int  # how many tokens to ask of the draft model, for the next step


class SpeculationPolicy:
    def __init__(self, *, has_draft: bool) -> None:
        self.shortcuts = EngineOptions()
        self._has_draft = has_draft
        self._draft_seconds = 0.0  # for a token

    def record(self, sample: Sample) -> None:
        if seconds := sample.draft_seconds / max(1, len(sample.draft)):
            mean = self._draft_seconds or seconds
            self._draft_seconds = mean + (min(seconds, 2 * mean) - mean) / 8

    def learn(self, sequence: Sequence, new: list[int], sample: Sample) -> None:
        sequence.proposer.record_ngram_outcome(new)
        if self._has_draft:
            sequence.proposer.record_draft_outcome(new, sample.draft)

    def propose_for_masks(self, sequence: Sequence) -> tuple[Proposal, int]:
        """Under a grammar each guess needs a mask beforehand: those worth one, and the most of any kind."""
        if not (sequence.may_speculate and sequence.begun):
            return Proposal(), 0
        guess = self._best_guess(sequence, self._look_up(sequence))
        count = sum(chance >= _MIN_CHANCE_FOR_MASK for chance in guess.chances)
        return Proposal(guess.tokens[:count], guess.chances[:count]), self._most(sequence)

    def decide(
        self, sequences: list[Sequence], room: int, trip: StepCost, decoding: int
    ) -> dict[Sequence, SpeculationDecision]:
        """For a step of `sequences`, with `room` for more tokens. `decoding` counts those of all steps."""
        # In tokens, and in the time that one takes.
        expected, cost = float(len(sequences)), trip.overhead + len(sequences)
        if not self.shortcuts.guesses or room <= 0 or _MARGIN * expected >= cost:
            return {}
        found = {sequence: self._look_up(sequence) for sequence in sequences if sequence.may_speculate}
        offers = {sequence: self._offer(sequence, guess) for sequence, guess in found.items()}
        counts = dict.fromkeys(offers, 0)
        ranked = [(chance, sequence) for sequence, offer in offers.items() for chance in offer.chances]
        for chance, sequence in sorted(ranked, key=lambda item: -item[0])[:room]:
            if chance * cost < _MARGIN * expected:
                break
            counts[sequence] += 1
            expected, cost = expected + chance, cost + 1
        drafting = self._has_draft and decoding <= _MAX_DRAFTING_SEQUENCES
        return {
            sequence: SpeculationDecision(
                list(offer.tokens[: counts[sequence]]),
                self._draft_count(sequence, found[sequence], len(sequences), trip) if drafting else 0,
            )
            for sequence, offer in offers.items()
        }

    def _most(self, sequence: Sequence, after: int = 0) -> int:
        return min(self.shortcuts.guesses, sequence.max_length - len(sequence.tokens) - after - 1)

    def _look_up(self, sequence: Sequence) -> Proposal:
        most = self._most(sequence)
        return sequence.proposer.propose_ngram(sequence.tokens, most) if self.shortcuts.lookup else Proposal()

    def _offer(self, sequence: Sequence, found: Proposal) -> Proposal:
        if not sequence.grammar_state:
            return self._best_guess(sequence, found)
        (tokens, chances), most = sequence.grammar_state.guess, self._most(sequence)
        return Proposal(tokens[:most], chances[:most])

    def _best_guess(self, sequence: Sequence, found: Proposal) -> Proposal:
        drafted = sequence.proposer.propose_drafted(self._most(sequence))
        return max(drafted, found, key=lambda guess: sum(guess.chances))

    def _draft_count(self, sequence: Sequence, found: Proposal, batch: int, trip: StepCost) -> int:
        odds, sure = sequence.proposer.draft_rate, sequence.proposer.sure_rate
        if sum(found.chances) > min(odds / (1 - odds) + 1, _COPYING_TOKENS):
            return 0  # it is copying, and will most likely go on
        each = 1 + self._draft_seconds / trip.token_seconds
        plain = trip.overhead / batch + 1
        if odds * plain < each:
            self._draft_seconds *= 0.995  # or one slow measurement would end all drafting for good
            return 0
        # It stops by itself when it is unsure, so a further token costs nothing unless the others are sure.
        count, rate = 0, (1 + odds) / (plain + each)
        while count < self._most(sequence, after=1) and odds * sure**count >= rate * each:
            count += 1
        return count
