"""The scheduler alone, under random requests, cancellations, resizes of the KV pool and lost steps."""

import random

import pytest

from simulation.fakes.forward_pass import run_step
from simulation.repetitions import seed_batches
from simulation.scheduler_harness import LAYERS, TEXT, VERSION, SchedulerHarness


@pytest.mark.parametrize("seeds", seed_batches(num_quick=25))
def test_every_output_is_right_and_every_page_comes_back_whatever_happens(seeds):
    num_moves = num_cached_tokens = num_accepted_tokens = 0
    for seed in seeds:
        rng = random.Random(seed)
        harness = SchedulerHarness(rng.randint(7, 30), rng.randint(1, 3), rng.choice([3, 20, 64]), seed % 2)
        scheduler = harness.scheduler
        for _ in range(80):
            event = rng.random()
            if event < 0.15:
                ending = rng.choices(range(1, 4), k=rng.randint(1, 20))
                harness.add(TEXT[: rng.randint(0, 50)] + ending, rng.randint(1, 40), rng.randrange(4))
            elif event < 0.17 and scheduler.running:
                scheduler.remove(rng.choice(scheduler.running))
            elif event < 0.22:
                harness.resize(rng.randint(7, 30))
                num_moves += any(step.moved_pages for step in harness.in_flight)
            elif event < 0.26:
                # The pipeline breaks. Some steps have run, but their results never come.
                for step in list(harness.in_flight)[: rng.randint(0, 3)]:
                    run_step(step, range(LAYERS), VERSION, harness.kv, 1000, 0.01)
                harness.in_flight.clear()
                scheduler.abort_in_flight()
                if rng.random() < 0.5:
                    lost = rng.randrange(LAYERS)
                    harness.kv[lost].clear()
                    scheduler.lose_layers(lost + 1)
            elif harness.in_flight:
                harness.complete_step()
            harness.send()
        harness.finish()
        assert scheduler.pages.num_free == scheduler.pages.size, seed
        num_cached_tokens += scheduler.cached_tokens
        num_accepted_tokens += scheduler.accepted_tokens
    # These show that the seeds have put the compaction of pages, the cache and speculation to work.
    assert min(num_moves, num_cached_tokens, num_accepted_tokens) >= len(seeds) // 5
