"""The newer families as tiny models from llama.cpp's converter, judged by transformers and llama.cpp."""

import numpy as np
import pytest
import torch

from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline_shard.backends.batch import batch_of
from layerline_shard.model.forward_pass import pack_tokens
from support.checkpoints import NEWER_CASES, save_case
from support.dry_gpu import DryGpu
from support.family_case import WINDOW
from support.requirements import llama_cpp, new_llama_cpp
from support.runtime import all_logits, load_whole
from support.tiny import rewrite
from support.tiny_families import (
    BACKENDS,
    CLOSE,
    CONTEXT,
    FAR,
    NEAR,
    by_llama_cpp,
    error_with_two_ranks,
    errors,
    judged,
    llama_cpps_gguf,
    quantized,
    run_llama_cpp,
    tiny_gguf,
    tiny_model,
    usual_error,
)

# Building the newer llama.cpp takes minutes.
JUDGED_BY_LLAMA_CPP = [
    pytest.param(name, marks=[pytest.mark.long] * case.needs_new_llama_cpp)
    for name, case in NEWER_CASES.items()
    if case.llama_cpp_runs_it
]
# Between them these use every op that only the newer families do.
SLOWLY_INTERPRETED = [
    "gemma4",
    "gemma4-moe",
    "minimax-m2",
    "mistral3",
    "qwen35moe",
    "nemotron-h-latent",
    "kimi-k3",
    "deepseek4",
    "deepseek41",
    "qwen4exp",
]
# K types need rows of 256. Narrower tensors get other types.
WIDE = {"hidden_size": 256, "intermediate_size": 256}


def listed(features):
    return features.split(", ") if features else []


def programs_for(case):
    return new_llama_cpp if NEWER_CASES[case].needs_new_llama_cpp else llama_cpp


@pytest.mark.parametrize("case", NEWER_CASES)
def test_llama_cpps_file_agrees_with_transformers_at_every_position(case):
    model = tiny_model(case)
    for backend in BACKENDS:
        assert errors(model.logits(backend, llama_cpps_gguf(case)), model.expected).max() < CLOSE, backend


@pytest.mark.parametrize("case", NEWER_CASES)
def test_our_conversion_gives_the_same_logits(case):
    model = tiny_model(case)
    assert errors(model.logits(), model.logits(path=llama_cpps_gguf(case))).max() < CLOSE


@pytest.mark.parametrize("case", NEWER_CASES)
def test_leaving_out_any_one_feature_fails_the_comparison(case):
    model, features = tiny_model(case), listed(NEWER_CASES[case].needs)
    found = {
        f: usual_error(model.logits(path=llama_cpps_gguf(case), without=[f]), model.expected)
        for f in features
    }
    assert found and not {feature: error for feature, error in found.items() if not error > FAR}


@pytest.mark.parametrize("case", JUDGED_BY_LLAMA_CPP)
def test_llama_cpp_agrees_on_our_conversion(case):
    model, lacking = tiny_model(case), listed(NEWER_CASES[case].llama_cpp_lacks)
    theirs = run_llama_cpp(model.path, model.tokens, programs_for(case))
    assert usual_error(model.logits(without=lacking), theirs) < NEAR


@pytest.mark.long
@pytest.mark.parametrize("case", [name for name, case in NEWER_CASES.items() if case.transformers_lacks_it])
def test_llama_cpp_agrees_at_every_position_where_it_is_the_only_judge(case):
    model = tiny_model(case)
    theirs = run_llama_cpp(llama_cpps_gguf(case), model.tokens, programs_for(case))
    assert errors(model.expected, theirs).max() < CLOSE


def assert_agrees_when_quantised(case, model, unquantised, folder):
    programs, lacking = programs_for(case), listed(NEWER_CASES[case].llama_cpp_lacks)
    if case == "qwen35":  # conda-forge's build needs the projections apart. Our file has the same weights so.
        unquantised = model.path
    path = quantized(unquantised, folder / "quantized.gguf", "Q4_K_M", programs)
    # The same weights, as `gguf` decodes them, without either program's rounding of activations.
    exact = run_llama_cpp(rewrite(path, folder / "decoded.gguf"), model.tokens, programs)
    assert usual_error(model.logits("reference", path, without=lacking), exact) < NEAR
    # Both programs round activations to 8 bits, which costs each of them 1% or 2%.
    ours, theirs = model.logits("native", path, without=lacking), run_llama_cpp(path, model.tokens, programs)
    assert max(usual_error(ours, exact), usual_error(ours, theirs)) < 0.06


@pytest.mark.parametrize("case", JUDGED_BY_LLAMA_CPP)
def test_llama_cpp_agrees_on_its_quantised_file(tmp_path, case):
    assert_agrees_when_quantised(case, tiny_model(case), llama_cpps_gguf(case), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("case", JUDGED_BY_LLAMA_CPP)
def test_llama_cpp_agrees_on_k_types(tmp_path, case):
    model = judged(
        save_case(tmp_path, case, **WIDE), by_transformers=not NEWER_CASES[case].transformers_lacks_it
    )
    assert_agrees_when_quantised(case, model, by_llama_cpp(case, tmp_path), tmp_path)


@pytest.mark.parametrize("case", NEWER_CASES)
async def test_two_ranks_agree_with_the_unsplit_model(shards, case):
    assert (await error_with_two_ranks(shards, tiny_model(case), llama_cpps_gguf(case))).max() < CLOSE


@pytest.mark.long
@pytest.mark.parametrize("case", NEWER_CASES if torch.cuda.is_available() else SLOWLY_INTERPRETED)
def test_triton_agrees_with_transformers(case):
    model = tiny_model(case)
    tokens = model.tokens[: None if torch.cuda.is_available() else WINDOW + 2]
    actual = all_logits(model.hold("triton"), tokens, CONTEXT)
    assert usual_error(actual, model.expected[: len(tokens)]) < NEAR


def test_triton_carries_a_hybrid_models_state_past_a_rejected_draft_token():
    model = tiny_model("nemotron-h-moe")
    held, tokens = model.hold("triton"), model.tokens
    # The first step ends in two draft tokens, of which only the first is right.
    steps = [(0, [*tokens[:3], tokens[3] + 1], 0, 2), (3, tokens[3:4], 2, 0)]
    for position, given, in_state, drafts in steps:
        state = StateSlots(position=in_state)
        chunk = SequenceChunk(position=position, length=len(given), pages=[1], state=state)
        chunk.draft_tokens.extend(given[len(given) - drafts :])
        batch, layers = batch_of([chunk], CONTEXT, given), range(held.architecture.layers)
        found = np.array(held.forward_to_logits(layers, pack_tokens(given), batch, [len(given)]).rows)
        right = len(given) - bool(drafts)
        assert errors(found[:right], model.expected[position : position + right]).max() < NEAR


# Gemma 4 reads its RoPE's factors back from the device, and this one holds no data.
@pytest.mark.long
@pytest.mark.parametrize("case", [name for name in NEWER_CASES if not name.startswith("gemma4")])
def test_no_step_needs_a_gpu_kernel_that_the_load_did_not_compile(case):
    model = load_whole(tiny_gguf(case), gpu := DryGpu(), CONTEXT)
    compiled = set(gpu.variants)
    for rows in (1, 70):
        chunk = SequenceChunk(length=rows, pages=range(pages_for(rows)), state=StateSlots())
        batch = batch_of([chunk], CONTEXT, [0] * rows)
        model.run(range(model.architecture.layers), model.embed(np.zeros(rows, np.int64)), batch)
    assert set(gpu.variants) == compiled
