"""A model of 48 GB over GPUs of 24, 16 and 12 GB. Only the device query and the weights are made up."""

import pytest

from e2e.harness import models
from e2e.harness.kubectl import NAMESPACE
from e2e.harness.resource import group
from e2e.harness.site import script
from layerline.quantity import parse_bytes


@pytest.mark.long
def test_memory_decides_the_split(site, create, gpu, tmp_path):
    header = tmp_path / "hollow-70b.gguf"
    size, layer_bytes = models.write_70b_header(header)
    # It is served over HTTP, because the source would hash all 48 GB of a file on a claim.
    site.start_server("hollow", "gated_files.py", "/models")
    site.upload(header, claim="hollow")
    site.on_claim(f"truncate -s {size} {header.name}", claim="hollow")
    uri = f"http://hollow.{NAMESPACE}.svc:8000/{header.name}"

    def gpu_group(gib):
        container = {
            "name": "shard",
            "command": ["python", "-c", script("fake_gpu_shard.py")],
            "env": [{"name": "GPU_GIB", "value": str(gib)}],
        }
        return group(f"gpu{gib}", "600Mi", limits={gpu: 1}, podTemplate={"spec": {"containers": [container]}})

    resource = create("gpus", model={"uri": uri}, shards=[gpu_group(gib) for gib in (24, 16, 12)])
    status = resource.await_ready(seconds=400)

    shards = status["shards"]
    assert [shard["device"] for shard in shards] == ["Made-up 24 GB", "Made-up 16 GB", "Made-up 12 GB"]
    assert [shard["totalMemory"] for shard in shards] == ["24.0 GiB", "16.0 GiB", "12.0 GiB"]
    assert resource.condition("GPUsFound")["status"] == "True"
    assert resource.condition("GPUKernels")["reason"] == "GPUTooOld"
    assert status["context"] == 8192
    edges = [0, *(shard["layers"]["end"] for shard in shards)]
    assert [shard["layers"]["start"] for shard in shards] == edges[:-1]
    assert edges[-1] == models.LAYERS_70B

    layer = layer_bytes + status["cacheTokens"] * models.KV_BYTES_PER_TOKEN_AND_LAYER_70B
    counts = [shard["layers"]["end"] - shard["layers"]["start"] for shard in shards]
    assert counts[0] > counts[1] > counts[2]
    for shard, count in zip(shards, counts, strict=True):
        assert count * layer < parse_bytes(shard["plannedMemory"]) <= parse_bytes(shard["totalMemory"])
    # At equal speeds the largest is the slowest stage, so the others must have no room for another layer.
    for shard in shards[1:]:
        assert parse_bytes(shard["plannedMemory"]) + layer > 0.98 * parse_bytes(shard["totalMemory"])
