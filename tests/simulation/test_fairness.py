"""API keys and requests take turns in the scheduler. Time is counted in steps, and every token is checked."""

import random

import pytest

from simulation.fakes import model
from simulation.repetitions import seed_batches
from simulation.scheduler_harness import TEXT, SchedulerHarness


def prompt_of(length, seed):
    return random.Random(seed).choices(range(1, model.VOCABULARY), k=length)


def flood(harness, length, max_tokens, count=128, **request):
    """Submits many sequences, by default as the choices of one request of the key "a"."""
    request = {"client": "a", "request_id": 1} | request
    return [
        harness.add(prompt_of(length, f"{request} {number}"), max_tokens, **request)
        for number in range(count)
    ]


def run(harness, steps):
    """Completes this many steps."""
    harness.send()
    for _ in range(steps):
        harness.complete_step()


def steps_until(harness, condition, max_steps=20_000):
    """Completes steps until the condition holds, and returns their number."""
    harness.send()
    for steps in range(max_steps):
        if condition():
            return steps
        harness.complete_step()
    raise AssertionError(f"not within {max_steps} steps")


# Each of these has the size of the KV pool in pages, and the limits of a batch in sequences and in tokens.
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
    harness = SchedulerHarness(pages, stages, guesses=0)
    harness.scheduler.limit_batch(*limits)
    flood(harness, 200, max_tokens=50)
    run(harness, 20)
    late = harness.add(prompt_of(length, 0), max_tokens=2, client=client, request_id=2)
    steps_until(harness, lambda: late.done, max_steps=steps)


@pytest.mark.parametrize("shortage", ["none", "pages", "batch size"])
def test_a_newcomer_does_not_wait_for_another_key_s_many_requests(shortage):
    pages, limits = SHORTAGES[shortage]
    harness = SchedulerHarness(pages, guesses=0)
    harness.scheduler.limit_batch(*limits)
    flood(harness, 200, max_tokens=50, request_id=0)
    run(harness, 20)
    late = harness.add(prompt_of(250, 0), max_tokens=2, client="b")
    steps_until(harness, lambda: late.done, max_steps=12)


def test_with_room_for_one_at_a_time_requests_alternate():
    harness, order = SchedulerHarness(), []
    harness.scheduler.limit_batch(1, None)
    harness.scheduler.report_admissions(lambda sequence: order.append(sequence.request_id))
    for request_id in (1, 2):
        flood(harness, 20, max_tokens=2, count=3, request_id=request_id)
    harness.finish()
    assert order == [1, 2, 1, 2, 1, 2]


@pytest.mark.parametrize("client", ["a", "b"])
def test_a_stream_beside_hundreds_waits_only_for_the_steps_in_flight(client):
    harness = SchedulerHarness(3000, step_tokens=256, guesses=0)
    many = flood(harness, 1, max_tokens=40, count=640)
    run(harness, 10)
    late = harness.add([1], max_tokens=20, client=client, request_id=2)
    assert steps_until(harness, lambda: late.done) <= 3 * len(late.tokens)
    assert min(len(sequence.tokens) for sequence in many if not sequence.done) >= 7


def test_keys_get_equal_numbers_of_prompt_tokens_however_they_divide_them():
    harness = SchedulerHarness(3000, guesses=0)
    keys = [flood(harness, 20, 1, 300, request_id=0), flood(harness, 300, 1, 20, client="b")]
    keys.append([harness.add(prompt_of(4000, 0), client="c")])
    run(harness, 60)
    read = [sum(sequence.max_computed_tokens for sequence in own) for own in keys]
    assert max(read) - min(read) <= 2 * 64 < min(read)


def test_when_the_pool_runs_out_the_key_that_has_most_gives_way_although_it_came_first():
    harness = SchedulerHarness(40, guesses=0)
    first = flood(harness, 30, max_tokens=200, count=10)
    run(harness, 8)
    late = flood(harness, 10, max_tokens=60, count=2, client="b")
    steps_until(harness, lambda: all(sequence.done for sequence in late))
    # The page generation rises once as its sequence ends, and once for each preemption.
    assert [sequence.page_generation for sequence in late] == [1, 1]
    assert any(sequence.page_generation and not sequence.done for sequence in first)


def test_nothing_is_preempted_in_vain_and_a_short_request_passes_one_that_must_wait():
    harness = SchedulerHarness(40, guesses=0)
    running = flood(harness, 100, max_tokens=10, count=4)
    run(harness, 7)
    large, short = harness.add(prompt_of(500, 0), client="b"), harness.add([1, 2], client="c")
    steps_until(harness, lambda: short.done, max_steps=3)
    assert not large.pages and all(sequence.page_generation == sequence.done for sequence in running)
    harness.finish()


@pytest.mark.parametrize("client", ["a", "b"])
@pytest.mark.parametrize("big", ["prompt", "flood"])
def test_an_endless_line_of_short_requests_starves_nobody(big, client):
    harness, short = SchedulerHarness(40, guesses=0), []

    def all_done():
        short[:] = [sequence for sequence in short if not sequence.done]
        short.extend(
            harness.add(prompt_of(20, harness.num_steps), 5, client=client) for _ in range(30 - len(short))
        )
        harness.send()
        return all(sequence.done for sequence in waiting)

    waiting = []
    all_done()
    waiting = flood(harness, 600, 20, count=1) if big == "prompt" else flood(harness, 100, 10, count=6)
    steps_until(harness, all_done, max_steps=300)


@pytest.mark.parametrize("seeds", seed_batches(num_quick=5, share=0.2))
def test_every_output_is_right_and_little_is_computed_twice_whoever_comes_when(seeds):
    for seed in seeds:
        rng, sequences = random.Random(seed), []
        harness = SchedulerHarness(rng.randint(12, 40), rng.randint(1, 3), rng.choice([8, 64]))
        harness.scheduler.limit_batch(rng.choice([None, 1, 3]), rng.choice([None, 300]))
        for request_id in range(1, 13):
            scope = {"client": rng.choice("abc"), "cache_salt": rng.choice(["", "x"])}
            for _ in range(rng.choice([1, 1, 6])):
                prompt = TEXT[: rng.randint(0, 70)] + prompt_of(rng.randint(1, 30), rng.random())
                sequences.append(harness.add(prompt, rng.randint(1, 30), request_id=request_id, **scope))
            harness.send()
            for _ in range(rng.randint(0, 6)):
                if harness.in_flight:
                    harness.complete_step()
        harness.finish()
        assert harness.scheduler.pages.num_free == harness.scheduler.pages.size, seed
        assert (
            harness.scheduler.recomputed_tokens < sum(len(sequence.tokens) for sequence in sequences) / 2
        ), seed
