"""Whatever the split, threads, chunks, batch or disturbance, the logits are those of one quiet shard."""

import asyncio

import numpy as np
import pytest

from layerline.errors import LayerlineError
from layerline.protocol.directive import EngineOptions
from layerline_shard.backends.cpu.backend import NativeBackend
from support import models
from support.pipelines import coordinating, generate, plan_for, switch, unfinished
from support.runtime import all_logits, load_whole, served_file
from support.tiny import write_tiny_model

PROMPTS = [
    np.random.default_rng(i).integers(3, 250, n).tolist() for i, n in enumerate([70, 1, 2, 15, 16, 17, 33, 5])
]


async def all_at_once(coordinator, count):
    return await asyncio.gather(*(generate(coordinator, p, count, seed) for seed, p in enumerate(PROMPTS)))


@pytest.mark.parametrize(
    "file",
    [
        pytest.param(lambda: models.quantized("135M", "Q4_K_M"), id="Q4_K_M"),
        pytest.param(lambda: models.converted("135M", "F16"), id="F16", marks=pytest.mark.long),
    ],
)
async def test_logits_are_bit_identical(shards, file):
    with served_file(file()) as location:
        async with coordinating(plan_for(location, shards, [0, 30])) as coordinator:
            alone = [await generate(coordinator, prompt, 6, seed) for seed, prompt in enumerate(PROMPTS)]
            for cuts, threads, step_tokens in [
                ([0, 30], 2, 256),
                ([0, 30], 1, 7),
                ([0, 11, 30], 1, 33),
                ([0, 29, 30], 2, 16),
                ([0, 1, 17, 30], 1, 256),
                ([0, 10, 20, 30], 2, 3),
            ]:
                await switch(
                    coordinator, plan_for(location, shards, cuts, threads=threads, step_tokens=step_tokens)
                )
                assert await all_at_once(coordinator, 6) == alone, (cuts, threads, step_tokens)

    # And decoding gave what one long prefill gives.
    tokens = PROMPTS[0] + [token for token, _ in alone[0]]
    prefilled = all_logits(load_whole(file(), NativeBackend()), tokens[:-1])[-6:]
    assert [row.tobytes() for row in prefilled] == [logits for _, logits in alone[0]]


async def test_a_cache_hit_changes_nothing_and_outlives_a_move(shards, tiny_model):
    async def turns(reuse):
        first = await generate(coordinator, PROMPTS[0], 20, reuse=reuse)
        chat = PROMPTS[0] + [token for token, _ in first]
        return await asyncio.gather(*(generate(coordinator, chat + p, 5, reuse=reuse) for p in PROMPTS[1:]))

    with served_file(tiny_model) as location:
        async with coordinating(plan_for(location, shards, [0, 2, 6])) as coordinator:
            expected = await turns(reuse=False)
            assert await turns(reuse=True) == expected
            assert coordinator.describe().counters.cached_tokens == 80 * len(PROMPTS[1:])
            await switch(coordinator, plan_for(location, shards[::-1], [0, 1, 3, 6], pages=64), overlap=True)
            assert await turns(reuse=True) == expected
            assert coordinator.describe().counters.cached_tokens >= 2 * 80 * len(PROMPTS[1:]) + 64


async def test_a_pool_that_shrinks_under_a_stream_moves_its_pages(shards, tiny_model):
    with served_file(tiny_model) as location:
        async with coordinating(plan_for(location, shards, [0, 2, 6])) as coordinator:
            expected, stream = await generate(coordinator, PROMPTS[0], 400), []
            await generate(coordinator, list(range(200)) * 5, 1, reuse=True)  # the cache takes the low pages
            running = asyncio.ensure_future(generate(coordinator, PROMPTS[0], 400, into=stream))
            while not stream:
                await asyncio.sleep(0.001)
            with unfinished(coordinator):
                await switch(coordinator, plan_for(location, shards, [0, 2, 6], pages=32, context=512))
                assert not running.done()
            assert await running == expected
            assert coordinator.describe().counters.recomputed_tokens == 0


