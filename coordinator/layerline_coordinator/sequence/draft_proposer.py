"""What one sequence's next tokens may be, and how likely. A guess only ever saves or wastes time."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# How often what followed an earlier match of so many tokens follows again, until the text itself tells.
_NGRAM_RATES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.65, 8: 0.8, 16: 0.92}
_LONGEST_MATCH = max(_NGRAM_RATES)
_CLASS_OF = [max((n for n in _NGRAM_RATES if n <= length), default=0) for length in range(_LONGEST_MATCH + 1)]
_DRAFT_RATE = 0.7
# The draft goes on only from a token that it is sure of, so the last of a proposal is the weakest.
_SURE_RATE, _LAST_RATE = 0.85, 0.6
_PRIOR_TRIALS = 3
_MEMORY = 0.97
_IDLE_MEMORY = 0.99  # longer, since each new try of the draft makes it read all that it has missed
_HOPELESS = 0.02


class Proposal(NamedTuple):
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # for each, that it and all before it are right


class _AcceptanceRate:
    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._hits = self._trials = 0.0

    def count(self, hits: int, trials: int) -> None:
        memory = _MEMORY if trials else _IDLE_MEMORY
        self._hits, self._trials = self._hits * memory + hits, self._trials * memory + trials
        self.value = (self._hits + self._prior * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)


class DraftProposer:
    """It learns from every guess that it offers, tried or not, so holding back costs it no knowledge."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, for the sake of str.rfind
        self._lookup_odds = {length: _AcceptanceRate(odds) for length, odds in _NGRAM_RATES.items()}
        self._looked_up: Sequence[int] = ()
        self._matched = 0
        self._draft: Sequence[int] = ()
        self._draft_odds, self._sure_odds, self._last_odds = map(
            _AcceptanceRate, (_DRAFT_RATE, _SURE_RATE, _LAST_RATE)
        )

    @property
    def draft_rate(self) -> float:
        """Of a token that the draft has yet to propose."""
        return self._draft_odds.value

    @property
    def sure_rate(self) -> float:
        return self._sure_odds.value

    def propose_ngram(self, tokens: list[int], most: int) -> Proposal:
        """What followed the longest earlier match of the sequence's end."""
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])
        source, self._matched = _longest_match(self._text)
        if not (self._matched and most):
            return Proposal()
        chances: list[float] = []
        chance = 1.0
        while len(chances) < most and chance > _HOPELESS:
            chance *= self._odds_after(len(chances)).value
            chances.append(chance)
        # A match that is close to the end goes on as a loop.
        following = tokens[source : source + len(chances)]
        self._looked_up = (following * -(-len(chances) // len(following)))[: len(chances)]
        return Proposal(self._looked_up, chances)

    def propose_drafted(self, most: int) -> Proposal:
        odds = [self.sure_rate] * (len(self._draft) - 1) + [self._last_odds.value] * bool(self._draft)
        return Proposal(self._draft[:most], list(accumulate(odds[:most], mul)))

    def record_ngram_outcome(self, new: Sequence[int]) -> None:
        """`new` came after all that was guessed from."""
        if self._looked_up:
            hits, trials = _count_hits(self._looked_up, new)
            for index in range(trials):
                self._odds_after(index).count(index < hits, 1)
            self._looked_up = ()

    def record_draft_outcome(self, new: Sequence[int], draft: Sequence[int]) -> None:
        """Likewise, and the draft model expects `draft` after that."""
        # With no draft to count this only forgets, so that one is tried again after a while.
        hits, trials = _count_hits(self._draft, new)
        sure = max(0, len(self._draft) - 1)
        self._draft_odds.count(hits, trials)
        self._sure_odds.count(min(hits, sure), min(trials, sure))
        self._last_odds.count(hits > sure, trials > sure)
        self._draft = draft

    def _odds_after(self, right: int) -> _AcceptanceRate:
        return self._lookup_odds[_CLASS_OF[min(self._matched + right, _LONGEST_MATCH)]]


def _longest_match(text: str) -> tuple[int, int]:
    """Where the latest such match ends, and its length."""
    end, matched = len(text) - 1, 0
    for length in _NGRAM_RATES:
        # A longer match cannot end later than a shorter one, so the text is searched only once.
        if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        end, matched = start + length, length
    return end, matched


def _count_hits(guessed: Sequence[int], actual: Sequence[int]) -> tuple[int, int]:
    """Hits and trials, up to the first miss."""
    for index, (guess, token) in enumerate(zip(guessed, actual, strict=False)):
        if guess != token:
            return index, index + 1
    trials = min(len(guessed), len(actual))
    return trials, trials
