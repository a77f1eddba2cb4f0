"""Whole models with tensor types that llama.cpp wrote, and with a quantised KV cache on real shards."""

import asyncio
import subprocess

import numpy as np
import pytest

from layerline.protocol.model_location import ModelOptions
from layerline_shard.backends.cpu.backend import NativeBackend
from support.pipelines import coordinating, generate, plan_for, switch
from support.requirements import llama_cpp
from support.runtime import all_logits, architecture_of, load_whole, served_file
from support.tiny import rewrite, write_tiny_model

PROMPT = list(range(40))


@pytest.mark.parametrize("mix,kind", [("Q2_K", "Q3_K"), ("IQ4_XS", "IQ4_NL"), ("TQ2_0", "TQ2_0")])
def test_a_mix_of_types_computes_what_its_dequantised_copy_does(mix, kind, tmp_path):
    floats = rewrite(write_tiny_model(tmp_path / "a.gguf", layers=2, hidden=256), tmp_path / "b.gguf")
    path = tmp_path / "mix.gguf"
    subprocess.run([llama_cpp("llama-quantize"), floats, path, mix, "1"], check=True, capture_output=True)
    model = architecture_of(path)
    assert {mix, kind} <= {tensor.type.name for tensor in model.tensors.values()}

    actual, expected = (
        all_logits(load_whole(one, NativeBackend()), PROMPT) for one in (path, rewrite(path, floats))
    )
    assert np.std(actual - expected) < 0.06 * np.std(expected)


async def test_a_quantised_cache_moves_between_shards_without_changing_a_bit(shards, tiny_model, tmp_path):
    def widen_heads(metadata, _):
        metadata.update({"llama.attention.head_count": 2, "llama.attention.head_count_kv": 1})

    path = rewrite(tiny_model, tmp_path / "wide-heads.gguf", widen_heads)
    options, answer = ModelOptions(key_type="q8_0", value_type="q4_0"), []
    with served_file(path) as location:
        location = location.model_copy(update={"options": options})
        async with coordinating(plan_for(location, shards, [0, 6], context=4096)) as coordinator:
            streaming = asyncio.create_task(generate(coordinator, PROMPT, 4000, into=answer))
            for cuts in ([0, 2, 6], None):
                seen = len(answer)
                while len(answer) < seen + 20:
                    await asyncio.sleep(0.001)
                if cuts:
                    await switch(coordinator, plan_for(location, shards, cuts, context=4096), overlap=True)
            streaming.cancel()
            counters = coordinator.describe().counters
            assert counters.copied_pages > 0 and counters.recomputed_tokens == 0

    tokens = PROMPT + [token for token, _ in answer[:-1]]
    undisturbed, in_float16 = (
        all_logits(load_whole(path, NativeBackend(), 4096, chosen), tokens)[-1].tobytes()
        for chosen in (options, None)
    )
    assert answer[-1][1] == undisturbed != in_float16
