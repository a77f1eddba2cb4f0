"""Holds a tiny model of every family to the bits of one undisturbed shard, whatever happens to a request."""

import contextlib

import grpc
import pytest

from layerline.models.registry import ARCHITECTURES
from layerline.protocol.coordinator_state import Successor
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.rpc.channels import listen
from layerline_coordinator.server.control_service import ControlService
from support.deepseek_checkpoints import DEEPSEEK_CASES
from support.family_runs import CONTEXT, REQUESTS, Request, WatchedPipeline, complete, some_tokens, until
from support.pipelines import coordinating, in_tp_groups, switch, unfinished
from support.requirements import long
from support.runtime import architecture_of
from support.sparse_checkpoints import SPARSE_CASES
from support.tiny_families import EVERY_FAMILY, tiny_gguf

LONGEST = REQUESTS[0]
PLAIN = {"step_tokens": 256, "window_pages": 0, "mtp": False}  # whole prompts, and KV for every position
# Between them these have every kind of cache, mixer and connection. The other families repeat those.
VARIED = {"qwen3", "gemma4", "gpt-oss", "deepseek-v3", "qwen35", "nemotron-h-moe", "glm-dsa", "kimi-k3"}
VARIED |= {"qwen4exp", "deepseek41"}
WITH_CACHE_GROUPS = [
    "qwen35",
    "gemma4",
    *long("kimi-linear", "kimi-k3", "nemotron-h-moe", "qwen4exp", *SPARSE_CASES, *DEEPSEEK_CASES),
]


@pytest.fixture
def shards(forked_shards):
    return forked_shards


async def undisturbed(coordinator):
    """Returns the completions of each request alone, and of a next turn and a branch of the longest."""
    expected = {request: await complete(coordinator, request) for request in REQUESTS}
    chat = LONGEST.prompt + tuple(token for token, *_ in expected[LONGEST])
    for request in Request(4, chat + some_tokens(4, 9), 3), Request(5, chat[:68] + some_tokens(5, 9), 3):
        expected[request] = await complete(coordinator, request)
    return expected


async def check_batched_and_chunked(pipeline, family, stages):
    await switch(pipeline.coordinator, family.plan(stages, step_tokens=9))
    await pipeline.check(REQUESTS, None, speculating=lambda _: False)
    assert any(len(step.chunks) > 1 for step in pipeline.steps)
    assert any(chunk.position and chunk.length > 1 for chunk in pipeline.chunks)
    if family.window:
        assert any(
            chunk.window_start or len(chunk.window_pages) < len(chunk.pages) for chunk in pipeline.chunks
        )
        used = {page for chunk in pipeline.chunks for page in chunk.window_pages}
        assert len(used) < len({page for chunk in pipeline.chunks for page in chunk.pages})


async def check_speculation(pipeline, family):
    await pipeline.check(REQUESTS, "speculation", speculating=lambda _: True)
    assert 0 < pipeline.counted("accepted_tokens") < pipeline.counted("guessed_tokens")
    assert any(chunk.position > chunk.state.position > 0 for chunk in pipeline.chunks) == family.recurrent


async def check_prefix_cache(pipeline):
    await pipeline.check([LONGEST], "cache")
    next_turn, branch = list(pipeline.expected)[len(REQUESTS) :]
    await pipeline.check([next_turn], "cache")
    assert pipeline.counted("cached_tokens") > len(LONGEST.prompt)
    assert min(chunk.position for chunk in pipeline.chunks) == pipeline.counted("cached_tokens")
    # Windows and states are not kept for every prefix, so the first branch may only leave them behind.
    await pipeline.check([branch], "cache")
    await pipeline.check([branch, branch], "cache")
    assert pipeline.counted("cached_tokens") == 2 * 64


