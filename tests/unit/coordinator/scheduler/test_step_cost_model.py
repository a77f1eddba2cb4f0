"""Checks what the cost model learns from timings, and the sizes of step that it derives."""

import pytest

from layerline_coordinator.scheduler.step_cost_model import StepCostModel


def measured(stages, overhead, token_seconds=0.005, transit=0.0):
    costs = StepCostModel(stages)
    for tokens in [1, 128] * 30:
        seconds = (overhead + tokens) * token_seconds
        costs.record(tokens, [seconds] * stages, stages * seconds + transit)
    return costs


def test_it_learns_the_cost_of_a_stage_and_of_a_trip():
    costs = measured(2, overhead=10, transit=0.02)
    assert costs.stage.seconds(40) == pytest.approx(0.25)
    assert costs.trip.seconds(40) == pytest.approx(0.52)


def test_a_step_that_was_held_up_hardly_counts():
    costs = measured(2, overhead=10)
    costs.record(1, [30.0, 0.055], 90.0)
    assert costs.trip.seconds(1) < 1.5 * 0.11


@pytest.mark.parametrize(("stages", "transit", "groups"), [(1, 0, 1), (2, 0, 2), (4, 0, 4), (2, 0.05, 3)])
def test_decoding_is_divided_so_that_every_stage_has_work(stages, transit, groups):
    assert measured(stages, overhead=6, transit=transit).groups(24) == groups


def test_a_slow_link_gets_more_chunks_in_flight():
    assert [measured(2, 6, transit=transit).steps_in_flight(32) for transit in (0, 0.15)] == [2, 3]


@pytest.mark.parametrize(("stages", "overhead", "prompt"), [(2, 6, 512), (4, 6, 4096), (2, 200, 512)])
def test_a_prompt_is_through_nearly_as_soon_as_with_the_best_chunk(stages, overhead, prompt):
    def seconds(chunk):
        ends = [0] * stages
        for start in range(0, prompt, chunk):
            arrival = 0
            for stage in range(stages):
                arrival = ends[stage] = max(arrival, ends[stage]) + overhead + min(chunk, prompt - start)
        return ends[-1]

    assert seconds(measured(stages, overhead).chunk(prompt, 256)) < 1.03 * min(map(seconds, range(1, 257)))


def test_beside_decoding_a_chunk_is_small_unless_the_stages_are_fast():
    slow, fast = measured(1, 6), measured(1, 6, token_seconds=1e-4)
    assert (slow.chunk(4096, 256), slow.chunk(4096, 256, 8), fast.chunk(4096, 256, 8)) == (256, 32, 256)


def test_a_gpu_decodes_in_as_few_steps_as_its_rows_allow_and_prefills_thousands_of_tokens():
    one, two = (measured(stages, overhead=60, token_seconds=5e-5, transit=3e-4) for stages in (1, 2))
    assert [one.groups(256, 256), one.groups(257, 256), one.groups(256, 64), two.groups(256, 256)] == [
        1,
        2,
        3,
        2,
    ]
    assert (one.chunk(32768, 4096), one.chunk(32768, 4096, 256)) == (4096, 2000)
