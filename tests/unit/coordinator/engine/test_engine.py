"""Checks the engine's states and its hold timer, in virtual time and with no shards behind it."""

import asyncio
from collections import deque

import pytest

from layerline.errors import LayerlineError, Problem
from layerline.protocol.plan import Sizing
from layerline.protocol.proto.layerline_pb2 import Generation, Sample, StepResult
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.engine.grammar_masks import StructuredOutputManager
from layerline_coordinator.engine.state import EngineState
from layerline_coordinator.scheduler.scheduler import Scheduler
from support.virtual_time import in_virtual_time

HOLD_SECONDS = 300
LOST = Problem(reason="ShardLost", message="shard a stopped answering")


def new_engine():
    engine = Engine(Scheduler({99}), HOLD_SECONDS, StructuredOutputManager(None))
    engine.configure(Sizing(context=100, pages=10, step_tokens=8), 1)
    return engine


def submit(engine, prompt=3):
    return engine.submit(Generation(tokens=[1] * prompt, max_tokens=5))


def complete(engine, step):
    engine.complete(StepResult(id=step.id, samples=[Sample() for _ in step.chunks], layer_seconds=[0.5]))


async def test_steps_are_sent_only_while_it_is_serving():
    engine, sent = new_engine(), deque()
    submit(engine)
    await asyncio.sleep(0)
    assert (engine.state, engine.outage.reason) == (EngineState.HOLDING, "Loading")

    engine.connect(sent.append, 1)
    assert (engine.state, engine.outage, len(sent)) == (EngineState.SERVING, None, 1)

    engine.pause(True)
    complete(engine, sent.pop())
    assert (engine.state, engine.serving, len(sent)) == (EngineState.PAUSED, True, 0)

    engine.pause(False)
    assert (engine.state, len(sent)) == (EngineState.SERVING, 1)

    engine.disconnect(LOST)
    engine.admit(True)
    assert (engine.state, engine.outage, len(sent)) == (EngineState.HOLDING, LOST, 1)


@pytest.mark.parametrize("paused", [True, False])
async def test_a_pause_or_its_end_does_not_bring_back_a_pipeline_that_was_lost(paused):
    engine = new_engine()
    engine.connect([].append, 1)
    engine.pause(True)
    engine.disconnect(LOST)
    engine.pause(paused)
    assert (engine.state, engine.outage) == (EngineState.HOLDING, LOST)


async def test_a_transition_that_is_not_allowed_raises_and_changes_nothing():
    engine = new_engine()
    engine.connect([].append, 1)
    with pytest.raises(RuntimeError, match=r"SERVING cannot be followed by EngineState\.IDLE"):
        engine.become_idle()
    assert engine.state is EngineState.SERVING


@in_virtual_time
async def test_after_the_hold_time_requests_fail_until_there_is_a_pipeline():
    engine = new_engine()
    await asyncio.sleep(HOLD_SECONDS - 1)
    held = submit(engine)
    engine.disconnect(LOST)  # A new reason does not start a new outage.
    await asyncio.sleep(2)
    with pytest.raises(LayerlineError, match="not been served for 300 s: shard a stopped"):
        held.outputs.raise_any_error()
    with pytest.raises(LayerlineError, match="not been served"):
        submit(engine)
    engine.connect([].append, 1)
    submit(engine)
    assert len(engine.handles) == 1


@in_virtual_time
async def test_while_it_is_idle_the_hold_time_counts_from_each_first_request():
    engine = new_engine()
    engine.become_idle()
    for _ in range(2):
        engine.disconnect(LOST)
        await asyncio.sleep(2 * HOLD_SECONDS)
        submit(engine)
        await asyncio.sleep(HOLD_SECONDS - 1)
        assert len(engine.handles) == 1
        await asyncio.sleep(2)
        assert (engine.state, engine.handles) == (EngineState.IDLE, {})


async def test_a_step_is_timed_if_it_samples_even_token_zero():
    engine, sent = new_engine(), deque()
    engine.submit(Generation(tokens=[1] * 12, max_tokens=1))
    engine.connect(sent.append, 1)
    while sent:
        complete(engine, sent.popleft())
    assert [(timing.samples, timing.seconds_per_layer) for timing in engine.timings()] == [(1, 0.5)]