@pytest.mark.parametrize("temperature", [0, 0.7])
async def test_speculation_changes_nothing(shards, temperature):
    async def answers():
        options = {"temperature": temperature, "return_logits": False}
        return await asyncio.gather(*(generate(coordinator, p, 40, 1, **options) for p in prompts))

    prompts = [list(range(1000, 1000 + period)) * 3 for period in (5, 12)]
    with served_file(models.quantized("135M", "Q4_K_M")) as location:
        plan = plan_for(location, shards, [0, 11, 30])
        async with coordinating(plan) as coordinator:
            drafted = await answers()
            counters = coordinator.describe().counters
            assert counters.guessed_tokens >= counters.accepted_tokens > 10
            await switch(coordinator, plan, shortcuts=EngineOptions(guesses=0))
            assert await answers() == drafted
            assert coordinator.describe().counters.guessed_tokens == counters.guessed_tokens


async def test_preemption_changes_nothing(shards, tiny_model):
    with served_file(tiny_model) as location:
        async with coordinating(plan_for(location, shards, [0, 2, 6])) as coordinator:
            roomy = await all_at_once(coordinator, 80)
            assert coordinator.describe().counters.recomputed_tokens == 0
            await switch(coordinator, plan_for(location, shards, [0, 2, 6], pages=14, context=200))
            assert await all_at_once(coordinator, 80) == roomy
            assert coordinator.describe().counters.recomputed_tokens > 0
            assert coordinator.served.supervisor.engine.scheduler.pages.num_free == 14


@pytest.mark.long
@pytest.mark.parametrize("overlap", [True, False], ids=["pages copied", "pages rebuilt"])
async def test_moving_layers_in_mid_stream_changes_nothing(shards, tiny_model, overlap):
    with served_file(tiny_model) as location:
        async with coordinating(plan_for(location, shards, [0, 3, 6], pages=1024)) as coordinator:
            quiet = await all_at_once(coordinator, 600)
            streams = [[] for _ in PROMPTS]
            running = asyncio.gather(
                *(generate(coordinator, p, 600, i, streams[i]) for i, p in enumerate(PROMPTS))
            )
            with unfinished(coordinator):
                for order, cuts in [(shards, [0, 1, 4, 6]), (shards[::-1], [0, 2, 6])]:
                    seen = len(streams[0])
                    while len(streams[0]) < min(seen + 20, 599):
                        await asyncio.sleep(0.001)
                    await switch(coordinator, plan_for(location, order, cuts, pages=1024), overlap=overlap)
                assert not running.done()
            assert await running == quiet
            counters = coordinator.describe().counters
            assert (counters.copied_pages > 0, counters.recomputed_tokens == 0) == (overlap, overlap)


async def test_a_step_larger_than_grpcs_default_limit_passes(shards, tmp_path):
    path = write_tiny_model(tmp_path / "wide.gguf", layers=2, hidden=2048, context=1024)
    prompt = list(range(200)) * 4
    assert len(prompt) * 2048 * 4 > 4 << 20
    with served_file(path) as location:
        async with coordinating(plan_for(location, shards, [0, 1, 2], step_tokens=4096)) as coordinator:
            ((_, logits),) = await generate(coordinator, prompt, 1)
    assert logits == all_logits(load_whole(path, NativeBackend()), prompt)[-1].tobytes()


async def test_activations_that_are_not_finite_fail_only_their_request_and_name_the_shard(shards, tmp_path):
    def poison(_, tensors):
        tensors["token_embd.weight"][255, 0] = np.inf

    with served_file(write_tiny_model(tmp_path / "nan.gguf", tied=False, edit=poison)) as location:
        async with coordinating(plan_for(location, shards, [0, 2, 4])) as coordinator:
            quiet = await generate(coordinator, [1, 2, 3], 3)
            good, bad = await asyncio.gather(
                generate(coordinator, [1, 2, 3], 3),
                generate(coordinator, [1, 255, 3], 3),
                return_exceptions=True,
            )
            assert good == quiet == await generate(coordinator, [1, 2, 3], 3)
            assert isinstance(bad, LayerlineError) and f"shard {shards[0]} produced" in str(bad)
