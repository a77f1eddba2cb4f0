"""Every invariant holds under seeded schedules of faults. `repetitions.seed_batches` chooses the seeds."""

import pytest

from simulation.repetitions import seed_batches
from simulation.schedules import run_faults, run_rollout


@pytest.mark.parametrize("seeds", seed_batches(num_quick=6))
def test_faults_on_one_replica(seeds):
    for seed in seeds:
        run_faults(seed)


@pytest.mark.parametrize("seeds", seed_batches(num_quick=3, share=0.5))
def test_faults_and_edits_during_a_model_upgrade(seeds):
    for seed in seeds:
        run_faults(seed, upgrading=True)


@pytest.mark.parametrize("seeds", seed_batches(num_quick=2, share=0.5))
def test_faults_under_tensor_parallelism(seeds):
    for seed in seeds:
        run_faults(seed, upgrading=seed % 3 == 0, ranks=3 if seed % 5 == 0 else 2)


@pytest.mark.parametrize("seeds", seed_batches(num_quick=4, share=0.5))
def test_faults_and_edits_during_a_rollout_across_replicas(seeds):
    for seed in seeds:
        run_rollout(seed)


def test_a_seed_that_upgrades_a_coordinator_right_after_a_hand_over():
    run_faults(47, upgrading=True)


def test_a_seed_whose_queue_outlasts_the_deadline_for_the_check():
    run_faults(446, upgrading=True)


def test_a_seed_whose_new_replica_starts_on_a_model_that_kills_its_shard():
    run_rollout(323)


def test_a_seed_whose_stable_model_has_a_restarted_coordinator_and_a_flapping_shard():
    run_faults(126, upgrading=True)


def test_a_seed_that_loses_a_rank_of_the_only_stage_during_an_upgrade():
    run_faults(297, upgrading=True, ranks=2)


@pytest.mark.long
def test_a_seed_always_gives_the_same_run():
    assert run_rollout(2) == run_rollout(2)
