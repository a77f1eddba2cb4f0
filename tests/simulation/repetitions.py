"""Chooses which repetitions of a test run by default, and which only with the marker `long`."""

import os

import pytest

_BATCH_SIZE = 50


def long_except(cases, quick):
    """Returns the cases as parameters of a test, with the marker `long` on each that is not in `quick`."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=() if case in quick else pytest.mark.long
        )
        for case in cases
    ]


def seed_batches(num_quick, share=1.0):
    """Returns ranges of seeds as parameters of a test. The first `num_quick` seeds run by default.

    `LAYERLINE_SIMULATIONS` (100) times `share` is the number of seeds in all. If it is set, none is marked
    `long`. `LAYERLINE_SIMULATION_SEED` picks a single seed.
    """
    if seed := os.environ.get("LAYERLINE_SIMULATION_SEED"):
        return [_batch(range(int(seed), int(seed) + 1))]
    wanted = os.environ.get("LAYERLINE_SIMULATIONS")
    seeds = range(max(num_quick, int(share * int(wanted or 100))))
    further = [seeds[start : start + _BATCH_SIZE] for start in seeds[num_quick::_BATCH_SIZE]]
    return [
        _batch(seeds[:num_quick]),
        *(_batch(batch, () if wanted else pytest.mark.long) for batch in further),
    ]


def _batch(seeds, marks=()):
    return pytest.param(seeds, id=f"{seeds[0]}-{seeds[-1]}", marks=marks)
