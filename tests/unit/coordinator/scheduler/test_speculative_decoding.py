"""Checks when the draft model is asked, and for how much, by the time that a long completion takes."""

import random
from types import SimpleNamespace

import pytest

from layerline.protocol.directive import EngineOptions
from layerline.protocol.proto.layerline_pb2 import Sample
from layerline_coordinator.scheduler.speculative_decoding import SpeculationPolicy
from layerline_coordinator.scheduler.step_cost_model import StepCost
from layerline_coordinator.sequence.draft_proposer import DraftProposer

TOKENS, WRONG = 2000, -1
TRIP = StepCost(overhead=8, token_seconds=0.004)


class Stream(SimpleNamespace):
    """Stands in for a sequence, with only the fields that the policy reads."""

    __hash__ = object.__hash__
    grammar_state = None


def speedup(sure_rate, unsure_rate, draft_seconds, trip=TRIP):
    """Returns the gain from a draft model that is sure of three tokens in five, and stops at any other.

    The right token at position N is N.
    """
    rng, speculation, seconds = random.Random(0), SpeculationPolicy(has_draft=True), 0.0
    speculation.options = EngineOptions(lookup=False)
    sure = [rng.random() < 0.6 for _ in range(TOKENS + 32)]
    proposed = [n if rng.random() < (sure_rate if s else unsure_rate) else WRONG for n, s in enumerate(sure)]
    stream = Stream(tokens=[], max_length=TOKENS, may_speculate=True, proposer=DraftProposer())
    while (start := len(stream.tokens)) < TOKENS:
        draft_tokens, count, *_ = speculation.decide([stream], 63, trip, 1)[stream]
        end = start + [*draft_tokens, WRONG].index(WRONG) + 1
        draft = proposed[end : end + min(count, [*sure[end : end + count], False].index(False) + 1)]
        seconds += trip.seconds(1 + len(draft_tokens)) + draft_seconds * len(draft)
        speculation.record(Sample(draft=[0] * len(draft), draft_seconds=draft_seconds * len(draft)))
        stream.proposer.record_draft_outcome(range(start, end), draft)
        stream.tokens += range(start, end)
    return TOKENS * trip.seconds(1) / seconds


def test_a_good_draft_gains_more_than_any_draft_of_one_token_could():
    assert speedup(0.97, 0.5, 0.002) > 2 * TRIP.seconds(1) / (TRIP.seconds(2) + 0.002)


@pytest.mark.parametrize("draft", [(0, 0, 0.006), (0.3, 0.1, 0.006), (0.9, 0.4, 0.05)])
def test_a_draft_that_is_wrong_or_slow_costs_under_three_percent(draft):
    assert speedup(*draft) > 0.97


@pytest.mark.parametrize("share_of_a_step", [0.03, 0.05, 0.1, 0.3])
@pytest.mark.parametrize("overhead", [8, 100])
def test_a_useless_head_costs_under_two_percent_however_cheap_it_is(overhead, share_of_a_step):
    trip = StepCost(overhead, 0.004)
    assert speedup(0, 0, share_of_a_step * trip.seconds(1), trip) > 0.98


def test_a_head_that_has_rested_is_asked_again_and_at_every_step_once_it_is_right():
    speculation, trip = SpeculationPolicy(has_draft=False), StepCost(100, 0.004)
    speculation.has_mtp, speculation.options = True, EngineOptions(lookup=False)
    stream = Stream(tokens=[], max_length=TOKENS, may_speculate=True, proposer=DraftProposer())
    asked = []
    for position in range(600):
        decision = speculation.decide([stream], 63, trip, 1)[stream]
        assert not decision.needs_history
        asked.append(bool(decision.num_to_draft))
        draft = [position + 1 if position >= 400 else TOKENS] * asked[-1]
        speculation.learn(stream, [position], Sample(draft=draft))
    assert 2 <= sum(asked[200:400]) <= 4 and all(asked[480:])


def test_a_draft_that_is_always_right_is_not_asked_for_what_an_ngram_match_finds():
    speculation, text = SpeculationPolicy(has_draft=True), [*range(200), *range(200)]
    stream = Stream(tokens=text[:220], max_length=len(text), may_speculate=True, proposer=DraftProposer())
    for start in range(0, 200, 10):
        stream.proposer.record_draft_outcome(text[start : start + 10], text[start + 10 : start + 20])
    assert speculation.decide([stream], 63, TRIP, 1)[stream].num_to_draft == 0
    speculation.options = EngineOptions(lookup=False)
    assert speculation.decide([stream], 63, TRIP, 1)[stream].num_to_draft > 0


def test_a_copy_is_followed_without_a_search_until_it_ends():
    proposer, text = DraftProposer(), list(range(100, 130))
    tokens = text + text[:5]
    assert not proposer.follow_ngram(tokens, 3).tokens
    assert proposer.propose_ngram(tokens, 3).tokens == text[5:8]
    for new, following in [(text[5:9], text[9:12]), (text[9:10], text[10:13]), ([text[10], 7], ())]:
        proposer.record_ngram_outcome(new)
        tokens += new
        assert proposer.follow_ngram(tokens, 3).tokens == following
