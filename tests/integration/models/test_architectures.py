"""The older architectures as tiny models, converted by us and judged by transformers and by llama.cpp."""

import asyncio

import numpy as np
import pytest
import torch

from layerline.models.profile import profile_of
from layerline.models.registry import ARCHITECTURES
from layerline.protocol.model_location import ModelOptions
from support.checkpoints import CASES, save_case
from support.family_case import ORIGINAL_CONTEXT, WINDOW
from support.pipelines import coordinating, generate, plan_for, switch
from support.runtime import all_logits, architecture_of, served_file
from support.tiny import rewrite
from support.tiny_families import (
    BACKENDS,
    CLOSE,
    CONTEXT,
    EVERY_FAMILY,
    FAR,
    NEAR,
    OLDER_FAMILIES,
    ROUNDED,
    error_with_two_ranks,
    errors,
    judged,
    quantized,
    run_llama_cpp,
    tiny_gguf,
    tiny_model,
    usual_error,
)

SLOWLY_INTERPRETED = ["gpt-oss", "deepseek-v3"]  # between them they use the most kernels
# Where llama.cpp departs from a model's own definition. It must agree with us when we do the same.
LLAMA_CPP_LACKS = {
    "mistral": ["window"],
    "phi3-window": ["window"],
    "gpt-oss-untruncated": ["YaRN's truncation", "YaRN's betas"],
    "deepseek-v2": ["groups' ranking"],
}


def test_every_architecture_has_a_case():
    assert {architecture_of(tiny_gguf(case)).name for case in EVERY_FAMILY} == ARCHITECTURES.keys()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_every_position_agrees_with_transformers(case, backend):
    assert errors(tiny_model(case).logits(backend), tiny_model(case).expected).max() < CLOSE


@pytest.mark.parametrize("case", CASES if torch.cuda.is_available() else SLOWLY_INTERPRETED)
def test_triton_agrees_with_transformers(case):
    tokens = tiny_model(case).tokens[: None if torch.cuda.is_available() else WINDOW + 2]
    actual = all_logits(tiny_model(case).hold("triton"), tokens, CONTEXT)
    assert usual_error(actual, tiny_model(case).expected[: len(tokens)]) < NEAR


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_agrees_on_the_same_file(case):
    model = tiny_model(case)
    theirs = run_llama_cpp(model.path, model.tokens)
    for backend in BACKENDS:
        ours = model.logits(backend, without=LLAMA_CPP_LACKS.get(case, []))
        assert usual_error(ours, theirs) < NEAR


NEEDED = {
    "llama2": "layout, scale, attn_q bias, attn_k bias, attn_v bias, attn_output bias, gate bias, up bias, "
    "down bias",
    "llama3": "divisors",
    "mistral": "window, exact window",
    "mixtral": "experts used, normalisation",
    "qwen2": "layout, attn_q bias, attn_k bias, attn_v bias, scale, magnitude, YaRN's blend",
    "qwen3": "query norm, key norm, magnitude, YaRN's blend",
    "qwen3moe": "query norm, key norm, experts used, normalisation",
    "gemma2": "window, exact window, full layers, score cap, logit cap, embedding scale, activation, "
    "attention's post-norm, network's post-norm",
    "gemma3": "window, full layers, query norm, key norm, scale, local base, embedding scale, activation",
    "phi3": "layout, divisors, long divisors, magnitude, partial rotation",
    "phi3-short": "short divisors, magnitude",
    "phi3-window": "window, exact window",
    "gpt-oss": "sinks, window, full layers, activation, gate_inp bias, experts' gate bias, experts' up bias, "
    "experts' down bias, normalisation, magnitude, YaRN's blend",
    "gpt-oss-untruncated": "YaRN's truncation, YaRN's betas",
    "deepseek-v2-lite": "layout, score gain, YaRN's blend, shared experts, normalisation, routed scale",
    "deepseek-v2": "groups, groups' ranking",
    "deepseek-v3": "sigmoid, choice bias, groups, groups' ranking, normalisation, routed scale",
}


@pytest.mark.parametrize("case", CASES)
def test_leaving_out_any_one_feature_fails_the_comparison(case):
    model = tiny_model(case)
    for feature in NEEDED[case].split(", "):
        assert usual_error(model.logits(without=[feature]), model.expected) > FAR, feature


def test_the_planned_context_picks_longropes_factors_however_short_the_prompt():
    model = tiny_model("phi3")
    held, few = model.hold(), model.tokens[:20]
    assert profile_of(held.architecture).short_context == ORIGINAL_CONTEXT
    # transformers chose the long factors for the whole text, and would choose the short ones for these.
    assert errors(all_logits(held, few, ORIGINAL_CONTEXT + 1), model.expected[:20]).max() < CLOSE
    assert usual_error(all_logits(held, few, ORIGINAL_CONTEXT), model.expected[:20]) > FAR


