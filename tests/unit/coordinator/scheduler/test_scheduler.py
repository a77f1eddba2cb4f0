"""Checks which tokens the scheduler puts into each step, with no shards behind it."""

import random
from collections import deque

import pytest

from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import DEFAULT_STEP_ROWS, Sizing
from layerline.protocol.proto.layerline_pb2 import Sample, Sampling, StepResult
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.sequence.sequence import Sequence

STOP = 99


def scheduler_of(pages=100, stages=1, step_tokens=64, context=1000):
    scheduler = Scheduler({STOP})
    scheduler.set_options(EngineOptions(prefixes=False, guesses=0))
    scheduler.configure(Sizing(context=context, pages=pages, step_tokens=step_tokens), stages)
    return scheduler


def add(scheduler, prompt, max_tokens=10, ignore_eos=False):
    sequence = Sequence([1] * prompt, prompt + max_tokens, Sampling(), ignore_eos)
    scheduler.add(sequence)
    return sequence


def result_of(step, **sample):
    return StepResult(id=step.id, samples=[Sample(**sample) for _ in step.chunks], layer_seconds=[0.5])


def run_step(scheduler):
    step = scheduler.next_step()
    scheduler.complete(result_of(step))
    return step


def chunks(step):
    return [(chunk.position, chunk.length, chunk.HasField("sampling")) for chunk in step.chunks]


def test_a_prompt_goes_in_chunks_beside_the_decoding_ones():
    scheduler = scheduler_of()
    add(scheduler, 5)
    run_step(scheduler)
    add(scheduler, 130)
    assert [chunks(run_step(scheduler)) for _ in range(3)] == [
        [(5, 1, True), (0, 63, False)],
        [(6, 1, True), (63, 63, False)],
        [(7, 1, True), (126, 4, True)],
    ]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    scheduler = scheduler_of()
    add(scheduler, 900)
    run_step(scheduler)
    add(scheduler, 20)
    assert chunks(run_step(scheduler)) == [(0, 20, True), (64, 44, False)]


@pytest.mark.parametrize(("streams", "trip_seconds"), [(8, 0.01), (8, 1.0), (300, 0.01), (300, 1.0)])
def test_a_prompt_gets_its_turn_however_many_decode_and_however_slow_the_links(streams, trip_seconds):
    scheduler, in_flight = scheduler_of(pages=4000, stages=2, step_tokens=256), deque()

    def run(steps):
        for _ in range(steps):
            in_flight.extend(iter(scheduler.next_step, None))
            result = result_of(step := in_flight.popleft())
            result.stage_seconds.extend([0.002 * (1 + len(step.tokens))] * 2)
            scheduler.complete(result, trip_seconds)

    for _ in range(streams):
        add(scheduler, 1, max_tokens=900)
    run(40)
    late = add(scheduler, 40)
    run(10)
    assert late.begun


def test_after_a_loss_no_stream_waits_for_a_prompt_that_was_half_prefilled():
    scheduler = scheduler_of()
    add(scheduler, 20, max_tokens=50)
    add(scheduler, 900)
    for _ in range(10):
        run_step(scheduler)
    scheduler.lose_layers(3)
    assert [chunks(run_step(scheduler))[0] for _ in range(2)] == [(0, 29, False), (29, 1, True)]


def test_one_prompt_keeps_every_stage_at_work():
    scheduler = scheduler_of(stages=3)
    add(scheduler, 200)
    assert [chunks(scheduler.next_step()) for _ in range(3)] == [[(n, 32, False)] for n in (0, 32, 64)]
    assert scheduler.next_step() is None


def test_decoding_is_divided_evenly_between_the_steps_in_flight():
    scheduler = scheduler_of(stages=3)
    for _ in range(6):
        add(scheduler, 1)
    assert [len(scheduler.next_step().chunks) for _ in range(3)] == [2, 2, 2]


