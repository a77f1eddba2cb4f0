"""Checkpoints as their publishers ship them: quantised, nested in a larger model, or in older spellings."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from layerline.convert.conversion import convert
from layerline.errors import LayerlineError
from support.checkpoints import CASES, save_case
from support.llama_cpp_converter import convert_with_llama_cpp
from support.runtime import architecture_of


def converted(folder, quantization="F16"):
    convert(folder, folder / "model.gguf", quantization, name="tiny")
    return (folder / "model.gguf").read_bytes()


def tensors_of(folder):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(folder / "model.gguf").tensors}


def store(folder, tensors, drop=(), **settings):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in drop}))


def test_mxfp4_experts_are_carried_over_without_loss(tmp_path):
    plain = load_file(save_case(tmp_path, "gpt-oss") / "model.safetensors")
    packed, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = packed.pop(name).shape
        blocks = torch.randint(256, (count, rows, columns // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 128, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    store(tmp_path, plain)
    converted(tmp_path)
    expected = {name: np.array(t.data) for name, t in tensors_of(tmp_path).items() if "_exps.weight" in name}
    store(tmp_path, packed, quantization_config={"quant_method": "mxfp4"})
    converted(tmp_path, "Q8_0")
    found = tensors_of(tmp_path)
    assert len(expected) == 9
    for name, values in expected.items():
        assert found[name].tensor_type == gguf.GGMLQuantizationType.MXFP4
        assert np.array_equal(gguf.dequantize(found[name].data, found[name].tensor_type), values), name


def test_kimi_k3s_mxfp4_experts_are_those_that_llama_cpps_converter_writes(tmp_path):
    packed, generator = load_file(save_case(tmp_path, "kimi-k3") / "model.safetensors"), torch.Generator()
    for name in [name for name in packed if ".experts." in name]:
        rows, columns = packed.pop(name).shape
        for part, width in (("packed", columns // 2), ("scale", columns // 32)):
            packed[f"{name}_{part}"] = torch.randint(
                255, (rows, width), generator=generator, dtype=torch.uint8
            )
    scheme = {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"}
    store(tmp_path, packed, quantization_config=scheme)
    converted(tmp_path, "Q8_0")
    ours, theirs = (
        tensors_of(tmp_path),
        gguf.GGUFReader(convert_with_llama_cpp(tmp_path, tmp_path / "theirs")),
    )
    stacks = [tensor for tensor in theirs.tensors if "_exps" in tensor.name]
    assert len(stacks) == 12
    for stack in stacks:
        assert ours[stack.name].tensor_type == gguf.GGMLQuantizationType.MXFP4
        assert np.array_equal(ours[stack.name].data, stack.data), stack.name


def test_deepseeks_fp8_and_its_drafting_layer(tmp_path):
    # Wide enough for several slices of a tensor, and for blocks that are cut short.
    plain = load_file(save_case(tmp_path, "deepseek-v3", intermediate_size=2400) / "model.safetensors")
    packed, generator = dict(plain), torch.Generator().manual_seed(0)
    for name in [name for name in plain if "proj" in name]:
        rows, columns = plain[name].shape
        codes = torch.randint(256, (rows, columns), generator=generator, dtype=torch.uint8)
        packed[name] = codes.masked_fill(codes % 128 == 127, 0).view(torch.float8_e4m3fn)
        scales = packed[f"{name}_scale_inv"] = torch.rand(
            -(-rows // 128), -(-columns // 128), generator=generator
        )
        plain[name] = packed[name].float() * torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
    store(tmp_path, plain)
    expected = converted(tmp_path)
    store(
        tmp_path,
        packed | {"model.layers.3.enorm.weight": torch.ones(128)},
        quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    )
    assert converted(tmp_path) == expected

    del packed["model.layers.0.mlp.up_proj.weight_scale_inv"]
    store(tmp_path, packed)
    with pytest.raises(LayerlineError, match=r"up_proj.weight is F8_E4M3"):
        converted(tmp_path)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma3s_text_is_taken_out_of_the_model_with_vision(tmp_path, prefix):
    expected = converted(save_case(tmp_path, "gemma3"))
    text = json.loads((tmp_path / "config.json").read_text())
    for key in ("architectures", "rope_parameters", "layer_types", "eos_token_id", "rms_norm_eps"):
        del text[key]
    text |= {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 4.0}}
    whole = {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": text, "eos_token_id": 2}
    (tmp_path / "config.json").write_text(json.dumps(whole))
    tensors = {
        name.replace("model.", prefix): t for name, t in load_file(tmp_path / "model.safetensors").items()
    }
    store(tmp_path, tensors | {"vision_tower.vision_model.post_layernorm.bias": torch.ones(8)})
    assert converted(tmp_path) == expected


def test_phi3s_first_spelling_of_longrope(tmp_path):
    expected = converted(save_case(tmp_path, "phi3"))
    factors = {key: CASES["phi3"][1]["rope_parameters"][key] for key in ("short_factor", "long_factor")}
    store(
        tmp_path,
        load_file(tmp_path / "model.safetensors"),
        drop=["rope_parameters"],
        rope_scaling={"type": "su", **factors},
        rope_theta=500.0,
        partial_rotary_factor=0.75,
    )
    assert converted(tmp_path) == expected


def test_routers_and_biases_are_not_quantised(tmp_path):
    converted(save_case(tmp_path, "gpt-oss"), "Q4_0")
    types = {
        role: t.type.name for role, t in architecture_of(tmp_path / "model.gguf").layer_tensors(0).items()
    }
    assert types["ffn_up_exps.weight"] == "Q4_0"
    assert types["ffn_gate_inp.weight"] == types["ffn_up_exps.bias"] == "F32"


def test_a_config_with_a_byte_order_mark_gives_the_same_file(tmp_path):
    expected, path = converted(save_case(tmp_path, "qwen2")), tmp_path / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert converted(tmp_path) == expected
