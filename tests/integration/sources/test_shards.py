"""Three real shards and a coordinator, with the bytes counted by the origin."""

import asyncio
import contextlib
import threading

import gguf
import pytest

from layerline.protocol.directive import Directive
from layerline_coordinator.server.cluster_view import describe_cluster
from layerline_coordinator.serving.coordinator import Coordinator
from support.origins import S3_KEY, S3_SECRET, offered, s3_bytes_sent, secret, split
from support.pipelines import coordinating, generate, plan_for, switch
from support.range_server import range_server
from support.tiny import write_tiny_model

CUTS, PROMPT = [0, 1, 4, 6], [1, 40, 7, 99, 12]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("whole") / "m.gguf", layers=6, tied=False, seed=5)


@contextlib.contextmanager
def on_the_web(request, files):
    with range_server(files[0].parent, cut_after=3000) as web, offered(f"{web.url}/{files[0].name}") as found:
        yield found, lambda: web.sent


@contextlib.contextmanager
def in_a_bucket(request, files):
    s3 = request.getfixturevalue("s3")
    for file in files:
        s3.put_object(Bucket="private", Key=f"counted/{file.name}", Body=file.read_bytes())
    keys = secret(files[0].parent / "keys", AWS_ACCESS_KEY_ID=S3_KEY, AWS_SECRET_ACCESS_KEY=S3_SECRET)
    uri = f"s3://private/counted/{files[0].name}"
    with offered(uri, endpoint=s3.meta.endpoint_url, credentials=keys) as found:
        yield found, lambda: s3_bytes_sent(s3)


async def answer(location, addresses, cuts):
    async with coordinating(plan_for(location, addresses, cuts, context=256)) as coordinator:
        return await generate(coordinator, PROMPT, 6)


@pytest.mark.parametrize("origin", [on_the_web, pytest.param(in_a_bucket, marks=pytest.mark.long)])
async def test_each_shard_fetches_its_own_of_the_parts_and_the_logits_are_the_wholes(
    origin, model, shards, tmp_path, request
):
    files = split(model, tmp_path, 25)
    header = sum(gguf.GGUFReader(file).data_offset for file in files)
    tensors = gguf.GGUFReader(model).tensors
    weights = sum(tensor.n_bytes for tensor in tensors)
    smallest_share = sum(t.n_bytes for t in tensors if t.name.startswith(("token_embd", "blk.0.")))
    with origin(request, files) as (location, sent):
        before = sent()
        from_parts = await answer(location, shards, CUTS)
        # Each shard needs its tensors and the header, so all the excess might be one shard's.
        excess = sent() - before - weights - (len(shards) + 1) * header
    assert 0 <= excess <= 0.05 * smallest_share
    with offered(model) as whole:
        assert from_parts == await answer(whole, shards[:1], [0, 6])


async def test_the_cluster_view_gives_a_loads_bytes_rate_and_time_left(model, shards):
    seen, coordinator = threading.Event(), Coordinator()
    tensors = gguf.GGUFReader(model).tensors

    def stall_after_a_part(_):
        if web.sent > 100_000:
            seen.wait()

    with range_server(model.parent, intercept=stall_after_a_part, longest_range=20_000) as web:
        plan = plan_for(web.location(model.name, "watched"), shards[:1], [0, 6], context=256)
        try:
            await coordinator.apply(Directive(plan=plan))
            async with asyncio.timeout(60):
                while not (progress := describe_cluster(coordinator)["progress"] or {}).get("seconds_left"):
                    await asyncio.sleep(0.05)
            assert 0 < progress["done"] <= web.sent < progress["total"] == sum(t.n_bytes for t in tensors)
            assert progress["bytes_per_second"] > 0
            seen.set()
            await switch(coordinator, plan)
            async with asyncio.timeout(60):
                while describe_cluster(coordinator)["progress"]:
                    await asyncio.sleep(0.05)
        finally:
            seen.set()
            await coordinator.close()
