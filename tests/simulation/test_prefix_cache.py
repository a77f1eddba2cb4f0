"""The prefix cache saves work, changes no token, and shares nothing between API keys or cache salts."""

import pytest

from layerline.protocol.directive import EngineOptions
from layerline_coordinator.kv_cache import prefix_cache
from simulation.scheduler_harness import REPEATING_SEED, TEXT, SchedulerHarness


def test_the_next_turn_computes_only_its_new_tokens_and_those_of_a_page_begun():
    harness = SchedulerHarness(guesses=0)
    first = harness.add(TEXT[:100], max_tokens=20)
    harness.finish()
    second = harness.add(first.tokens + TEXT[-10:])
    assert (harness.finish(), second.num_cached_tokens) == ((1, 130 - 112), 112)


def test_a_prompt_that_is_all_cached_still_computes_its_last_page():
    harness = SchedulerHarness()
    for expected in (64, 16):
        harness.add(TEXT[:64])
        assert harness.finish() == (1, expected)


@pytest.mark.parametrize("stages", [1, 3])
def test_prompts_that_come_together_compute_their_common_start_once(stages):
    harness = SchedulerHarness(stages=stages)
    for ending in range(1, 5):
        harness.add([*TEXT[:256], ending, ending])
    assert harness.finish()[1] == 256 + 4 * 2


@pytest.mark.parametrize("private", [0, 1], ids=["is not kept", "takes nothing"])
def test_a_request_without_reuse(private):
    harness = SchedulerHarness()
    for turn in range(2):
        harness.add(TEXT[:40], no_reuse=turn == private)
        assert harness.finish()[1] == 40


def test_turning_the_cache_off_frees_its_pages_on_the_shards():
    harness = SchedulerHarness()
    harness.add(TEXT[:40])
    harness.finish()
    assert len(harness.kv[0]) == 2
    harness.scheduler.set_options(EngineOptions(prefixes=False))
    harness.add(TEXT[:40])
    assert (harness.finish()[1], harness.kv[0]) == (40, {})


def test_the_end_of_the_text_that_was_used_longest_ago_makes_room_first():
    harness, old, new = SchedulerHarness(pages=9), TEXT[:49], TEXT[100:149]
    for prompt in (new, old, new, TEXT[200:264]):
        harness.add(prompt)
        harness.finish()
    for prompt, cached in [(new, 48), (old, 16)]:
        sequence = harness.add(prompt)
        harness.finish()
        assert sequence.num_cached_tokens == cached


def test_a_shared_start_is_recomputed_once():
    harness = SchedulerHarness(guesses=0)
    for ending in range(1, 5):
        harness.add([*TEXT[:128], ending], max_tokens=8)
    harness.send()
    while not all(sequence.begun for sequence in harness.scheduler.running):
        harness.complete_step()
    harness.lose_steps(lost_layer=0)
    harness.finish()
    assert 128 < harness.scheduler.recomputed_tokens < 128 + 4 * 8


# These are pairs of an API key's name and a cache salt, no two of which may share a page.
SCOPES = [("", ""), ("a", ""), ("b", ""), ("a", "x"), ("a", "y"), ("b", "x"), ("", "a"), ("ax", "")]


def test_only_the_same_key_and_salt_find_a_page():
    harness = SchedulerHarness()
    for cached in (0, 48):
        for client, salt in SCOPES:
            sequence = harness.add(TEXT[:50], client=client, cache_salt=salt)
            assert (harness.finish()[1], sequence.num_cached_tokens) == (50 - cached, cached)


def test_only_the_same_key_and_salt_share_a_prefill_that_is_under_way():
    harness = SchedulerHarness(200, stages=3)
    for client, salt in 2 * SCOPES:
        harness.add(TEXT[:129], client=client, cache_salt=salt)
    assert harness.finish()[1] == len(SCOPES) * (129 + 1)


def test_a_hand_over_keeps_the_key_the_salt_and_the_request():
    sequence = SchedulerHarness().add([1], client="a", cache_salt="x", request_id=7)
    rest = sequence.remaining_request("")
    assert (rest.client, rest.cache_salt, rest.request_id) == ("a", "x", 7)


def test_the_draft_model_is_told_which_sequences_may_share_its_kv():
    harness, scopes = SchedulerHarness(lookup=False, has_draft=True), []
    for request in [{}, {}, {"client": "b"}, {"cache_salt": "x"}, {"no_reuse": True}, {"no_reuse": True}]:
        sequence = harness.add(TEXT[:8], max_tokens=9, seed=REPEATING_SEED, **request)
        harness.send()
        while not any(chunk.draft.count for chunk in harness.in_flight[0].chunks):
            harness.complete_step()
        scopes.append(harness.in_flight[0].chunks[0].draft.scope)
        assert scopes[-1] == prefix_cache.cache_scope(sequence)
        harness.finish()
    assert scopes[0] == scopes[1] and len(set(scopes)) == 5
