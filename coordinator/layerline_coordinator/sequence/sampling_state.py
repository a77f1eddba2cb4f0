"""Holds the state that only some sequences need: for penalties, a grammar or log probabilities.

All of it can be worked out again from the sequence's tokens.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from layerline.protocol.proto.layerline_pb2 import Score, Seen
from layerline_coordinator.sequence.draft_proposer import Proposal


class PenaltyState:
    """Counts how often each token has been generated, for the penalties. A prompt's tokens count as 0.

    The counts are kept as the arrays that a step carries, so a step costs only their copy.
    """

    def __init__(self, prompt: Iterable[int]) -> None:
        self._index_of = {token: index for index, token in enumerate(set(prompt))}
        self._tokens = array("I", self._index_of)
        self._counts = array("I", [0]) * len(self._tokens)

    def count(self, output_tokens: Iterable[int]) -> None:
        for token in output_tokens:
            index = self._index_of.setdefault(token, len(self._tokens))
            if index == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[index] += 1

    def write_to(self, seen: Seen) -> None:
        seen.tokens, seen.counts = self._tokens.tobytes(), self._counts.tobytes()


@dataclass
class GrammarState:
    """Holds what a sequence's grammar allows next."""

    grammar: str
    # There is a mask for the next token, and one after each token of `proposal`. While there are none, the
    # sequence must wait.
    masks: Sequence[bytes] = ()
    proposal: Proposal = field(default_factory=Proposal)
    key: int = field(default_factory=count().__next__)  # It identifies the sequence's matcher.
    # This many output tokens have reached the matcher. It is None while there is no matcher.
    num_tokens_consumed: int | None = None


@dataclass
class LogprobState:
    """Holds which log probabilities a request wants, and collects those of its prompt."""

    alternatives: int
    wanted: range  # These positions of the prompt are to be scored.
    scores: list[Score] = field(default_factory=list)

    @property
    def missing(self) -> range:
        """The wanted positions that have no score yet."""
        return self.wanted[len(self.scores) :]

    def targets(self, positions: range) -> range:
        """Returns the missing positions that computing `positions` scores. Each follows one of those."""
        return range(max(self.missing.start, positions.start + 1), min(self.wanted.stop, positions.stop + 1))

    def note(self, first: int, scores: Sequence[Score]) -> None:
        """Adds scores that start at position `first`, less any that a resent chunk has brought before."""
        self.scores += scores[self.missing.start - first :]
