"""Proposes draft tokens for one sequence, and estimates how likely each is to be accepted.

A draft token only ever saves or wastes time. It never changes the output.
"""

import sys
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

# These are the prior chances, by the length of a match, that what followed the match follows again.
_NGRAM_RATES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 6: 0.65, 8: 0.8, 16: 0.92}
_LONGEST_MATCH = max(_NGRAM_RATES)
_CLASS_OF = [max((n for n in _NGRAM_RATES if n <= length), default=0) for length in range(_LONGEST_MATCH + 1)]
_MIN_FOLLOWED_MATCH = 4  # A match of this length is followed for as long as it goes on, without a search.
_DRAFT_RATE = 0.7
# The draft model goes on only from a token that it is sure of, so its last token is the weakest.
_SURE_RATE, _LAST_RATE = 0.85, 0.6
_PRIOR_TRIALS = 3
_MEMORY = 0.97
# An unused rate decays more slowly, since each new try makes the draft model read all that it has missed.
_IDLE_MEMORY = 0.99
_HOPELESS = 0.02
# The prior keeps the rate above what a very cheap draft needs. So after so many misses in a row, the draft
# model also rests between tries, for twice as many steps each time.
_MISSES_BEFORE_REST = 8
_MOST_RESTING_STEPS = 64


class Proposal(NamedTuple):
    """Holds a run of draft tokens."""

    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # Each is the chance that its token and all before it are accepted.


class _AcceptanceRate:
    """Estimates a chance from recent outcomes. It starts at a prior, and returns to it without trials."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._hits = self._trials = 0.0

    def count(self, hits: int, trials: int) -> None:
        memory = _MEMORY if trials else _IDLE_MEMORY
        self._hits, self._trials = self._hits * memory + hits, self._trials * memory + trials
        self.value = (self._hits + self._prior * _PRIOR_TRIALS) / (self._trials + _PRIOR_TRIALS)


class DraftProposer:
    """Proposes tokens from n-gram matches in the sequence's own text, and keeps the draft model's latest.

    It learns from every token that it proposes, whether or not a step carried it, so holding back costs no
    knowledge.
    """

    def __init__(self) -> None:
        # The last proposal came true, after a long match. `follow_ngram` can then go on from there.
        self.is_copying = False
        self.has_proposal = False  # It is copying, or has proposed tokens that the real ones are to judge.
        self.turn = 0  # It spreads the sequences' searches over the steps, if a step has no time for all.
        self._text = ""  # It has a character for each token, so that `str.rfind` can search it.
        self._ngram_rates = {length: _AcceptanceRate(rate) for length, rate in _NGRAM_RATES.items()}
        self._ngram_tokens: Sequence[int] = ()
        self._source = self._match_length = 0  # The match ends before `_source`.
        self._draft: Sequence[int] = ()
        self._draft_rate, self._sure_rate, self._last_rate = map(
            _AcceptanceRate, (_DRAFT_RATE, _SURE_RATE, _LAST_RATE)
        )
        self._num_misses = self._num_idle_steps = 0  # Both count those in a row.

    @property
    def is_resting(self) -> bool:
        """Whether the draft model has been wrong so often that it should not be asked yet."""
        excess = self._num_misses - _MISSES_BEFORE_REST
        return excess >= 0 and self._num_idle_steps < min(1 << excess, _MOST_RESTING_STEPS)

    @property
    def draft_rate(self) -> float:
        """The chance of acceptance for a token that the draft model has yet to propose."""
        return self._draft_rate.value

    @property
    def sure_rate(self) -> float:
        """The chance of acceptance for a token that the draft model was sure of."""
        return self._sure_rate.value

    def read(self, tokens: list[int]) -> None:
        """Makes the sequence's new tokens searchable."""
        self._text += "".join([chr(token % sys.maxunicode) for token in tokens[len(self._text) :]])

    def propose_ngram(self, tokens: list[int], limit: int) -> Proposal:
        """Proposes up to `limit` tokens that followed the longest earlier match of the sequence's end."""
        self.read(tokens)
        self._source, self._match_length = _longest_match(self._text)
        return self._continue_match(tokens, limit)

    def follow_ngram(self, tokens: list[int], limit: int) -> Proposal:
        """Proposes more of the text that the sequence is copying, if any, without a search."""
        return self._continue_match(tokens, limit) if self.is_copying else Proposal()

    def _continue_match(self, tokens: list[int], limit: int) -> Proposal:
        if not (self._match_length and limit):
            self.is_copying = False
            return Proposal()
        chances: list[float] = []
        chance = 1.0
        while len(chances) < limit and chance > _HOPELESS:
            chance *= self._ngram_rate_after(len(chances)).value
            chances.append(chance)
        # A match that is close to the end goes on as a loop.
        following = tokens[self._source : self._source + len(chances)]
        self._ngram_tokens = (following * -(-len(chances) // len(following)))[: len(chances)]
        self.has_proposal = True
        return Proposal(self._ngram_tokens, chances)

    def propose_drafted(self, limit: int) -> Proposal:
        """Proposes up to `limit` of the tokens that the draft model returned with the last step."""
        rates = [self.sure_rate] * (len(self._draft) - 1) + [self._last_rate.value] * bool(self._draft)
        return Proposal(self._draft[:limit], list(accumulate(rates[:limit], mul)))

    def record_ngram_outcome(self, new: Sequence[int]) -> None:
        """Scores the last n-gram proposal against the tokens that really came next."""
        self.is_copying, self.has_proposal = False, bool(self._draft)
        if self._ngram_tokens:
            hits, trials = _count_hits(self._ngram_tokens, new)
            for index in range(trials):
                self._ngram_rate_after(index).count(index < hits, 1)
            self._ngram_tokens = ()
            if hits == trials:
                self._source, self._match_length = self._source + len(new), self._match_length + hits
                self.is_copying = self._match_length >= _MIN_FOLLOWED_MATCH
                self.has_proposal |= self.is_copying

    def record_draft_outcome(self, new: Sequence[int], draft: Sequence[int]) -> None:
        """Scores the draft model's last tokens against `new`, and keeps `draft` as its next proposal."""
        # With no tokens to score, the rates only decay, so that the draft model is tried again after a while.
        hits, trials = _count_hits(self._draft, new)
        sure = max(0, len(self._draft) - 1)
        self._draft_rate.count(hits, trials)
        self._sure_rate.count(min(hits, sure), min(trials, sure))
        self._last_rate.count(hits > sure, trials > sure)
        if trials:
            self._num_misses = 0 if hits else self._num_misses + 1
        self._draft, self._num_idle_steps = draft, 0 if draft else self._num_idle_steps + 1
        self.has_proposal = self.is_copying or bool(draft)

    def _ngram_rate_after(self, num_accepted: int) -> _AcceptanceRate:
        return self._ngram_rates[_CLASS_OF[min(self._match_length + num_accepted, _LONGEST_MATCH)]]


def _longest_match(text: str) -> tuple[int, int]:
    """Returns where the latest of the longest earlier matches of the text's end stops, and its length."""
    end, matched = len(text) - 1, 0
    for length in _NGRAM_RATES:
        # A longer match cannot end later than a shorter one, so the text is searched only once.
        if length > end or (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        end, matched = start + length, length
    return end, matched


def _count_hits(proposed: Sequence[int], actual: Sequence[int]) -> tuple[int, int]:
    """Returns how many tokens were right and how many were compared, stopping at the first miss."""
    for index, (expected, token) in enumerate(zip(proposed, actual, strict=False)):
        if expected != token:
            return index, index + 1
    trials = min(len(proposed), len(actual))
    return trials, trials
