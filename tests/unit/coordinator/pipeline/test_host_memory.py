"""Tests what a change of plan asks of shards that share host memory, or that are of the previous release."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Assignment, LayerRange, Plan, ShardRef, Sizing, shards_in
from layerline.protocol.shard_state import LoadedLayers, Memory
from layerline_coordinator.pipeline.host_memory import shards_to_empty
from layerline_coordinator.pipeline.plan_change import Pipeline


def state(pool, host=None, host_experts=(), *, is_current=True):
    def memory(pool, host=None):
        return Memory(pool=pool, limit=9, free=9, process=0, held=0, host=host)

    return SimpleNamespace(
        memory=memory(pool, host and memory(host)),
        holdings=(LoadedLayers(revision="r", layers=(0,), host_experts=host_experts),),
        sequence_slots=is_current,
        incarnation=pool,
        coordinator="us",
    )


STATES = {
    "gpu": state("card", "pod", (0,)),
    "plain gpu": state("second card", "pod"),
    "cpu": state("pod"),
    "second cpu": state("pod"),
    "elsewhere": state("other pod"),
    "integrated": state("other pod", "other pod"),
    "old": state("old pod", is_current=False),
    "silent": None,
}


def plan_on(name, host_experts=(), **sizes):
    idle = {other: Assignment.idle(ShardRef(name=other, address=other)) for other in STATES}
    stage = idle[name].model_copy(update={"layers": LayerRange(start=0, end=2), "host_experts": host_experts})
    model = ModelLocation(name="model", content="bytes", url="file:///model.gguf", size=1)
    sizing = Sizing(context=64, pages=4, step_tokens=16, **sizes)
    return Plan(model=model, sizing=sizing, assignments=tuple((idle | {name: stage}).values()))


def state_of(shard):
    return STATES[shard.name]


@pytest.mark.parametrize(
    ("stage", "on_host", "serving", "emptied"),
    [
        ("gpu", (1,), None, ["cpu", "second cpu"]),
        ("gpu", (1,), "cpu", ["second cpu"]),
        ("gpu", (), None, []),
        ("cpu", (), None, ["gpu"]),
        ("elsewhere", (), None, ["integrated"]),
        ("integrated", (), None, ["elsewhere"]),
        ("old", (), None, []),
    ],
)
def test_only_idle_shards_in_the_way_of_a_stage_are_emptied(stage, on_host, serving, emptied):
    found = shards_to_empty(plan_on(stage, on_host), serving and plan_on(serving), state_of)
    assert [shard.name for shard in found] == emptied


@pytest.fixture
def pipeline():
    """A pipeline that does not serve, and whose shards note their requests and refuse to load."""
    monitor, links = MagicMock(state_of=state_of, refresh=AsyncMock()), {name: AsyncMock() for name in STATES}
    monitor.states_of = lambda stages: list(map(state_of, shards_in(stages)))
    monitor.silent, monitor.holders = lambda _: [], lambda *_: []
    monitor.__getitem__.side_effect = lambda shard: SimpleNamespace(link=links[shard.name])
    for link in links.values():
        link.load.side_effect = LayerlineError("OutOfMemory", "it has no room")
    return Pipeline("us", MagicMock(serving=False), monitor, lambda _: None), links


async def test_the_pods_cpu_worker_is_emptied_before_its_gpu_loads_host_experts(pipeline):
    pipeline, links = pipeline
    with pytest.raises(LayerlineError, match="no room"):
        await pipeline.change_to(plan_on("gpu", (1,)), 1, overlap=False)
    assert links["cpu"].release.await_args.args[0].keep == ()
    assert not links["elsewhere"].release.called
    assert links["gpu"].release.await_args.args[0].host_experts == (1,)


async def test_an_idle_worker_that_has_just_frozen_is_not_waited_for(pipeline, monkeypatch):
    pipeline, links = pipeline

    async def refresh(assignments):
        if "cpu" in (shard.name for shard in shards_in(assignments)):
            monkeypatch.setitem(STATES, "cpu", None)

    pipeline._monitor.refresh = refresh
    with pytest.raises(LayerlineError, match="no room"):
        await pipeline.change_to(plan_on("gpu", (1,)), 1, overlap=False)
    assert links["second cpu"].release.called and not links["cpu"].release.called


@pytest.mark.parametrize(
    "plan", [plan_on("old", (1,)), plan_on("old", step_rows=128)], ids=["experts", "rows"]
)
async def test_a_shard_of_the_previous_release_gets_no_plan_that_it_would_misread(pipeline, plan):
    pipeline, links = pipeline
    with pytest.raises(LayerlineError, match="too old"):
        await pipeline.change_to(plan, 1, overlap=False)
    assert not links["old"].method_calls
