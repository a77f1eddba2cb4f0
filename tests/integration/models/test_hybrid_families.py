"""What only the families with recurrent layers have: their state, and the forms that their files come in."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from layerline.convert.conversion import check_convertible, convert
from layerline.errors import LayerlineError
from layerline.protocol.plan import pages_for
from layerline.protocol.proto.layerline_pb2 import SequenceChunk, StateSlots
from layerline_shard.backends.batch import batch_of
from layerline_shard.backends.state_layout import StateCache
from support.checkpoints import save_case
from support.family_checkpoints import edit_checkpoint
from support.hybrid_checkpoints import HYBRID_CASES, add_qwen_predictor
from support.llama_cpp_converter import convert_with_llama_cpp
from support.runtime import architecture_of
from support.tiny import rewrite
from support.tiny_families import (
    CLOSE,
    CONTEXT,
    FAR,
    ROUNDED,
    Tiny,
    error_with_two_ranks,
    errors,
    llama_cpps_gguf,
    quantized,
    tiny_gguf,
    tiny_model,
    usual_error,
)

ONE_OF_EACH_RULE = ["qwen35moe", "kimi-linear", "nemotron-h-moe"]
JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def logits_after_a_break(model, at, forget):
    """Returns the logits from position `at`, where a second chunk starts. It may `forget` the state."""
    held, tokens = model.hold(), model.tokens
    for start, stop in ((0, at), (at, len(tokens))):
        pages, slots = range(pages_for(stop)), StateSlots(position=start)
        chunk = SequenceChunk(position=start, length=stop - start, pages=pages, state=slots)
        x = held.embed(np.array(tokens[start:stop]))
        held.run(range(held.architecture.layers), x, batch_of([chunk], CONTEXT))
        for layer in range(held.architecture.layers):
            if forget and isinstance(cache := next(iter(held.kv[layer]), None), StateCache):
                cache.state.zero_()
    return held.logits(x).numpy().copy()


@pytest.mark.parametrize("case", ONE_OF_EACH_RULE)
def test_the_state_carries_what_came_twenty_tokens_earlier(case):
    model, at = tiny_model(case), 56
    assert errors(logits_after_a_break(model, at, forget=False), model.expected[at:]).max() < CLOSE
    assert usual_error(logits_after_a_break(model, at, forget=True)[20:], model.expected[at + 20 :]) > FAR


def tensors_in(path):
    """Joins the pairs that llama.cpp's converter does for Qwen3.5, and ours keeps apart."""
    found = {t.name: gguf.dequantize(t.data, t.tensor_type).squeeze() for t in gguf.GGUFReader(path).tensors}
    for layer in [name.removesuffix("ssm_alpha.weight") for name in found if "ssm_alpha" in name]:
        for joined, parts in JOINED.items():
            found[f"{layer}{joined}.weight"] = np.concatenate(
                [found.pop(f"{layer}{p}.weight") for p in parts]
            )
    return found


def assert_same_tensors(ours, theirs, in_any_order=()):
    ours, theirs = tensors_in(ours), tensors_in(theirs)
    assert ours.keys() == theirs.keys()
    for name, values in theirs.items():
        if name.endswith(in_any_order):
            ours[name], values = np.sort(ours[name], axis=0), np.sort(values, axis=0)
        np.testing.assert_allclose(ours[name], values, rtol=1e-6, err_msg=name)


@pytest.mark.parametrize("case", ["qwen35", "qwen35moe", "nemotron-h-latent"])
def test_the_predictor_is_converted_as_llama_cpp_does_and_laid_out_whole(case):
    # That converter moves Nemotron's rows as it does Llama's, which without RoPE changes no score.
    moved = ("attn_q.weight", "attn_k.weight") if case.startswith("nemotron") else ()
    assert_same_tensors(tiny_gguf(case), llama_cpps_gguf(case), moved)
    model = architecture_of(llama_cpps_gguf(case))
    in_file = {tensor for name, tensor in model.tensors.items() if name.startswith(f"blk.{model.layers}.")}
    assert set(model.mtp.stored.values()) == in_file
    assert model.mtp.layer.caches == model.blocks[2].caches


def copy_of(case, tmp_path):
    return shutil.copytree(tiny_gguf(case).parent, tmp_path / case, ignore=shutil.ignore_patterns("*.gguf"))


def converted(folder, quantization="F16"):
    convert(folder, folder / "model.gguf", quantization, name="tiny")
    return folder / "model.gguf"


