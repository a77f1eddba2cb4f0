"""Needs a GPU. tests/unit/shard/backends/test_kernels.py also uses one where it finds one."""

import asyncio
import subprocess

import numpy as np
import pytest
import torch

from layerline.rpc.clients import describe_shard
from support.pipelines import coordinating, generate, plan_for, switch
from support.processes import eventually, free_port, layerline, started
from support.runtime import served_file

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def gpu_shard():
    port = free_port()
    with started("shard", "--gpu", "--port", port) as process:
        eventually(lambda: "listening on" in process.log())
        yield f"127.0.0.1:{port}"


async def test_the_probe_agrees_with_nvidia_smi(gpu_shard):
    if torch.version.hip or torch.cuda.get_device_properties(0).is_integrated:
        pytest.skip("nvidia-smi does not know this card's memory")
    state = await describe_shard(gpu_shard)
    query = [
        "nvidia-smi",
        "--id=0",
        "--query-gpu=name,memory.total,memory.free",
        "--format=csv,noheader,nounits",
    ]
    name, total, free = subprocess.check_output(query, text=True).split(", ")
    print(state.capabilities, state.memory)
    assert (state.capabilities.device, state.capabilities.gpus[0].name) == ("cuda:0", name)
    assert state.memory.limit == pytest.approx(int(total) << 20, rel=0.03)
    assert state.memory.free == pytest.approx(int(free) << 20, rel=0.03)


async def test_a_pipeline_of_a_gpu_and_a_cpu_agrees_with_the_cpu_alone_across_moves(
    gpu_shard, shards, tiny_model
):
    prompt = list(range(100))
    with served_file(tiny_model) as location:
        async with coordinating(plan_for(location, shards, [0, 6])) as coordinator:
            # Once before any stream, which would not outlast the compiling.
            for stages in ([gpu_shard], shards):
                await switch(coordinator, plan_for(location, stages, [0, 6]))
            for order in ([gpu_shard, shards[0]], [shards[0], gpu_shard]):
                answer = []
                streaming = asyncio.create_task(generate(coordinator, prompt, 900, into=answer))
                while len(answer) < 10:
                    await asyncio.sleep(0.001)
                await switch(coordinator, plan_for(location, order, [0, 3, 6]), overlap=True)
                assert not streaming.done()
                await streaming

                await switch(coordinator, plan_for(location, shards, [0, 6]))
                ((_, expected),) = await generate(coordinator, prompt + [t for t, _ in answer[:-1]], 1)
                actual, expected = (np.frombuffer(row, np.float32) for row in (answer[-1][1], expected))
                assert np.std(actual - expected) < 0.1 * np.std(expected)
            assert coordinator.describe().counters.recomputed_tokens == 0


def test_the_planner_places_a_model_on_it(gpu_shard, tiny_model, tmp_path):
    (tmp_path / "c.toml").write_text(f'[[shards]]\nname = "gpu"\naddress = "{gpu_shard}"')
    result = layerline("run", tiny_model, "--distributed", tmp_path / "c.toml", "-p", "hello", "-n", 8)
    assert result.returncode == 0 and "0-5 on gpu" in result.stderr
