"""Saved conversations of models with sliding windows, shared KV or recurrent state."""

import asyncio

import numpy as np
import pytest

from layerline.convert.conversion import convert
from layerline.errors import LayerlineError
from layerline.models.cache_spec import CacheGroup
from layerline.models.profile import cache_row_bytes
from layerline.models.registry import read_architecture
from layerline.protocol.model_location import ModelOptions
from layerline_coordinator.serving.saved_state import file_format
from support.checkpoints import save_case
from support.family_runs import Family, Request, WatchedPipeline, complete, some_tokens
from support.pipelines import coordinating, in_tp_groups, switch
from support.published_shapes import deepseek_v4_flash
from support.requirements import long
from support.runtime import served_file
from support.saved_files import exported, forged, imported, parsed, version_of

SAVED, CACHED = list(some_tokens(0, 101)), 96
# The last saved token of a chat may merge with the text that follows it.
SEQUELS = [Request(0, (*SAVED, 7, 8), 4), Request(1, tuple(SAVED), 4), Request(2, (*SAVED[:-1], 7, 8), 4)]
SHORTER = Request(3, tuple(SAVED[:40]), 4)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(file_format, "_BLOCK_BYTES", 1)  # one page, so that a layer has several


@pytest.fixture
def shards(forked_shards):
    return forked_shards


async def watched(coordinator):
    return WatchedPipeline(coordinator, {r: await complete(coordinator, r) for r in [*SEQUELS, SHORTER]})


async def check_goes_on(pipeline, cached=CACHED, salt=""):
    await pipeline.check(SEQUELS, salt)
    assert min(chunk.position for chunk in pipeline.chunks) == cached
    await pipeline.check([SHORTER], salt)  # It must not take what the file has no windows or state for.


@pytest.mark.parametrize(
    "family",
    [
        "gemma4",
        "qwen35",
        "nemotron-h-moe",
        "glm5-next",
        *long("qwen4exp", "kimi-linear", "deepseek4", "deepseek41"),
    ],
    indirect=True,
)
async def test_a_file_goes_on_bit_for_bit_on_other_shards_and_ranks(family, shards):
    async with coordinating(family.plan(shards[:2])) as coordinator:
        pipeline, data = await watched(coordinator), await exported(coordinator, SAVED)
        await switch(coordinator, family.plan(shards[::-1]))
        assert (await imported(coordinator, data, cache_salt="a")).tokens == SAVED
        await check_goes_on(pipeline, salt="a")
        empty = await exported(coordinator, SAVED[:16])
        assert not any(parsed(empty)[2]) and (await imported(coordinator, empty)).tokens == SAVED[:16]

    header, tokens, layers = parsed(data)
    caches = [cache for block in family.architecture.blocks for cache in block.caches or [None]]
    version = 3 if len(caches) > family.architecture.layers else 2
    assert (version_of(data), header["cached_tokens"], tokens) == (version, CACHED, SAVED)
    for cache, layer, token_bytes in zip(caches, layers, header["identity"]["token_bytes"], strict=True):
        assert bool(layer) == bool(cache)
        if cache and cache.window:
            assert family.window - 1 <= len(layer) / token_bytes < family.window + 16

    location, groups = in_tp_groups(family.location, shards)
    async with coordinating(family.plan(groups, location=location)) as group:
        own = parsed(await exported(group, SAVED))[2]
        await switch(group, family.plan([groups[0][::-1]], location=location))  # which empties the cache
        await imported(group, data)
        assert await exported(group, SAVED) == data
    # The ranks add up in another order, so what they compute themselves is only close.
    for one, other, cache in zip(layers, own, caches, strict=True):
        exact = cache and (cache.group is CacheGroup.STATE or cache.shape.exact)
        expected, actual = (np.frombuffer(x, "<f4" if exact else "<f2").astype(float) for x in (one, other))
        assert np.linalg.norm(actual - expected) <= 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize("family", long("minimax-m3", "glm-dsa"), indirect=True)
async def test_an_indexers_keys_are_saved_for_every_token_and_go_on_in_other_ranks(family, shards):
    async with coordinating(family.plan(shards[:2])) as coordinator:
        pipeline, data = await watched(coordinator), await exported(coordinator, SAVED)
        await switch(coordinator, family.plan(shards[::-1]))
        await imported(coordinator, data, cache_salt="a")
        await pipeline.check(SEQUELS[:1], "a")
        assert pipeline.counted("cached_tokens") == len(SAVED) and version_of(data) == 3
    location, groups = in_tp_groups(family.location, shards)
    async with coordinating(family.plan(groups, location=location)) as group:
        await imported(group, data)
        assert await exported(group, SAVED) == data


@pytest.mark.long
async def test_rows_of_more_than_a_page_are_saved_and_go_on(shards, tmp_path):
    path = tmp_path / "model.gguf"
    convert(save_case(tmp_path, "glm5-next", index_kpool=32, index_topk=32), path, "F16", name="tiny")
    with served_file(path) as location:
        family = Family(path, location)
        async with coordinating(family.plan(shards[:2])) as coordinator:
            pipeline, data = await watched(coordinator), await exported(coordinator, SAVED)
            await switch(coordinator, family.plan(shards[::-1]))
            await imported(coordinator, data, cache_salt="a")
            await check_goes_on(pipeline, salt="a")
            assert "pools keys over more than a page" in str(coordinator.served.model.profile.notes)
    header, _, sections = parsed(data)
    assert header["identity"]["ratios"][:4] == [1, 1, 32, 1]
    assert len(sections[2]) == CACHED // 32 * header["identity"]["token_bytes"][2]