def test_qwen3_nexts_predictor_is_found_though_its_config_names_none(tmp_path):
    folder = copy_of("qwen3next", tmp_path)
    edit_checkpoint(folder, add_qwen_predictor)
    assert_same_tensors(converted(folder), convert_with_llama_cpp(folder, folder / "theirs.gguf"))
    assert architecture_of(folder / "model.gguf").mtp


@pytest.mark.parametrize("case", ["qwen35", "nemotron-h-latent"])
def test_a_fine_tune_that_has_dropped_the_predictor_converts_without_it(tmp_path, case):
    def drop(tensors, _):
        for name in [name for name in tensors if name.startswith("mtp.")]:
            del tensors[name]

    edit_checkpoint(folder := copy_of(case, tmp_path), drop)
    model, path = tiny_model(case), converted(folder)
    assert architecture_of(path).mtp is None
    assert np.array_equal(model.logits(path=path), model.logits())


@pytest.mark.parametrize("case", ["qwen3next", "kimi-linear", "nemotron-h-moe"])
def test_transformers_own_names_and_fused_tensors_give_the_same_file(tmp_path, case):
    folder = copy_of(case, tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)

    def as_in_memory(tensors, settings):
        assert tensors.keys() != model.state_dict().keys()
        tensors.clear()
        tensors |= model.state_dict()
        for key in ("linear_attn_config", "first_k_dense_replace", "full_attention_interval"):
            settings.pop(key, None)

    edit_checkpoint(folder, as_in_memory)
    assert converted(folder).read_bytes() == tiny_gguf(case).read_bytes()


def own_code(name):
    return {"auto_map": {"AutoModelForCausalLM": f"modeling.{name}ForCausalLM"}}


def with_config(case, tmp_path, dropped=(), **added):
    path = copy_of(case, tmp_path) / "config.json"
    settings = {key: value for key, value in json.loads(path.read_text()).items() if key not in dropped}
    path.write_text(json.dumps(settings | added))
    return path.parent


