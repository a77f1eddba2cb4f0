"""Tests the C++ thread pool against Linux's own accounting of its threads."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from layerline_shard.backends.cpu.backend import NativeBackend

TASKS = Path("/proc/self/task")
TASK_VALUES = 1 << 14  # the values in one task of a soft cap

pytestmark = pytest.mark.skipif(not TASKS.exists(), reason="needs Linux")


def started(threads):
    """Returns a backend with that many threads, and its workers' folders in /proc."""
    ops, before = NativeBackend(), set(TASKS.iterdir())
    ops.use_threads(threads)
    workers = set(TASKS.iterdir()) - before
    assert len(workers) == threads - 1
    return ops, workers


def sleeps(worker):
    """Waits until the worker is asleep, and returns how often it has gone to sleep."""
    deadline, seen = time.monotonic() + 30, None
    while time.monotonic() < deadline:
        status = dict(line.split(":", 1) for line in (worker / "status").read_text().splitlines())
        count = int(status["voluntary_ctxt_switches"]) if "sleeping" in status["State"] else None
        if count is not None and count == seen:
            return count
        seen = count
        time.sleep(0.02)
    pytest.fail("a worker with nothing to do stays awake")


def test_idle_workers_sleep_and_only_those_in_use_are_woken():
    ops, workers = started(4)
    for threads in (4, 2, 1, 3):
        before = {worker: sleeps(worker) for worker in workers}
        ops.use_threads(threads)
        ops.soft_cap(torch.ones(8, TASK_VALUES), 2.0)
        assert sum(sleeps(worker) > count for worker, count in before.items()) == threads - 1


@pytest.mark.parametrize("cores", [1, None])
def test_each_task_runs_once_however_the_threads_are_held_up(cores):
    ops, workers = started(6)
    for worker in workers:
        os.sched_setaffinity(int(worker.name), sorted(os.sched_getaffinity(0))[:cores])
    rng = np.random.default_rng(0)
    for _ in range(300):
        ops.use_threads(int(rng.integers(1, 7)))
        x = torch.full((int(rng.integers(1, 12)), TASK_VALUES), 3.0)
        ops.soft_cap(x, 2.0)
        np.testing.assert_allclose(x[:, 0], 2 * np.tanh(1.5), rtol=1e-5)
        # This is about as long as a worker spins, so that some are caught on their way to sleep.
        time.sleep(rng.choice([0, 1e-4]))
