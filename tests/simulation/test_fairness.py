"""Keys and requests take turns and share no cache. Time is counted in steps, and every token is checked."""

import random

import pytest

from layerline_coordinator.kv_cache import prefix_cache
from simulation import model
from simulation.test_shortcuts import REPEATS, TEXT, Ring


def prompt_of(length, seed):
    return random.Random(seed).choices(range(1, model.VOCABULARY), k=length)


def flood(ring, length, most, count=128, **request):
    request = {"client": "a", "request_id": 1} | request
    return [ring.add(prompt_of(length, f"{request} {number}"), most, **request) for number in range(count)]


def run(ring, steps):
    ring.send()
    for _ in range(steps):
        ring.land()


def steps_until(ring, condition, most=20_000):
    ring.send()
    for steps in range(most):
        if condition():
            return steps
        ring.land()
    raise AssertionError(f"not within {most} steps")


SHORTAGES = {
    "none": (2000, (None, None)),
    "pages": (60, (None, None)),
    "batch size": (2000, (3, None)),
    "batch tokens": (2000, (None, 800)),
}


@pytest.mark.parametrize("stages", [1, 3])
@pytest.mark.parametrize("shortage", SHORTAGES)
@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize(("length", "steps"), [(2, 12), (250, 40)])
def test_a_newcomer_does_not_wait_for_a_flood(shortage, stages, client, length, steps):
    pages, limits = SHORTAGES[shortage]
    ring = Ring(pages, stages, guesses=0)
    ring.scheduler.limit_batch(*limits)
    flood(ring, 200, most=50)
    run(ring, 20)
    late = ring.add(prompt_of(length, 0), most=2, client=client, request_id=2)
    steps_until(ring, lambda: late.done, most=steps)


@pytest.mark.parametrize("shortage", ["none", "pages", "batch size"])
def test_nor_for_another_key_s_many_requests(shortage):
    pages, limits = SHORTAGES[shortage]
    ring = Ring(pages, guesses=0)
    ring.scheduler.limit_batch(*limits)
    flood(ring, 200, most=50, request_id=0)
    run(ring, 20)
    late = ring.add(prompt_of(250, 0), most=2, client="b")
    steps_until(ring, lambda: late.done, most=12)


def test_with_room_for_one_at_a_time_requests_alternate():
    ring, order = Ring(), []
    ring.scheduler.limit_batch(1, None)
    ring.scheduler.report_admissions(lambda sequence: order.append(sequence.request_id))
    for request_id in (1, 2):
        flood(ring, 20, most=2, count=3, request_id=request_id)
    ring.finish()
    assert order == [1, 2, 1, 2, 1, 2]


@pytest.mark.parametrize("client", ["a", "b"])
def test_a_stream_beside_hundreds_waits_only_for_the_steps_in_flight(client):
    ring = Ring(3000, step_tokens=256, guesses=0)
    many = flood(ring, 1, most=40, count=640)
    run(ring, 10)
    late = ring.add([1], most=20, client=client, request_id=2)
    assert steps_until(ring, lambda: late.done) <= 3 * len(late.tokens)
    assert min(len(sequence.tokens) for sequence in many if not sequence.done) >= 7


def test_keys_get_equal_numbers_of_prompt_tokens_however_they_divide_them():
    ring = Ring(3000, guesses=0)
    keys = [flood(ring, 20, 1, 300, request_id=0), flood(ring, 300, 1, 20, client="b")]
    keys.append([ring.add(prompt_of(4000, 0), client="c")])
    run(ring, 60)
    read = [sum(sequence.max_computed_tokens for sequence in own) for own in keys]
    assert max(read) - min(read) <= 2 * 64 < min(read)


def test_when_the_pool_runs_out_the_key_that_has_most_gives_way_although_it_came_first():
    ring = Ring(40, guesses=0)
    first = flood(ring, 30, most=200, count=10)
    run(ring, 8)
    late = flood(ring, 10, most=60, count=2, client="b")
    steps_until(ring, lambda: all(sequence.done for sequence in late))
    # A lease rises once as its sequence ends, and once for each preemption.
    assert [sequence.page_generation for sequence in late] == [1, 1]
    assert any(sequence.page_generation and not sequence.done for sequence in first)