@pytest.mark.parametrize(
    ("case", "dropped", "added"),
    [
        ("qwen35moe", ["intermediate_size"], {"attn_output_gate": True, "mlp_only_layers": []}),
        ("qwen3next", ["layer_types", "rope_parameters"], {"rope_theta": 50.0, "rope_scaling": None}),
        (
            "kimi-linear",
            ["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"],
            own_code("KimiLinear") | {"head_dim": 72, "use_grouped_topk": True, "rope_theta": 1e4},
        ),
        (
            "nemotron-h-moe",
            ["layers_block_type", "mtp_layers_block_type", "head_dim"],
            own_code("NemotronH") | {"hybrid_override_pattern": "MEM*E", "attention_head_dim": 64},
        ),
    ],
)
def test_the_publishers_spelling_of_the_config_gives_the_same_file(tmp_path, case, dropped, added):
    folder = with_config(case, tmp_path, dropped, **added)
    assert converted(folder).read_bytes() == tiny_gguf(case).read_bytes()


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("qwen35moe", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen35moe", {"linear_num_key_heads": 5}, "12 heads cannot share 5 key heads"),
        ("qwen35moe", {"linear_num_value_heads": 1 << 30}, "linear_num_value_heads"),
        ("qwen35moe", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen35moe", {"rope_parameters": {"mrope_section": "all"}}, "mrope_section"),
        ("qwen3next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("qwen3next", {"linear_conv_kernel_dim": 100}, "spans 100 tokens"),
        ("kimi-linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi-linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ("kimi-linear", {"linear_attn_config": {"num_heads": 2}}, "one number of heads"),
        ("kimi-linear", {"linear_attn_config": {"kda_layers": [1]}, "layer_types": None}, "each layer"),
        ("kimi-linear", {"mlp_layer_types": ["sparse", "dense"] * 2}, "mlp_layer_types"),
        ("nemotron-h-moe", {"time_step_limit": [0.001, 100]}, "time_step_limit"),
        ("nemotron-h-moe", {"layers_block_type": ["moe", "mlp"]}, "dense layers beside"),
        ("nemotron-h-moe", {"layers_block_type": ["mamba", "conv"]}, "hybrid_override_pattern"),
        ("nemotron-h-moe", {"layers_block_type": ["mamba"] * 2000}, "num_hidden_layers"),
    ],
)
def test_a_config_that_a_gguf_cannot_hold_is_refused_before_the_weights(tmp_path, case, changes, message):
    with pytest.raises(LayerlineError, match=message):
        check_convertible(with_config(case, tmp_path, **changes))


def test_a_decay_that_overflows_is_refused(tmp_path):
    def spoil(tensors, _):
        tensors["model.layers.0.linear_attn.A_log"] = torch.full([8], 100.0)

    edit_checkpoint(folder := copy_of("qwen3next", tmp_path), spoil)
    with pytest.raises(LayerlineError, match="A_log holds a NaN or an infinity"):
        converted(folder)


@pytest.mark.parametrize("case", ONE_OF_EACH_RULE)
def test_what_llama_cpp_keeps_in_float_is_not_quantised(tmp_path, case):
    folder = copy_of(case, tmp_path)
    ours, theirs = (
        {name for name, tensor in architecture_of(path).tensors.items() if tensor.type.name == "F32"}
        for path in (converted(folder, "Q4_0"), convert_with_llama_cpp(folder, folder / "q.gguf", "q8_0"))
    )
    assert ours == theirs


def join_qwen3_nexts_projections(_, tensors):
    """The first files have the checkpoint's own tensor."""
    checkpoint = load_file(tiny_gguf("qwen3next").with_name("model.safetensors"))
    for layer in (0, 1, 3):
        del tensors[f"blk.{layer}.attn_qkv.weight"], tensors[f"blk.{layer}.attn_gate.weight"]
        name = f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"
        tensors[f"blk.{layer}.ssm_in.weight"] = checkpoint[name].numpy()


def join_kimis_keys_and_values(_, tensors):
    keys, values = tensors.pop("blk.2.attn_k_b.weight").swapaxes(1, 2), tensors.pop("blk.2.attn_v_b.weight")
    tensors["blk.2.attn_kv_b.weight"] = np.concatenate([keys, values], 1).reshape(-1, keys.shape[-1])


@pytest.mark.parametrize(
    ("case", "edit"),
    [("qwen3next", join_qwen3_nexts_projections), ("kimi-linear", join_kimis_keys_and_values)],
)
async def test_older_forms_of_a_file_give_the_same_answer(shards, tmp_path, case, edit):
    model, path = tiny_model(case), rewrite(llama_cpps_gguf(case), tmp_path / "older.gguf", edit)
    assert errors(model.logits(path=path), model.expected).max() < CLOSE
    assert (await error_with_two_ranks(shards, model, path)).max() < CLOSE


@pytest.mark.parametrize(
    ("case", "flags"), [("qwen35moe", ["--fuse-qkv", "--fuse-gate-up-exps"]), ("kimi-linear", ["--fuse-qkv"])]
)
@pytest.mark.long
async def test_the_converters_fused_tensors_give_the_same_answer(shards, tmp_path, case, flags):
    model, folder = tiny_model(case), tiny_gguf(case).parent
    path = convert_with_llama_cpp(folder, tmp_path / "fused.gguf", "f32", *flags)
    assert architecture_of(path).tensors.keys() != architecture_of(model.path).tensors.keys()
    assert errors(model.logits(path=path), model.expected).max() < CLOSE
    assert (await error_with_two_ranks(shards, model, path)).max() < CLOSE


# These have the published sizes of heads, so that a rank's runs of columns are whole K blocks.
_KIMI_HEADS = HYBRID_CASES["kimi-linear"].settings["linear_attn_config"] | {"head_dim": 128}
PUBLISHED_HEADS = {
    "qwen35": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128},
    "kimi-linear": {"linear_attn_config": _KIMI_HEADS, "v_head_dim": 128},
    "nemotron-h-moe": {"mamba_head_dim": 64, "ssm_state_size": 128, "head_dim": 128},
}


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.long] * (case != "qwen35")) for case in PUBLISHED_HEADS]
)
async def test_two_ranks_cut_k_types_between_their_blocks(shards, tmp_path, case):
    unquantised = converted(save_case(tmp_path, case, **PUBLISHED_HEADS[case]))
    path = quantized(unquantised, tmp_path / "quantized.gguf", "Q4_K_M")
    assert architecture_of(path).blocks[0].attention.output.matrix.type.name.endswith("_K")
    model = Tiny(path, tiny_model(case).tokens, expected=None)
    assert np.median(await error_with_two_ranks(shards, model, path)) < ROUNDED
