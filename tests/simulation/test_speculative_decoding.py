"""Draft tokens save steps where they are accepted, cost little where they are not, and change no token."""

import pytest

from simulation.scheduler_harness import RANDOM_SEED, REPEATING_SEED, TEXT, SchedulerHarness


@pytest.mark.parametrize("source", [{}, {"lookup": False, "has_draft": True}], ids=["n-gram", "draft"])
def test_a_text_that_repeats_itself_takes_few_steps(source):
    harness = SchedulerHarness(**source)
    sequence = harness.add(TEXT[:8], max_tokens=200, seed=REPEATING_SEED)
    assert harness.finish()[0] < 130
    assert len(sequence.tokens) == 208


@pytest.mark.parametrize("source", [{}, {"has_draft": True}], ids=["n-gram", "draft"])
def test_speculation_backs_off_in_a_text_that_does_not_repeat_itself(source):
    harness = SchedulerHarness(**source)
    sequence = harness.add(TEXT[:8], max_tokens=200, seed=RANDOM_SEED)
    harness.finish()
    assert len(sequence.tokens) > 100
    # A step costs as much as 31 tokens here.
    assert harness.scheduler.guessed_tokens < 0.1 * 32 * len(sequence.tokens)


@pytest.mark.parametrize(
    ("options", "max_draft_tokens"),
    [
        ({"guesses": 0}, 0),
        ({"lookup": False}, 0),
        ({"guesses": 2}, 2),
        ({"guesses": 1, "lookup": False, "has_draft": True}, 1),
    ],
)
def test_no_step_has_more_draft_tokens_than_are_allowed(options, max_draft_tokens):
    harness, counts = SchedulerHarness(**options), []
    harness.add(TEXT[:8], max_tokens=60, seed=REPEATING_SEED)
    harness.send()
    while harness.in_flight:
        counts += [len(chunk.draft_tokens) for chunk in harness.in_flight[0].chunks]
        harness.complete_step()
    assert max(counts) == max_draft_tokens