async def check_preemption(pipeline, family, stages):
    await switch(pipeline.coordinator, family.plan(stages, pages=CONTEXT // PAGE_TOKENS))
    running, sequences = pipeline.check(REQUESTS, "preemption"), pipeline.coordinator.served.engine.handles
    with unfinished(pipeline.coordinator):  # They cannot all reach their last token in this pool.
        await until(lambda: any(sequence.page_generation for sequence in sequences))
    await running
    assert pipeline.counted("recomputed_tokens") > 0
    if family.window or family.recurrent:
        await switch(pipeline.coordinator, family.plan(stages, sequences=1, state_slots=1))
        await pipeline.check(REQUESTS[:2], "the smallest pools")


async def check_move(pipeline, plan, **options):
    running = pipeline.check(REQUESTS, "move")
    with unfinished(pipeline.coordinator, tokens=12):
        await until(lambda: all(pipeline.streams))
        await switch(pipeline.coordinator, plan, overlap=True, **options)
        assert not any(len(stream) == r.count for r, stream in zip(REQUESTS, pipeline.streams, strict=True))
    await running
    assert pipeline.counted("copied_pages") > 0 and pipeline.counted("recomputed_tokens") == 0


async def check_kill(pipeline, victim):
    def kill_under_a_step():
        if sum(map(len, pipeline.streams)) > 20:
            pipeline.on_step = lambda: None
            victim.kill()

    pipeline.on_step = kill_under_a_step
    await pipeline.check(REQUESTS, "kill")
    assert pipeline.counted("recomputed_tokens") > 0
    await until(lambda: pipeline.counted("recoveries") == 1)


def test_every_architecture_has_a_case():
    assert {architecture_of(tiny_gguf(name)).name for name in EVERY_FAMILY} == ARCHITECTURES.keys()


@pytest.mark.parametrize(
    "family", [name if name in VARIED else long(name)[0] for name in EVERY_FAMILY], indirect=True
)
async def test_every_family_gives_the_bits_of_one_undisturbed_shard(family, shards, fork):
    one, two, doomed = shards[:1], shards[:2], fork()
    async with coordinating(family.plan(one, **PLAIN)) as coordinator:
        pipeline = WatchedPipeline(coordinator, await undisturbed(coordinator))
        await check_batched_and_chunked(pipeline, family, one)
        await check_preemption(pipeline, family, two)
        await switch(coordinator, family.plan(two))
        await check_speculation(pipeline, family)
        await check_prefix_cache(pipeline)
        # At the kill, the stage before the victim will have run steps that the one after it never sees.
        three = family.plan([two[1], doomed.address, two[0]])
        await check_move(pipeline, three, standbys=(family.plan(two[::-1]),))
        await check_kill(pipeline, doomed)


@pytest.mark.parametrize("family", ["qwen35", "gemma4"], indirect=True)
async def test_pools_that_shrink_under_a_stream_move_its_pages_and_its_slot(family, shards):
    request = REQUESTS[1]._replace(prompt=LONGEST.prompt)
    async with coordinating(family.plan(shards[:2], sequences=20)) as coordinator:
        pipeline = WatchedPipeline(coordinator, {request: await complete(coordinator, request)})
        for salt in "abcd":  # The prefix cache takes the low numbers.
            await complete(coordinator, request._replace(count=1), salt)
        running = pipeline.check([request], "shrinking")
        with unfinished(coordinator, tokens=12):
            await until(lambda: all(pipeline.streams))
            await switch(coordinator, family.plan(shards[:2], sequences=1, pages=10, state_slots=3))
        await running
        assert any(step.moved_pages for step in pipeline.steps) and not pipeline.counted("recomputed_tokens")
        assert any(step.moved_window_pages for step in pipeline.steps) == bool(family.window)
        assert any(step.moved_state_slots for step in pipeline.steps) == family.recurrent


@contextlib.asynccontextmanager
async def successor(plan):
    """Yields a coordinator that takes hand-overs, and its address."""
    server = grpc.aio.server()
    async with coordinating(plan) as coordinator:
        services.add_CoordinatorServicer_to_server(ControlService(coordinator), server)
        port = listen(server, "127.0.0.1", 0)
        await server.start()
        try:
            yield coordinator, f"127.0.0.1:{port}"
        finally:
            await server.stop(0)


@pytest.mark.parametrize("family", WITH_CACHE_GROUPS, indirect=True)
async def test_a_hand_over_changes_no_bit(family, shards):
    async with coordinating(family.plan(shards[:1])) as first, successor(family.plan(shards[1:3])) as taking:
        second, address = taking
        expected = await undisturbed(first)
        pipeline, continued = WatchedPipeline(first, expected), WatchedPipeline(second, expected)
        running = pipeline.check(REQUESTS, "hand-over", speculating=lambda _: True)
        with unfinished(first, tokens=12):
            await until(lambda: all(pipeline.streams))
            await first.hand_over(Successor(address=address))
        second.served.engine.admit(True)  # The last tokens were held back there too.
        await running
        assert sum(chunk.position == 0 for chunk in continued.chunks) == len(REQUESTS)


@pytest.mark.parametrize("family", WITH_CACHE_GROUPS, indirect=True)
async def test_tensor_parallel_groups_keep_their_bits(family, shards, fork):
    doomed = fork()
    location, (one, mortal) = in_tp_groups(family.location, [*shards, doomed.address])
    async with coordinating(family.plan([one], location=location, **PLAIN)) as group:
        pipeline = WatchedPipeline(group, await undisturbed(group))
        standby = family.plan([one], location=location)
        await switch(group, standby)
        await check_speculation(pipeline, family)
        await check_move(pipeline, family.plan([mortal, one], location=location), standbys=(standby,))
        await check_prefix_cache(pipeline)
        await check_kill(pipeline, doomed)
