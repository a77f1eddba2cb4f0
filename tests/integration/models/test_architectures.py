"""Each architecture as a tiny model, converted by us and judged by transformers and by llama.cpp."""

import asyncio
import dataclasses
import functools
import subprocess
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers

from layerline.convert.conversion import convert
from layerline.models.attention import LatentAttention, SelfAttention
from layerline.models.features import Activation, ExpertRouting
from layerline.models.feed_forward import MLP, Experts
from layerline.models.layout import Architecture, Layer
from layerline.models.profile import profile_of
from layerline.models.projection import Projection
from layerline.models.registry import ARCHITECTURES
from layerline.models.rope import Rope, Yarn
from layerline.protocol.model_location import ModelOptions
from layerline_shard.weights.fetcher import WeightFetcher
from support import ops
from support.checkpoints import CASES, ORIGINAL_CONTEXT, TEXT, WINDOW, save_case
from support.pipelines import coordinating, generate, in_tp_groups, plan_for, switch
from support.requirements import llama_cpp
from support.runtime import all_logits, architecture_of, hold_whole, served_file
from support.tiny import rewrite

BACKENDS = {"native": ops.NATIVE[0], "reference": "cpu"}  # those that keep to float32
EXACT_KV = ModelOptions(key_type="f32", value_type="f32")
CONTEXT = 256
ONE_OF_EACH = ["mixtral", "qwen2", "qwen3", "qwen3moe", "gemma2", "gemma3", "phi3", "gpt-oss", "deepseek-v3"]
SLOWLY_INTERPRETED = ["gpt-oss", "deepseek-v3"]  # between them they use the most kernels
# llama.cpp rounds activations to float16. Leaving a feature out must cost twice what it is allowed.
CLOSE, NEAR, FAR = 1e-4, 0.005, 0.01
# A sum in another order tips some 8-bit activations over, and the differences then grow to their rounding.
ROUNDED = 0.03
# Where llama.cpp departs from a model's own definition. It must agree with us when we do the same.
LLAMA_CPP_LACKS = {
    "mistral": ["window"],
    "phi3-window": ["window"],
    "gpt-oss-untruncated": ["YaRN's truncation", "YaRN's betas"],
    "deepseek-v2": ["groups' ranking"],
}


@functools.cache
def loaded(path, backend_name):
    """Weights that have read every tensor, and give it again from memory."""
    backend = ops.backend(BACKENDS.get(backend_name, backend_name))
    with served_file(path) as location:
        weights = WeightFetcher(location, backend)
        read = weights.rows
        weights.rows = functools.cache(lambda info: [group.copy() for group in read(info)])
        hold_whole(weights.architecture(), weights, backend)
    return weights, backend


@dataclasses.dataclass
class Tiny:
    path: Path
    tokens: list
    expected: np.ndarray  # from transformers

    def hold(self, backend="native", path=None, options=EXACT_KV, without=()):
        weights, backend = loaded(path or self.path, backend)
        layout = weights.architecture()
        for feature in without:
            layout = changed(layout, *FEATURES[feature])
        return hold_whole(layout, weights, backend, CONTEXT, options)

    def logits(self, *arguments, **options):
        return all_logits(self.hold(*arguments, **options), self.tokens, CONTEXT)


def judged(folder):
    tokens = transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(TEXT)
    assert 2 * ORIGINAL_CONTEXT < len(tokens) < CONTEXT and WINDOW < ORIGINAL_CONTEXT
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0].numpy()
    convert(folder, folder / "model.gguf", "F16", name="tiny")
    return Tiny(folder / "model.gguf", tokens, expected)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda case: judged(save_case(tmp_path_factory.mktemp("tiny"), case)))


def run_llama_cpp(path, tokens):
    results = path.with_suffix(".results")
    options = ["-t", "1", "-c", str(CONTEXT), "-fa", "off", "-ctk", "f32", "-ctv", "f32", "-o", results]
    subprocess.run(
        [llama_cpp("llama-results"), "-m", path, "-p", TEXT, *options], check=True, capture_output=True
    )
    found = {tensor.name: tensor.data for tensor in gguf.GGUFReader(results).tensors}
    assert found["tokens"].tolist() == tokens
    return np.array(found["logits"]).reshape(len(tokens), -1)  # it writes the shape back to front


def errors(actual, expected):
    """At each position."""
    return np.std(actual - expected, axis=1) / np.std(expected, axis=1)


def usual_error(actual, expected):
    """Rounding may send a token to another expert, so the worst positions say little."""
    return np.median(errors(actual, expected))


def test_every_architecture_has_a_case(tiny):
    assert {architecture_of(tiny(case).path).name for case in ONE_OF_EACH} == ARCHITECTURES.keys()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_every_position_agrees_with_transformers(tiny, case, backend):
    assert errors(tiny(case).logits(backend), tiny(case).expected).max() < CLOSE


@pytest.mark.parametrize("case", CASES if torch.cuda.is_available() else SLOWLY_INTERPRETED)
def test_triton_agrees_with_transformers(tiny, case):
    tokens = tiny(case).tokens[: None if torch.cuda.is_available() else WINDOW + 2]
    actual = all_logits(tiny(case).hold("triton"), tokens, CONTEXT)
    assert usual_error(actual, tiny(case).expected[: len(tokens)]) < NEAR


@pytest.mark.parametrize("case", CASES)
def test_llama_cpp_agrees_on_the_same_file(tiny, case):
    model = tiny(case)
    theirs = run_llama_cpp(model.path, model.tokens)
    for backend in BACKENDS:
        ours = model.logits(backend, without=LLAMA_CPP_LACKS.get(case, []))
        assert usual_error(ours, theirs) < NEAR