def test_deepseek_v4s_compressed_rows_fill_blocks_as_large_as_those_of_its_widest_cache():
    caches = read_architecture(deepseek_v4_flash()).caches.values()
    identity = file_format.Identity(
        weights="",
        key_type="f16",
        value_type="f16",
        wire_type="f32",
        long_rope=False,
        token_bytes=[cache_row_bytes(cache.shape, ModelOptions()) for cache in caches],
        ratios=[cache.shape.ratio for cache in caches],
    )
    end = 1 << 18
    starts = [end - 128 if cache.window else 0 for cache in caches]
    header = file_format.Header(
        model="", identity=identity, tokens=end, block_tokens=128, first_positions=starts
    )
    assert {block.size for block in header.blocks() if not starts[block.section]} == {1 << 20}
    assert max(block.size for block in header.blocks()) == 1 << 20


@pytest.mark.parametrize("family", ["gemma3"], indirect=True)
async def test_files_cross_between_plans_with_and_without_a_window_pool(family, shards):
    async with coordinating(family.plan(shards[:1], window_pages=0)) as coordinator:
        pipeline, whole = await watched(coordinator), await exported(coordinator, SAVED)
        assert version_of(whole) == 1 and len(set(map(len, parsed(whole)[2]))) == 1
        await switch(coordinator, family.plan(shards[:2]))
        await imported(coordinator, whole, cache_salt="a")
        await check_goes_on(pipeline, salt="a")

        windows = await exported(coordinator, SAVED)
        assert len(windows) < len(whole) / 2
        await switch(coordinator, family.plan(shards[:1], window_pages=0))
        await pipeline.check([SHORTER], "b")  # The pages then hold another request's KV.
        await imported(coordinator, windows, cache_salt="c")
        await check_goes_on(pipeline, salt="c")
        assert pipeline.counted("cached_tokens") == 32


@pytest.mark.parametrize("family", ["qwen35", "gemma4", *long("glm5-next")], indirect=True)
async def test_a_forged_file_is_refused_or_harms_only_its_own_cache(family, shards):
    async with coordinating(family.plan(shards[:2], pages=24, state_slots=4)) as coordinator:
        pipeline = await watched(coordinator)
        header, tokens, layers = parsed(await exported(coordinator, SAVED))
        identity, count = header["identity"], len(layers)
        for change, complaint in [
            ({"cached_tokens": 112}, "damaged"),
            ({"cached_tokens": 90}, "damaged"),
            ({"cached_tokens": -16}, "damaged"),
            ({"first_positions": [16]}, "damaged"),
            ({"first_positions": [8] * count}, "damaged"),
            ({"first_positions": [112] * count}, "damaged"),
            ({"identity": identity | {"state_bytes": [4] * count}}, "size of recurrent state"),
            ({"identity": identity | {"token_bytes": [0] * count}}, "size of KV"),
            ({"identity": identity | {"ratios": [2] * count}}, "in its caches"),
            ({"identity": identity | {"ratios": [1]}}, "damaged"),
        ]:
            with pytest.raises(LayerlineError, match=complaint):
                await imported(coordinator, forged(header | change, tokens, layers))
        with pytest.raises(LayerlineError, match="not of its version"):
            await imported(coordinator, forged(header, tokens, layers, version=1))

        # What these lack is computed.
        for salt, change in [("a", {"first_positions": [96] * count}), ("b", {"cached_tokens": None})]:
            if family.recurrent or salt == "a":
                await imported(coordinator, forged(header | change, tokens, layers), cache_salt=salt)
                await check_goes_on(pipeline, salt=salt)

        def filled(state):
            kinds = zip(layers, identity["token_bytes"], strict=True)
            return forged(header, tokens, [(b"\xff" if is_kv else state) * len(x) for x, is_kv in kinds])

        if family.recurrent:
            with pytest.raises(LayerlineError, match="state is not finite"):
                await imported(coordinator, filled(b"\xff"))
        await imported(coordinator, filled(b"\x7f"), cache_salt="forger")  # NaN for KV, and huge states
        failed, others = await asyncio.gather(
            complete(coordinator, SEQUELS[0], "forger"),
            pipeline.check(SEQUELS[1:2], "c"),
            return_exceptions=True,
        )
        assert "not finite" in str(failed) and not isinstance(others, BaseException)
        await pipeline.check([*SEQUELS, SHORTER], None)  # These take over the forger's pages and slots.
        assert not coordinator.describe().counters.recoveries


@pytest.mark.parametrize("family", ["qwen35", *long("gemma4", "glm5-next", "qwen4exp")], indirect=True)
@pytest.mark.parametrize("overlap", [True, False], ids=["a move", "a loss of the cache"])
async def test_a_transfer_outlasts(family, shards, overlap, monkeypatch):
    async def meanwhile(turn):
        if turn == 3:
            changes.append(shards[::-1] if len(changes) else shards[1:])
            await switch(coordinator, family.plan(changes[-1]), overlap=overlap)

    async def import_rows(*arguments):
        written.append(await real_import_rows(*arguments))
        await meanwhile(len(written))

    changes, written = [], []
    async with coordinating(family.plan(shards[:2])) as coordinator:
        pipeline, data = await watched(coordinator), await exported(coordinator, SAVED)
        assert await exported(coordinator, SAVED, meanwhile) == data
        real_import_rows = coordinator.served.engine.import_rows
        monkeypatch.setattr(coordinator.served.engine, "import_rows", import_rows)
        await imported(coordinator, data, cache_salt="a")
        await check_goes_on(pipeline, salt="a")
        assert len(changes) == 2
