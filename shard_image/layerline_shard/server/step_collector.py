"""Collects a GPU's steps on a thread of its own, so that the next step is queued while this one runs."""

import logging
import os
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

import torch

from layerline_shard.backends.device_copies import make_current
from layerline_shard.backends.interface import Backend

log = logging.getLogger(__name__)
# The device has one step to run and one to go on with. More would only hold more pinned memory.
_MAX_STEPS_AHEAD = 2


def overlaps_steps(backend: Backend[Any]) -> bool:
    """Tells whether a collector pays. On a CPU it would only add a hop, but tests may ask for one there."""
    on_gpu = backend.name == "triton" and backend.device.type != "cpu"
    return on_gpu or os.environ.get("LAYERLINE_TEST_OVERLAP") == "1"


class StepCollector:
    """Calls the functions that it is given, in order. Each waits for a step and passes its outcome on.

    The thread wakes while the device is still at work, so the hop adds nothing to a step's latency.
    """

    def __init__(self, device: torch.device) -> None:
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._room: SimpleQueue[None] = SimpleQueue()  # a semaphore, at a tenth of the cost of Python's
        for _ in range(_MAX_STEPS_AHEAD):
            self._room.put(None)
        threading.Thread(target=self._run, args=(device,), name="step collector", daemon=True).start()

    def add(self, job: Callable[[], None]) -> None:
        """Adds a job without blocking. The caller must then call `wait_for_room` once."""
        self._jobs.put(job)

    def wait_for_room(self) -> None:
        """Blocks while too many jobs are left, as when the coordinator is not reading. Hold no lock."""
        self._room.get()

    def close(self) -> None:
        """Lets the thread end after the jobs that it has. No more may be added."""
        self._jobs.put(None)

    def _run(self, device: torch.device) -> None:
        make_current(device)
        while job := self._jobs.get():
            try:
                job()
            except Exception:
                log.exception("a step's outcome could not be sent")
            del job  # It refers to the stage, whose weights a release may be about to free.
            self._room.put(None)