def test_more_sequences_than_a_step_holds_take_turns():
    scheduler = scheduler_of(pages=400, step_tokens=256)
    sequences = [add(scheduler, 1, max_tokens=50) for _ in range(3 * DEFAULT_STEP_ROWS // 2)]
    for _ in range(30):
        assert len(run_step(scheduler).chunks) == len(sequences) / 2
    lengths = [len(sequence.tokens) for sequence in sequences]
    assert min(lengths) > 15


def test_the_youngest_is_preempted_and_recomputed_before_any_newcomer():
    scheduler = scheduler_of(pages=4)
    old, young = add(scheduler, 16, max_tokens=30), add(scheduler, 16, max_tokens=30)
    while not scheduler.waiting or not old.pages:
        run_step(scheduler)
    late = add(scheduler, 1)
    assert (scheduler.running, list(scheduler.waiting)) == ([old], [young, late])
    while not young.done:
        run_step(scheduler)
    assert (len(old.tokens), len(young.tokens), scheduler.recomputed_tokens) == (46, 46, 32)


def test_when_the_one_whose_turn_it_is_gets_preempted_another_takes_the_step():
    scheduler = scheduler_of(pages=4)
    old, young = add(scheduler, 20), add(scheduler, 16)
    run_step(scheduler)
    scheduler.configure(Sizing(context=48, pages=3, step_tokens=128), 2)
    old.last_step_id += 1
    assert chunks(scheduler.next_step()) == [(20, 1, True)]
    assert list(scheduler.waiting) == [young]


@pytest.mark.parametrize(("ignore_eos", "reasons"), [(False, ["stop"]), (True, ["", "length"])])
def test_an_end_token_stops_a_sequence_unless_it_is_ignored(ignore_eos, reasons):
    scheduler = scheduler_of()
    add(scheduler, 3, max_tokens=2, ignore_eos=ignore_eos)
    outcomes = [scheduler.complete(result_of(scheduler.next_step(), token=STOP))[0] for _ in reasons]
    assert [token.finish_reason for _, (token,) in outcomes] == reasons
    assert not scheduler.running


def test_lost_layers_are_recomputed_no_further_than_needed_and_then_the_lost_step_is_resent():
    scheduler = scheduler_of()
    add(scheduler, 20)
    run_step(scheduler)
    scheduler.next_step()
    scheduler.abort_in_flight()
    scheduler.lose_layers(3)
    steps = [run_step(scheduler), run_step(scheduler)]
    assert [(step.stop_layer, chunks(step)) for step in steps] == [
        (3, [(0, 20, False)]),
        (0, [(20, 1, True)]),
    ]


def test_a_new_pipeline_is_told_to_free_every_page_and_later_only_those_that_were_used():
    scheduler = scheduler_of(pages=5)
    assert run_step(scheduler).free_pages == [0, 1, 2, 3, 4]
    add(scheduler, 20, max_tokens=1)
    run_step(scheduler)
    assert run_step(scheduler).free_pages == [0, 1]
    assert scheduler.next_step() is None


def test_a_smaller_pool_takes_in_the_pages_beyond_it_and_preempts_only_for_want_of_room():
    scheduler = scheduler_of()
    gone, old, young = (add(scheduler, 20) for _ in range(3))
    run_step(scheduler)
    scheduler.remove(gone)
    scheduler.configure(Sizing(context=48, pages=3, step_tokens=64), 1, sending=True)
    assert (run_step(scheduler).moved_pages, old.pages, young.num_computed_tokens) == ({3: 0}, [2, 0], 0)
    assert chunks(run_step(scheduler)) == [(20, 1, True)]


def test_with_no_pipeline_to_copy_them_a_smaller_pool_preempts_those_with_pages_beyond_it():
    scheduler = scheduler_of()
    low, high = add(scheduler, 20), add(scheduler, 20)
    run_step(scheduler)
    scheduler.configure(Sizing(context=48, pages=3, step_tokens=64), 1)
    assert (low.num_computed_tokens, high.num_computed_tokens, scheduler.pages.num_free) == (20, 0, 1)


def test_values_that_are_not_finite_fail_only_their_own_sequence():
    scheduler = scheduler_of()
    broken, sound = add(scheduler, 3), add(scheduler, 3)
    result = StepResult(id=scheduler.next_step().id, samples=[Sample(error="shard b"), Sample(token=7)])
    (first, error), (_, (token,)) = scheduler.complete(result)
    assert (first, error.reason, str(error), token.id) == (broken, "NotFinite", "shard b", 7)
    assert scheduler.running == [sound]


def test_a_sequence_whose_step_fails_twice_is_given_up():
    scheduler = scheduler_of()
    add(scheduler, 3)
    outcomes = []
    for _ in range(2):
        outcomes.append(scheduler.fail_step(StepResult(id=scheduler.next_step().id, error="no")))
        scheduler.abort_in_flight()
    assert [[error.reason for _, error in one] for one in outcomes] == [[], ["StepFailed"]]


def test_every_page_is_free_or_has_one_owner_and_every_sequence_ends():
    for seed in range(40):
        choices = random.Random(seed)
        scheduler = scheduler_of(
            pages=6, stages=choices.randint(1, 3), step_tokens=choices.choice([1, 7, 64])
        )
        sequences = [add(scheduler, choices.randint(1, 48), choices.randint(1, 48)) for _ in range(6)]
        in_flight = deque()
        while not all(sequence.done for sequence in sequences):
            in_flight.extend(iter(scheduler.next_step, None))
            scheduler.complete(result_of(in_flight.popleft()))
            if choices.random() < 0.01:
                scheduler.remove(choices.choice(sequences))
            if choices.random() < 0.01:
                in_flight.clear()
                scheduler.abort_in_flight()
            owned = [page for sequence in sequences for page in sequence.pages]
            assert len(owned) == len(set(owned)) == 6 - scheduler.pages.num_free, seed
        assert scheduler.pages.num_free == 6


@pytest.mark.parametrize(("context", "position"), [(200, 0), (90, 5)])
def test_kv_is_recomputed_only_when_the_context_passes_the_limit_of_the_short_rope_factors(context, position):
    scheduler = Scheduler({STOP}, short_context=100)
    scheduler.configure(Sizing(context=100, pages=20, step_tokens=64), 1)
    add(scheduler, 5)
    assert run_step(scheduler).context == 100
    scheduler.configure(Sizing(context=context, pages=20, step_tokens=64), 1)
    step = run_step(scheduler)
    assert (step.context, step.chunks[0].position) == (context, position)


def test_while_others_are_held_one_that_has_begun_is_admitted_past_them():
    scheduler = scheduler_of()
    scheduler.admitting = False
    held, continued = add(scheduler, 5), add(scheduler, 7)
    continued.begun = True
    assert chunks(run_step(scheduler)) == [(0, 7, True)]
    assert list(scheduler.waiting) == [held]


@pytest.mark.parametrize("limits,most", [((2, None), 2), ((None, 45), 3), ((None, 5), 1), ((None, None), 5)])
def test_a_batch_keeps_within_its_limits_and_all_get_their_turn(limits, most):
    scheduler = scheduler_of()
    scheduler.limit_batch(*limits)
    sequences, sizes = [add(scheduler, 5) for _ in range(5)], []
    while not all(sequence.done for sequence in sequences):
        sizes.append(len(run_step(scheduler).chunks))
    assert max(sizes) == most and sum(sizes) == 5 * 10
