"""What only some sequences carry beside their tokens. All of it can be worked out again from those."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count

from layerline.protocol.proto.layerline_pb2 import Score, Seen
from layerline_coordinator.sequence.draft_proposer import Proposal


class PenaltyState:
    """For the penalties. It is kept as the arrays that a step carries, so a step costs only their copy."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(set(prompt))}
        self._tokens = array("I", self._places)
        self._counts = array("I", [0]) * len(self._tokens)

    def count(self, answered: Iterable[int]) -> None:
        for token in answered:
            place = self._places.setdefault(token, len(self._tokens))
            if place == len(self._tokens):
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[place] += 1

    def write_to(self, seen: Seen) -> None:
        seen.tokens, seen.counts = self._tokens.tobytes(), self._counts.tobytes()


@dataclass
class GrammarState:
    """What a grammar allows next."""

    grammar: str
    masks: Sequence[bytes] = ()  # for the next token, and after each guess. None yet: it must wait
    guess: Proposal = field(default_factory=Proposal)
    key: int = field(default_factory=count().__next__)  # of its matcher
    num_tokens_consumed: int | None = None  # how much of the answer the matcher has had, if there is one


@dataclass
class LogprobState:
    alternatives: int
    wanted: range  # of the prompt's tokens
    scores: list[Score] = field(default_factory=list)

    @property
    def missing(self) -> range:
        return self.wanted[len(self.scores) :]

    def targets(self, positions: range) -> range:
        """The missing tokens that follow one of these positions."""
        return range(max(self.missing.start, positions.start + 1), min(self.wanted.stop, positions.stop + 1))

    def note(self, first: int, scores: Sequence[Score]) -> None:
        """A span that was sent twice brings some that are known."""
        self.scores += scores[self.missing.start - first :]
