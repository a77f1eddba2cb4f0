"""The scheduler alone, under random requests, cancellations, resizes of the KV pool and lost steps."""

import random

import pytest

from simulation.repetitions import seed_batches
from simulation.scheduler_harness import SHARD_KINDS, TEXT, SchedulerHarness


@pytest.mark.parametrize("seeds", seed_batches(num_quick=25))
def test_every_output_is_right_and_every_page_comes_back_whatever_happens(seeds):
    num_moves = num_cached_tokens = num_accepted_tokens = num_tokens_ahead = 0
    for seed in seeds:
        rng = random.Random(seed)
        harness = SchedulerHarness(
            rng.randint(7, 30),
            rng.randint(1, 3),
            rng.choice([3, 20, 64]),
            seed % 2,
            shards=SHARD_KINDS[seed % 3],
        )
        scheduler = harness.scheduler
        for _ in range(80):
            event = rng.random()
            if event < 0.15:
                ending = rng.choices(range(1, 4), k=rng.randint(1, 20))
                harness.add(
                    TEXT[: rng.randint(0, 50)] + ending,
                    rng.randint(1, 40),
                    rng.randrange(4),
                    len(ending) % 4 == 0,
                )
            elif event < 0.17 and scheduler.running:
                scheduler.remove(rng.choice(scheduler.running))
            elif event < 0.22:
                harness.resize(rng.randint(7, 30))
                num_moves += any(step.moved_pages for step in harness.in_flight)
            elif event < 0.26:
                # The pipeline breaks. Some steps have run, but their results never come.
                harness.lose_steps(rng.randint(0, 3), rng.randrange(2) if rng.random() < 0.5 else None)
            elif harness.in_flight:
                harness.complete_step()
            harness.send()
        harness.finish()
        assert scheduler.pages.num_free == scheduler.pages.size, seed
        num_cached_tokens += scheduler.cached_tokens
        num_accepted_tokens += scheduler.accepted_tokens
        num_tokens_ahead += harness.slots.num_tokens_ahead
    # These show that the seeds have put compaction, the cache, speculation and scheduling ahead to work.
    assert min(num_moves, num_cached_tokens, num_accepted_tokens, num_tokens_ahead) >= len(seeds) // 5
