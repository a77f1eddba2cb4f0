"""Runs experts from host memory under a real coordinator, with a CPU standing in for the card."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from layerline.protocol.directive import Directive, EngineOptions
from layerline.protocol.plan import MAX_STEP_ROWS
from layerline_shard.backends.cpu.backend import NativeBackend
from layerline_shard.backends.cuda.graph_capture import Graph
from layerline_shard.device import probe as probing
from layerline_shard.model.expert_placement import ExpertPlacement
from layerline_shard.server.grpc_service import ShardServer
from support import interpreter, ops
from support.family_runs import REQUESTS, Family, WatchedPipeline, complete, until
from support.host_experts import (
    VARIANTS,
    layers_with_experts,
    offloading,
    reported_on_host,
    write_expert_model,
)
from support.pipelines import coordinating, generate, plan_for, switch, unfinished
from support.runtime import architecture_of, served_file
from support.tiny_families import tiny_gguf


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_expert_model(tmp_path_factory.mktemp("experts") / "experts.gguf")
    with served_file(path) as location:
        yield Family(path, location)


@contextlib.contextmanager
def watched_shard(monkeypatch, backend="native"):
    """Yields a shard in this process, with what its host's CPU has been asked to do."""
    monkeypatch.setattr(probing, "measure_speeds", lambda *_: (1e10, 1e10))
    probe = probing.Probe(ops.DEVICES[-1] if backend == "triton" else "cpu", backend=backend)
    shard, add_experts = (
        SimpleNamespace(card=probe.backend, host_rows=[], threads=[]),
        NativeBackend.add_experts,
    )

    def watched(self, residual, *arguments):
        if self is not probe.backend:
            shard.host_rows.append(len(residual))
            shard.threads.append(self.runner._threads)
        add_experts(self, residual, *arguments)

    monkeypatch.setattr(NativeBackend, "add_experts", watched)
    with contextlib.closing(ShardServer(probe, "127.0.0.1", 0)) as server:
        shard.address, shard.fence = f"127.0.0.1:{server.port}", server.worker._fence
        yield shard


async def redirect(coordinator, shard, plan):
    """Asks for another live move, and waits until the shard knows that its load is called off."""
    epoch = shard.fence.epoch
    await coordinator.apply(Directive(plan=plan, overlap=True))
    await until(lambda: shard.fence.epoch > epoch)


def forbid_experts_on_the_card(monkeypatch, card):
    load_matrix = card.load_matrix

    def checked(info, *arguments):
        assert "_exps" not in info.name
        return load_matrix(info, *arguments)

    monkeypatch.setattr(card, "load_matrix", checked)


async def check_move(pipeline, plan, **options):
    """Changes the plan in mid-stream, which must recompute nothing."""
    running = pipeline.check(REQUESTS, None)
    with unfinished(pipeline.coordinator, tokens=12):
        await until(lambda: all(pipeline.streams))
        await switch(pipeline.coordinator, plan, **options)
    await running
    assert pipeline.counted("recomputed_tokens") == 0
    assert await reported_on_host(pipeline.coordinator) == [i for s in plan.stages for i in s.host_experts]


async def test_host_experts_survive_moves_and_a_kill(model, forked_shards, fork):
    (a, b, _), doomed = forked_shards, fork()
    async with coordinating(model.plan([a])) as coordinator:
        pipeline = WatchedPipeline(coordinator, {r: await complete(coordinator, r) for r in REQUESTS})
        await check_move(pipeline, offloading(model.plan([a]), [0, 1]), overlap=True)
        await check_move(pipeline, offloading(model.plan([a]), [1, 2, 3]), overlap=False)
        standby = offloading(model.plan([a, b]), [0, 2])
        three = offloading(model.plan([a, doomed.address, b]), [1, 2, 3])
        await check_move(pipeline, three, overlap=True, standbys=(standby,))
        assert pipeline.counted("copied_pages") > 0

        def kill_under_a_step():
            if sum(map(len, pipeline.streams)) > 20:
                pipeline.on_step = lambda: None
                doomed.kill()

        pipeline.on_step = kill_under_a_step
        await pipeline.check(REQUESTS, "kill")
        assert pipeline.counted("recomputed_tokens") > 0
        assert await reported_on_host(coordinator) == [0, 2]


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=[pytest.mark.long] * (name != "kimi-k3")) for name in VARIANTS],
    indirect=True,
)
async def test_every_kind_of_expert_gives_the_same_bits_from_host_memory(family, monkeypatch):
    layers, requests = layers_with_experts(family.architecture), [r._replace(count=6) for r in REQUESTS]
    with watched_shard(monkeypatch) as shard:
        plan = family.plan([shard.address], mtp=False)
        async with coordinating(plan) as coordinator:
            pipeline = WatchedPipeline(coordinator, {r: await complete(coordinator, r) for r in requests})
            assert not shard.host_rows
            forbid_experts_on_the_card(monkeypatch, shard.card)
            monkeypatch.setattr(shard.card, "add_experts", None)
            await switch(coordinator, offloading(plan, layers))
            await pipeline.check(requests, None)
            assert len(shard.host_rows) >= 6 * len(layers)


