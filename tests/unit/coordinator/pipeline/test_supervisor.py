"""Checks the states that a supervisor takes its pipeline through, and the phase that it reports for each."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from layerline.errors import UNREACHABLE, LayerlineError, Problem
from layerline.protocol.directive import Directive
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Assignment, LayerRange, Plan, ShardRef, Sizing
from layerline.protocol.proto.layerline_pb2 import StepResult
from layerline.protocol.shard_state import Memory
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.engine.grammar_masks import StructuredOutputManager
from layerline_coordinator.pipeline.epoch_issuer import EpochIssuer
from layerline_coordinator.pipeline.state import PipelineState
from layerline_coordinator.pipeline.supervisor import Supervisor
from layerline_coordinator.scheduler.scheduler import Scheduler
from support.virtual_time import in_virtual_time

SUSPENDED, LOADING, SERVING = PipelineState.SUSPENDED, PipelineState.LOADING, PipelineState.SERVING
SWITCHING, RECOVERING, IDLE = PipelineState.SWITCHING, PipelineState.RECOVERING, PipelineState.IDLE
UPGRADING = Problem(reason="Upgrading", message="the model is being swapped")


class Link:
    """Stands in for a shard that takes a second to load or to activate, and may refuse to activate."""

    def __init__(self, name):
        self.name, self.alive, self.refuses = name, True, False

    async def describe(self, caller, timeout):
        if not self.alive:
            raise LayerlineError(UNREACHABLE, "it is gone")
        return SimpleNamespace(
            incarnation=self.name,
            coordinator=caller.coordinator,
            epoch=0,
            phase="Standby",
            holdings=(),
            memory=Memory(pool=self.name, limit=1, free=1, process=0, held=0),
            stopping=False,
        )

    async def load(self, request):
        await asyncio.sleep(1)

    async def activate(self, request):
        await asyncio.sleep(1)
        if self.refuses:
            raise LayerlineError("OutOfMemory", "it has no room")

    async def attach(self, epoch, on_result, on_break):
        def send(step):
            asyncio.get_running_loop().call_soon(on_result, StepResult(id=step.id))

        return SimpleNamespace(greeting=StepResult(), send=send, close=lambda: None)

    async def release(self, request):
        pass

    async def close(self):
        pass


def plan_on(name):
    stage = Assignment(
        ranks=(ShardRef(name=name, address=name),), threads=1, layers=LayerRange(start=0, end=2), memory=None
    )
    model = ModelLocation(name="model", content="bytes", url="file:///model.gguf", size=1)
    return Plan(model=model, sizing=Sizing(context=64, pages=4, step_tokens=16), assignments=(stage,))


@asynccontextmanager
async def supervising(*, serving=True):
    """Yields a supervisor whose plan is on shard a and whose standby plan is on shard b, and both links."""
    links = {name: Link(name) for name in "ab"}
    engine = Engine(Scheduler({99}), 300, StructuredOutputManager(None))
    directive = Directive(plan=plan_on("a"), standbys=(plan_on("b"),))
    supervisor = Supervisor(directive, engine, EpochIssuer(), links.__getitem__)
    try:
        if serving:
            supervisor.resume()
            assert (await states_of(supervisor))[-1] == (SERVING, "Serving")
        yield supervisor, links
    finally:
        await supervisor.close()


async def states_of(supervisor):
    """Returns each state and phase that the supervisor is seen in during the next ten seconds."""
    seen = {}
    for _ in range(40):
        seen[supervisor.state, supervisor.describe().phase] = None
        await asyncio.sleep(0.25)
    return list(seen)


@in_virtual_time
async def test_it_stays_suspended_until_it_is_resumed_and_then_loads():
    async with supervising(serving=False) as (supervisor, _):
        assert await states_of(supervisor) == [(SUSPENDED, "Idle")]
        supervisor.resume()
        assert await states_of(supervisor) == [(LOADING, "Idle"), (SERVING, "Serving")]


@pytest.mark.parametrize(("overlap", "phase"), [(True, "Serving"), (False, "Interrupted")])
@in_virtual_time
async def test_a_switch_counts_as_an_outage_only_if_the_plans_cannot_overlap(overlap, phase):
    async with supervising() as (supervisor, _):
        supervisor.apply(Directive(plan=plan_on("b"), overlap=overlap))
        assert await states_of(supervisor) == [(SERVING, "Serving"), (SWITCHING, phase)]
        assert supervisor.runs(plan_on("b"))


@in_virtual_time
async def test_a_switch_that_fails_becomes_a_recovery_and_gives_its_reason():
    async with supervising() as (supervisor, links):
        links["b"].refuses = True
        supervisor.apply(Directive(plan=plan_on("b"), overlap=True))
        assert (await states_of(supervisor))[1:] == [(SWITCHING, "Serving"), (RECOVERING, "Interrupted")]
        assert supervisor.engine.outage.reason == "OutOfMemory"


@in_virtual_time
async def test_a_lost_shard_is_recovered_from_on_the_standby_plan():
    async with supervising() as (supervisor, links):
        links["a"].alive = False
        assert await states_of(supervisor) == [(SERVING, "Serving"), (RECOVERING, "Interrupted")]
        assert supervisor.runs(plan_on("b"))


@in_virtual_time
async def test_a_pipeline_that_has_served_recovers_after_a_suspension():
    async with supervising() as (supervisor, _):
        supervisor.suspend(UPGRADING)
        assert await states_of(supervisor) == [(SUSPENDED, "Interrupted")]
        supervisor.resume()
        assert await states_of(supervisor) == [(RECOVERING, "Interrupted"), (SERVING, "Serving")]


@in_virtual_time
async def test_an_idle_pipeline_loads_anew_when_it_is_woken():
    async with supervising() as (supervisor, _):
        supervisor.apply(Directive(plan=plan_on("a"), asleep=True))
        assert await states_of(supervisor) == [(SERVING, "Serving"), (IDLE, "Asleep")]
        supervisor.apply(Directive(plan=plan_on("b")))
        assert await states_of(supervisor) == [(IDLE, "Asleep"), (LOADING, "Idle"), (SERVING, "Serving")]


@in_virtual_time
async def test_a_transition_that_is_not_allowed_raises_and_changes_nothing():
    async with supervising() as (supervisor, _):
        with pytest.raises(RuntimeError, match=r"SERVING cannot be followed by PipelineState\.IDLE"):
            supervisor._pipeline.become_idle()
        assert await states_of(supervisor) == [(SERVING, "Serving")]
