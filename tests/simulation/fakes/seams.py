"""Puts the fakes in the place of the product's clients, threads and clocks for the length of a simulation."""

import asyncio
import random
import sys
import time
from contextlib import contextmanager
from functools import cache

import pytest

from layerline.control.loop import ControlLoop
from layerline.control.planning_thread import in_place, in_thread
from layerline.planner import cache_pools
from layerline.rpc.clients import CoordinatorClient, ShardClient
from layerline_coordinator.pipeline.shard_link import GrpcShardLink
from layerline_coordinator.serving.model import open_model
from layerline_coordinator.serving.upgrade.generation_check import run_check
from layerline_operator.children.source_pods import ask_source
from simulation.fakes import coordinator, source
from simulation.fakes.operator import ReportingControlLoop
from simulation.fakes.process import create_owned_task
from simulation.fakes.rpc_clients import FakeCoordinatorClient, FakeShardClient

_FAKES = {
    ShardClient: FakeShardClient,
    GrpcShardLink: FakeShardClient,
    CoordinatorClient: FakeCoordinatorClient,
    ask_source: source.ask_source,
    open_model: source.open_model,
    run_check: coordinator.run_check,
    in_thread: in_place,
    ControlLoop: ReportingControlLoop,
}


@contextmanager
def faked(seed):
    """Everything of the operator and the coordinator that is not replaced here is the product's own code."""
    loop, random_state = asyncio.get_running_loop(), random.getstate()
    loop.set_task_factory(create_owned_task)
    random.seed(seed)  # The operator draws the names of pods from it.
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(time, "monotonic", loop.time)
            # A real model's spare window pages would cover a fake one's whole pool, which then has no other.
            patch.setattr(cache_pools, "_AMPLE_WINDOW_TOKENS", 16)
            for module, name, fake in _uses():
                patch.setattr(module, name, fake)
            yield
    finally:
        random.setstate(random_state)


@cache
def _uses():
    """Finds every module that has imported a name of `_FAKES`, so that a new caller cannot be missed."""
    return [
        (module, real.__name__, fake)
        for name, module in list(sys.modules.items())
        if name.startswith(("layerline_operator.", "layerline_coordinator."))
        for real, fake in _FAKES.items()
        if vars(module).get(real.__name__) is real
    ]