@pytest.mark.parametrize("instead", [[], [3]], ids=["back", "elsewhere"])
async def test_a_move_that_is_called_off_puts_the_experts_back(model, monkeypatch, instead):
    moved, go_on, move, on_host = threading.Event(), threading.Event(), ExpertPlacement.move, []

    def slowly(placement, *arguments):
        move(placement, *arguments)
        on_host.append(placement.on_host)
        moved.set()
        go_on.wait(60)

    monkeypatch.setattr(ExpertPlacement, "move", slowly)
    with watched_shard(monkeypatch) as shard:
        plan, request = model.plan([shard.address]), REQUESTS[1]._replace(count=6)
        async with coordinating(plan) as coordinator:
            expected = await complete(coordinator, request)
            await coordinator.apply(Directive(plan=offloading(plan, range(4)), overlap=True))
            await until(moved.is_set)
            assert await complete(coordinator, request) == expected  # The old plan serves meanwhile.
            assert await reported_on_host(coordinator) == [0]
            await redirect(coordinator, shard, offloading(plan, instead))
            go_on.set()
            await until(lambda: coordinator.served.supervisor.settled)
            assert await complete(coordinator, request) == expected
            assert await reported_on_host(coordinator) == instead
            assert coordinator.describe().counters.recoveries == 0
    # The planner has found room for the serving plan beside either of the others, but not beside both.
    assert on_host == [[0], [], *[instead] * bool(instead)]


async def test_a_new_stage_keeps_no_experts_for_a_move_that_was_called_off(model, forked_shards, monkeypatch):
    loaded, go_on, load, on_host = threading.Event(), threading.Event(), ExpertPlacement._load, []

    def slowly(placement, index, *arguments):
        on_host.append((index, placement.on_host))
        if index == 3:
            loaded.set()
            go_on.wait(60)
        return load(placement, index, *arguments)

    monkeypatch.setattr(ExpertPlacement, "_load", slowly)
    with watched_shard(monkeypatch) as shard:
        async with coordinating(model.plan([forked_shards[0]])) as coordinator:
            plan = model.plan([shard.address])
            await coordinator.apply(Directive(plan=offloading(plan, [0]), overlap=True))
            await until(loaded.is_set)
            await redirect(coordinator, shard, offloading(plan, [1]))
            go_on.set()
            await until(lambda: coordinator.served.supervisor.settled)
            assert await reported_on_host(coordinator) == [1]
    assert [held for index, held in on_host if index == 1] == [[0], []]


async def test_the_hosts_threads_follow_the_plan_and_the_limits(model, monkeypatch):
    with watched_shard(monkeypatch) as shard:
        plan = offloading(model.plan([shard.address]), [0], threads=3)
        async with coordinating(plan, shortcuts=EngineOptions(decode_threads=2)) as coordinator:
            await generate(coordinator, [3, 4, 5], 3)
    assert (shard.host_rows, shard.threads) == ([3, 1, 1], [3, 2, 2])


async def test_a_step_longer_than_the_pinned_rows_gives_the_same_bits(model, monkeypatch):
    prompt = [3 + i % 200 for i in range(MAX_STEP_ROWS + 50)]
    monkeypatch.setattr("layerline_shard.model.expert_offload._MAX_CPU_ROWS", 200)
    with watched_shard(monkeypatch) as shard:
        plan = plan_for(model.location, [shard.address], [0, 4], context=512, step_tokens=512)
        async with coordinating(plan) as coordinator:
            expected = await generate(coordinator, prompt, 3)
            await switch(coordinator, offloading(plan, [1]))
            await generate(coordinator, [3], 2)  # This pass keeps the smaller rows.
            shard.host_rows.clear()
            assert await generate(coordinator, prompt, 3) == expected
    assert shard.host_rows == [200, len(prompt) - 200, 1, 1]


@pytest.mark.parametrize(
    "name", ["one layer", *(pytest.param(name, marks=pytest.mark.long) for name in ("qwen35moe", "gpt-oss"))]
)
async def test_triton_replays_segments_around_the_host_and_keeps_its_bits(name, tmp_path, monkeypatch):
    interpreter.hasten()
    path = write_expert_model(tmp_path / "m.gguf", layers=1) if name == "one layer" else tiny_gguf(name)
    architecture, prompts = architecture_of(path), [[3, 4, 5], [6], [7]]
    layers, cuts, replayed_rows, replay = layers_with_experts(architecture), [], [], Graph.replay

    def watched_replay(graph, rows):
        cuts.append(len(graph.host_work))
        replayed_rows.append(rows)
        replay(graph, rows)

    def logits(answers):
        return np.frombuffer(b"".join(row for answer in answers for _, row in answer), np.float32)

    monkeypatch.setattr(Graph, "replay", watched_replay)
    with watched_shard(monkeypatch, "triton") as shard, served_file(path) as location:
        forbid_experts_on_the_card(monkeypatch, shard.card)
        plan = offloading(plan_for(location, [shard.address], [0, architecture.layers]), layers)
        async with coordinating(plan) as coordinator:
            alone = [await generate(coordinator, prompt, 2) for prompt in prompts]
            shard.host_rows.clear()
            batched = await asyncio.gather(*(generate(coordinator, prompt, 3) for prompt in prompts))
            # Three rows are padded to four, but the CPU gets no row twice. The last layer skips two.
            assert 3 in replayed_rows and sum(shard.host_rows) <= 11 * len(layers) - 2
            short = plan.sizing.model_copy(update={"step_tokens": 2})
            await switch(coordinator, plan.model_copy(update={"sizing": short}))
            chunked = [await generate(coordinator, prompts[0], 2)]
    shared = sum(bool(architecture.blocks[layer].dense) for layer in layers)
    assert max(cuts) == len(layers) + shared

    with watched_shard(monkeypatch) as shard, served_file(path) as location:
        async with coordinating(plan_for(location, [shard.address], [0, architecture.layers])) as coordinator:
            native = logits([await generate(coordinator, prompt, 1) for prompt in prompts])
    assert np.std(logits(answer[:1] for answer in alone) - native) < 0.03 * np.std(native)
    assert np.array_equal(logits(answer[:2] for answer in batched), logits(alone))
    assert np.array_equal(logits(chunked), logits(alone[:1]))