async def assert_one_answer(shards, model, path):
    prompts = [model.tokens[:70], model.tokens[3:20], model.tokens[5:6]]
    layers = architecture_of(path).layers
    with served_file(path) as location:
        async with coordinating(plan_for(location, shards, [0, layers], context=CONTEXT)) as coordinator:
            alone = [await generate(coordinator, prompt, 4, seed) for seed, prompt in enumerate(prompts)]
            split = plan_for(location, shards, [0, 1, 2, layers], context=CONTEXT, threads=2, step_tokens=23)
            await switch(coordinator, split)
            together = (generate(coordinator, prompt, 4, seed) for seed, prompt in enumerate(prompts))
            assert await asyncio.gather(*together) == alone
    whole = prompts[0] + [token for token, _ in alone[0][:-1]]
    prefilled = all_logits(model.hold(path=path, options=ModelOptions()), whole, CONTEXT)[-4:]
    assert [row.tobytes() for row in prefilled] == [logits for _, logits in alone[0]]


@pytest.mark.long
@pytest.mark.parametrize("case", OLDER_FAMILIES)
async def test_one_shard_and_three_give_the_same_bits(shards, case):
    await assert_one_answer(shards, tiny_model(case), tiny_model(case).path)


@pytest.mark.parametrize("case", [case for case in CASES if "deepseek" not in case])
async def test_two_ranks_agree_with_the_unsplit_model(shards, case):
    assert (await error_with_two_ranks(shards, tiny_model(case), tiny_model(case).path)).max() < CLOSE


@pytest.mark.parametrize("case", [case for case in CASES if "deepseek" in case])
async def test_two_ranks_agree_on_latent_attention(shards, tmp_path, case):
    # The usual experts are one block wide.
    model = judged(save_case(tmp_path, case, moe_intermediate_size=96))
    assert (await error_with_two_ranks(shards, model, model.path)).max() < CLOSE
    older = rewrite(model.path, tmp_path / "older.gguf", join_keys_and_values)
    assert (await error_with_two_ranks(shards, model, older)).max() < CLOSE


# K types need rows of 256. Narrower tensors get other types, so each file has a mix.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    ("case", "quantization"),
    [
        ("mixtral", "Q4_K_M"),
        pytest.param("qwen3moe", "Q3_K_M", marks=pytest.mark.long),
        ("gpt-oss", "MXFP4_MOE"),
        pytest.param("deepseek-v3", "Q5_K_M", marks=pytest.mark.long),
        pytest.param("phi3-window", "Q4_0", marks=pytest.mark.long),
    ],
)
async def test_files_from_llama_quantize(shards, tmp_path, case, quantization):
    model, path = judged(save_case(tmp_path, case, **WIDE)), tmp_path / "quantized.gguf"
    quantized(model.path, path, quantization)
    # The same weights, as `gguf` decodes them, without either program's rounding of activations.
    exact = run_llama_cpp(rewrite(path, tmp_path / "decoded.gguf"), model.tokens)
    lacking = LLAMA_CPP_LACKS.get(case, [])
    assert usual_error(model.logits("reference", path, without=lacking), exact) < NEAR
    # Both programs round activations to 8 bits, which costs each of them 1% or 2%.
    ours = model.logits("native", path, without=lacking)
    assert max(usual_error(ours, exact), usual_error(ours, run_llama_cpp(path, model.tokens))) < 0.06
    if case in ("gpt-oss", "deepseek-v3"):
        await assert_one_answer(shards, model, path)


@pytest.mark.parametrize("case", ["mixtral", pytest.param("phi3-window", marks=pytest.mark.long)])
async def test_two_ranks_cut_k_types_between_their_blocks(shards, tmp_path, case):
    model, path = (
        judged(save_case(tmp_path, case, hidden_size=512, intermediate_size=768)),
        tmp_path / "q.gguf",
    )
    quantized(model.path, path, "Q4_K_M")
    assert np.median(await error_with_two_ranks(shards, model, path)) < ROUNDED


def separate_experts(metadata, tensors):
    for name in [name for name in tensors if "_exps" in name]:
        for expert, values in enumerate(tensors.pop(name)):
            tensors[name.replace("_exps", f".{expert}")] = values


def join_keys_and_values(metadata, tensors):
    for size in ("key_length", "value_length"):
        metadata[f"deepseek2.attention.{size}"] = metadata.pop(f"deepseek2.attention.{size}_mla")
    metadata["deepseek2.attention.head_count_kv"] = metadata["deepseek2.attention.head_count"]
    for name in [name for name in tensors if "attn_k_b" in name]:
        keys, values = tensors.pop(name).swapaxes(1, 2), tensors.pop(name.replace("_k_b", "_v_b"))
        tensors[name.replace("_k_b", "_kv_b")] = np.concatenate([keys, values], 1).reshape(-1, keys.shape[-1])


@pytest.mark.parametrize(
    ("case", "edit"), [("mixtral", separate_experts), ("deepseek-v3", join_keys_and_values)]
)
def test_older_forms_of_a_file_give_the_same_answer(tmp_path, case, edit):
    model = tiny_model(case)
    path = rewrite(model.path, tmp_path / "older.gguf", edit)
    for backend in BACKENDS:
        assert errors(model.logits(backend, path), model.expected).max() < CLOSE
    if edit is join_keys_and_values:  # llama.cpp no longer loads the other
        assert usual_error(run_llama_cpp(path, model.tokens), model.expected) < NEAR
