"""The factors that NVFP4 and FP8 files keep beside their matrices, in `.scale` tensors."""

import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from layerline.errors import LayerlineError
from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import TensorInfo
from layerline.models.registry import read_architecture
from support.checkpoints import save_case
from support.family_checkpoints import edit_checkpoint
from support.llama_cpp_converter import convert_with_llama_cpp
from support.requirements import new_llama_cpp
from support.runtime import all_logits, header_of
from support.tiny import rewrite, write_tiny_model
from support.tiny_families import (
    CLOSE,
    CONTEXT,
    EVERY_FAMILY,
    error_with_two_ranks,
    errors,
    judged,
    run_llama_cpp,
    tiny_gguf,
    tiny_model,
    usual_error,
)

# llama.cpp reads a scale for each of these.
SCALED_BY_LLAMA_CPP = re.compile(
    r"(output|blk\.\d+\.(attn_(q|k|v|qkv|gate|output)|ffn_(gate|up|down|gate_up)(_exps|_shexp)?"
    r"|ssm_(in|out|alpha|beta)))\.weight"
)
# Between them these take apart every kind of fused tensor.
FUSING = ["phi3", "gemma4-moe", "qwen3next", "nemotron-h-latent"]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def read_with(header, name, count):
    tensors = header.tensors | {name: TensorInfo(name, (count,), TensorType.F32, 0)}
    return read_architecture(replace(header, tensors=tensors))


def takes_a_scale(header, matrix):
    name = matrix.name.replace(".weight", ".scale")
    if name in header.tensors and header.tensors[name].shape != (matrix.rows // matrix.shape[-2],):
        return False
    try:
        read_with(header, name, matrix.rows // matrix.shape[-2])
    except LayerlineError:
        return False
    return True


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.long] * (case not in FUSING)) for case in EVERY_FAMILY]
)
def test_every_scale_that_a_family_accepts_is_applied(case, tmp_path):
    header, rng = header_of(tiny_gguf(case)), np.random.default_rng(0)
    matrices = [t for t in header.tensors.values() if len(t.shape) > 1 and t.name.endswith(".weight")]
    scaled = [matrix.name for matrix in matrices if takes_a_scale(header, matrix)]
    assert set(filter(SCALED_BY_LLAMA_CPP.fullmatch, header.tensors)) <= set(scaled)

    def take_out_scales(_, tensors):
        for name in scaled:
            factors = rng.choice([1 / 4, 1 / 2, 2, 4], tensors[name].shape[:-2] or 1).astype(np.float32)
            tensors[name] = (tensors[name] / factors.reshape(-1, 1, 1)).reshape(tensors[name].shape)
            scale = name.replace(".weight", ".scale")
            tensors[scale] = factors * tensors.get(scale, 1)

    model = tiny_model(case)
    path = rewrite(model.path, tmp_path / "scaled.gguf", take_out_scales)
    assert errors(model.logits(path=path), model.expected).max() < CLOSE


@pytest.mark.parametrize(
    ("name", "count"), [("token_embd.scale", 1), ("output.scale", 1), ("blk.0.attn_q.scale", 64)]
)
def test_a_scale_that_would_not_be_applied_is_refused(name, count, tmp_path):
    header = header_of(write_tiny_model(tmp_path / "tied.gguf", layers=1))
    with pytest.raises(LayerlineError, match=f"tensor '{name}' is not part of"):
        read_with(header, name, count)


def as_fp8(weight):
    """Returns a matrix's tensors as NVIDIA's Model Optimizer stores them, and the values that they mean."""
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def as_nvfp4(weight):
    blocks, overall = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
    scales = (blocks.abs().amax(2) / 6 / overall).to(torch.float8_e4m3fn)
    steps = scales.float()[..., None] * overall
    codes = ((blocks.abs() / steps)[..., None] - E2M1).abs().argmin(-1)
    pairs = (codes + 8 * (blocks < 0)).to(torch.uint8).view(len(weight), -1, 2)
    stored = {"weight": pairs[..., 0] | pairs[..., 1] << 4, "weight_scale": scales, "weight_scale_2": overall}
    return stored, (E2M1[codes] * blocks.sign() * steps).flatten(1)


@pytest.fixture(
    scope="module", params=[("NVFP4", "NVFP4", as_nvfp4), ("FP8", "F8_E4M3", as_fp8)], ids=lambda p: p[0]
)
def packed(request, tmp_path_factory):
    """Returns a model with transformers' logits for its decoded weights, and llama.cpp's packed file of it.

    It has biases, a dense layer, and routed and shared experts.
    """
    (algorithm, kind, pack), stored = request.param, {}
    folder = save_case(
        tmp_path_factory.mktemp("decoded"), "glm4moe", intermediate_size=128, moe_intermediate_size=128
    )

    def decode(tensors, _):
        for name in list(tensors):
            if re.fullmatch(r"lm_head.weight|model.layers.[012].*_proj.weight", name):
                own, tensors[name] = pack(tensors[name])
                own["input_scale"] = torch.tensor(0.3)
                stored.update({name.removesuffix("weight") + end: one for end, one in own.items()})
        stored.update({f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.1) for x in "kv"})

    def encode(tensors, settings):
        tensors |= stored
        settings["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}

    edit_checkpoint(folder, decode)
    source = shutil.copytree(folder, tmp_path_factory.mktemp("packed") / "m")
    edit_checkpoint(source, encode)
    path = convert_with_llama_cpp(source, source / "m.gguf", "auto")
    tensors = header_of(path).tensors
    for stem in ("output", "blk.0.attn_q", "blk.0.ffn_up", "blk.1.ffn_down_exps", "blk.1.ffn_gate_shexp"):
        assert tensors[f"{stem}.weight"].type.name == kind
        assert {f"{stem}.scale", f"{stem}.input_scale", "blk.0.attn_k.k_scale"} <= set(tensors)
    return judged(folder), path


def test_a_packed_checkpoint_agrees_with_transformers(packed):
    model, path = packed
    assert errors(model.logits("reference", path), model.expected).max() < CLOSE
    assert (
        usual_error(model.logits("native", path), model.expected) < 0.06
    )  # It rounds activations to 8 bits.


@pytest.mark.long
def test_triton_agrees_on_a_packed_checkpoint(packed):
    model, path = packed
    for count in (1, 6):
        actual = all_logits(model.hold("triton", path), model.tokens[:count], CONTEXT)
        assert usual_error(actual, model.expected[:count]) < 0.06  # as for the native backend


@pytest.mark.long
def test_llama_cpp_agrees_on_a_packed_checkpoint(packed):
    model, path = packed
    assert (
        usual_error(model.logits("reference", path), run_llama_cpp(path, model.tokens, new_llama_cpp)) < 0.06
    )


async def test_two_ranks_agree_on_a_packed_checkpoint(shards, packed):
    assert np.median(await error_with_two_ranks(shards, *packed)) < 0.03