def changed(node, kind, change):
    """The layout with `change` made to everything of that kind in it."""

    @functools.cache
    def rope(original):  # layers share these, by identity
        return rebuilt(original)

    def visit(node):
        if isinstance(node, tuple):
            return tuple(map(visit, node))
        if isinstance(node, Rope):
            return rope(node)
        return rebuilt(node) if dataclasses.is_dataclass(node) else node

    def rebuilt(node):
        node = replace(node, **{name: visit(value) for name, value in vars(node).items()})
        return (
            replace(node, **(change(node) if callable(change) else change))
            if isinstance(node, kind)
            else node
        )

    return visit(node)


def bias_of(role):
    return Projection, lambda p: {"bias": None} if f".{role}." in p.matrix.name else {}


FEATURES = {
    **{f"{role} bias": bias_of(role) for role in ("attn_q", "attn_k", "attn_v", "attn_output")},
    **{f"{role} bias": bias_of(f"ffn_{role}") for role in ("gate", "up", "down", "gate_inp")},
    **{f"experts' {role} bias": bias_of(f"ffn_{role}_exps") for role in ("gate", "up", "down")},
    "layout": (Rope, lambda rope: {"halves": not rope.halves}),
    "partial rotation": (Rope, {"width": 32, "divisors": None, "short_divisors": None}),
    "scale": (Rope, {"scale": 1.0}),
    "divisors": (Rope, {"divisors": None}),
    "short divisors": (Rope, {"short_context": 0}),
    "long divisors": (Rope, {"short_context": 1 << 20}),
    "magnitude": (Rope, {"magnitude": 1.0}),
    "local base": (Rope, {"base": 500.0}),
    "YaRN's blend": (Rope, {"yarn": None}),
    "YaRN's truncation": (Yarn, lambda yarn: {"truncate": not yarn.truncate}),
    "YaRN's betas": (Yarn, {"fast": 32.0, "slow": 1.0}),
    "query norm": (SelfAttention, {"query_norm": None}),
    "key norm": (SelfAttention, {"key_norm": None}),
    "window": (SelfAttention, {"window": 0}),
    "exact window": (SelfAttention, lambda block: {"window": block.window and block.window + 1}),
    "full layers": (SelfAttention, {"window": WINDOW}),
    "score cap": (SelfAttention, {"cap": 0.0}),
    "sinks": (SelfAttention, {"sinks": None}),
    "attention's post-norm": (SelfAttention, {"post_norm": None}),
    "network's post-norm": (Layer, {"dense_post_norm": None}),
    "activation": (MLP, {"activation": Activation.SILU}),
    "embedding scale": (Architecture, {"embedding_scale": 1.0}),
    "logit cap": (Architecture, {"logit_cap": 0.0}),
    "score gain": (LatentAttention, {"scale": 64**-0.5}),
    "shared experts": (Layer, lambda layer: {"dense": None} if layer.experts else {}),
    "experts used": (ExpertRouting, lambda routing: {"used": routing.used - 1}),
    "normalisation": (ExpertRouting, lambda routing: {"normalize": not routing.normalize}),
    "routed scale": (ExpertRouting, {"scale": 1.0}),
    "sigmoid": (ExpertRouting, {"sigmoid": False}),
    "groups": (ExpertRouting, {"groups": 1, "groups_used": 1}),
    "groups' ranking": (ExpertRouting, lambda routing: {"group_best": 3 - routing.group_best}),
    "choice bias": (Experts, {"choice_bias": None}),
}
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
def test_leaving_out_any_one_feature_fails_the_comparison(tiny, case):
    model = tiny(case)
    for feature in NEEDED[case].split(", "):
        assert usual_error(model.logits(without=[feature]), model.expected) > FAR, feature


def test_the_planned_context_picks_longropes_factors_however_short_the_prompt(tiny):
    model = tiny("phi3")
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


@pytest.mark.parametrize("case", ONE_OF_EACH)
async def test_one_shard_and_three_give_the_same_bits(tiny, shards, case):
    await assert_one_answer(shards, tiny(case), tiny(case).path)


async def error_with_two_ranks(shards, model, path):
    """Of a prompt and three decoded tokens, against the unsplit model."""
    layers, prompt = architecture_of(path).layers, model.tokens[:70]
    with served_file(path) as location:
        location, groups = in_tp_groups(location, shards, key_type="f32", value_type="f32")
        async with coordinating(plan_for(location, groups, [0, layers], context=CONTEXT)) as coordinator:
            tokens, logits = zip(*await generate(coordinator, prompt, 4), strict=True)
    unsplit = all_logits(model.hold(path=path), [*prompt, *tokens[:-1]], CONTEXT)[-4:]
    return errors(np.frombuffer(b"".join(logits), np.float32).reshape(4, -1), unsplit)


@pytest.mark.parametrize("case", [case for case in CASES if "deepseek" not in case])
async def test_two_ranks_agree_with_the_unsplit_model(tiny, shards, case):
    assert (await error_with_two_ranks(shards, tiny(case), tiny(case).path)).max() < CLOSE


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
    subprocess.run(
        [llama_cpp("llama-quantize"), model.path, path, quantization, "1"], check=True, capture_output=True
    )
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
    subprocess.run(
        [llama_cpp("llama-quantize"), model.path, path, "Q4_K_M", "1"], check=True, capture_output=True
    )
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
def test_older_forms_of_a_file_give_the_same_answer(tiny, tmp_path, case, edit):
    model = tiny(case)
    path = rewrite(model.path, tmp_path / "older.gguf", edit)
    for backend in BACKENDS:
        assert errors(model.logits(backend, path), model.expected).max() < CLOSE
    if edit is join_keys_and_values:  # llama.cpp no longer loads the other
        assert usual_error(run_llama_cpp(path, model.tokens), model.expected) < NEAR