def test_nothing_is_preempted_in_vain_and_a_short_request_passes_one_that_must_wait():
    ring = Ring(40, guesses=0)
    running = flood(ring, 100, most=10, count=4)
    run(ring, 7)
    large, short = ring.add(prompt_of(500, 0), client="b"), ring.add([1, 2], client="c")
    steps_until(ring, lambda: short.done, most=3)
    assert not large.pages and all(sequence.page_generation == sequence.done for sequence in running)
    ring.finish()


@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize("big", ["prompt", "flood"])
def test_an_endless_line_of_short_requests_starves_nobody(big, client):
    ring, short = Ring(40, guesses=0), []

    def all_done():
        short[:] = [sequence for sequence in short if not sequence.done]
        short.extend(ring.add(prompt_of(20, ring.steps), 5, client=client) for _ in range(30 - len(short)))
        ring.send()
        return all(sequence.done for sequence in waiting)

    waiting = []
    all_done()
    waiting = flood(ring, 600, 20, count=1) if big == "prompt" else flood(ring, 100, 10, count=6)
    steps_until(ring, all_done, most=300)


def test_every_answer_is_right_and_little_is_computed_twice_whoever_comes_when():
    for seed in range(20):
        choices, asked = random.Random(seed), []
        ring = Ring(choices.randint(12, 40), choices.randint(1, 3), choices.choice([8, 64]))
        ring.scheduler.limit_batch(choices.choice([None, 1, 3]), choices.choice([None, 300]))
        for request_id in range(1, 13):
            scope = {"client": choices.choice("abc"), "cache_salt": choices.choice(["", "x"])}
            for _ in range(choices.choice([1, 1, 6])):
                prompt = TEXT[: choices.randint(0, 70)] + prompt_of(choices.randint(1, 30), choices.random())
                asked.append(ring.add(prompt, choices.randint(1, 30), request_id=request_id, **scope))
            ring.send()
            for _ in range(choices.randint(0, 6)):
                if ring.flying:
                    ring.land()
        ring.finish()
        assert ring.scheduler.pages.num_free == ring.scheduler.pages.size, seed
        assert ring.scheduler.recomputed_tokens < sum(len(sequence.tokens) for sequence in asked) / 2, seed


SCOPES = [("", ""), ("a", ""), ("b", ""), ("a", "x"), ("a", "y"), ("b", "x"), ("", "a"), ("ax", "")]


def test_only_the_same_key_and_salt_find_a_page():
    ring = Ring()
    for cached in (0, 48):
        for client, salt in SCOPES:
            sequence = ring.add(TEXT[:50], client=client, cache_salt=salt)
            assert (ring.finish()[1], sequence.num_cached_tokens) == (50 - cached, cached)


def test_nor_do_others_share_a_prompt_that_is_being_read():
    ring = Ring(200, stages=3)
    for client, salt in 2 * SCOPES:
        ring.add(TEXT[:129], client=client, cache_salt=salt)
    assert ring.finish()[1] == len(SCOPES) * (129 + 1)


def test_a_hand_over_keeps_the_key_the_salt_and_the_request():
    sequence = Ring().add([1], client="a", cache_salt="x", request_id=7)
    rest = sequence.remaining_request("")
    assert (rest.client, rest.cache_salt, rest.request_id) == ("a", "x", 7)


def test_the_draft_model_is_told_which_sequences_may_share_its_kv():
    ring, scopes = Ring(lookup=False, has_draft=True), []
    for request in [{}, {}, {"client": "b"}, {"cache_salt": "x"}, {"no_reuse": True}, {"no_reuse": True}]:
        sequence = ring.add(TEXT[:8], most=9, seed=REPEATS, **request)
        steps_until(ring, lambda: any(span.draft.count for span in ring.flying[0].chunks))
        scopes.append(ring.flying[0].chunks[0].draft.scope)
        assert scopes[-1] == prefix_cache.cache_scope(sequence)
        ring.finish()
    assert scopes[0] == scopes[1] and len(set(scopes)) == 5
