"""The newer families' checkpoints in the other forms that publishers ship, and those that are refused."""

import json
import shutil

import gguf
import pytest
import torch

from layerline.convert.conversion import check_convertible, convert
from layerline.errors import LayerlineError
from support.family_checkpoints import edit_checkpoint
from support.runtime import architecture_of
from support.tiny_families import CLOSE, errors, judged, tiny_gguf


def edited(folder, case, edit):
    shutil.copytree(tiny_gguf(case).parent, folder, dirs_exist_ok=True)
    edit_checkpoint(folder, edit)
    return folder


def converted(folder):
    convert(folder, folder / "model.gguf", "F16", name="tiny")
    return (folder / "model.gguf").read_bytes()


def fuse_experts(tensors, settings):
    for layer in (1, 2):
        stacks = {
            role: torch.stack(
                [tensors.pop(f"model.layers.{layer}.mlp.experts.{i}.{role}_proj.weight") for i in range(8)]
            )
            for role in ("gate", "up", "down")
        }
        tensors[f"model.layers.{layer}.mlp.experts.gate_up_proj"] = torch.cat(
            [stacks["gate"], stacks["up"]], 1
        )
        tensors[f"model.layers.{layer}.mlp.experts.down_proj"] = stacks["down"]


def wrap_as_kimi_k25(tensors, settings):
    for name in list(tensors):
        tensors[f"language_model.{name}"] = tensors.pop(name)
    tensors |= {
        "vision_tower.patch_embed.proj.weight": torch.ones(8),
        "mm_projector.proj.0.bias": torch.ones(8),
    }
    text, name = dict(settings), "KimiK25ForConditionalGeneration"
    settings.clear()
    settings |= {"architectures": [name], "auto_map": {"AutoModelForCausalLM": f"modeling_kimi_k25.{name}"}}
    settings["text_config"] = text | {"model_type": "kimi_k2", "num_nextn_predict_layers": 0}


def spell_gemma4_as_at_first(_, settings):
    del settings["per_layer_config"]
    settings |= {
        "global_head_dim": 64,
        "num_global_key_value_heads": 2,
        "use_bidirectional_attention": "vision",
    }
    settings["expert_intermediate_size"] = settings.pop("moe_intermediate_size")


def spell_minimax_as_published(_, settings):
    settings["rope_theta"] = settings.pop("rope_parameters")["rope_theta"]
    settings.pop("partial_rotary_factor", None)
    settings |= {"use_qk_norm": True, "qk_norm_type": "per_layer", "use_mtp": True, "num_mtp_modules": 3}
    settings["auto_map"] = {"AutoModelForCausalLM": "modeling_minimax_m2.MiniMaxM2ForCausalLM"}


@pytest.mark.parametrize(
    ("case", "edit"),
    [
        ("kimi-k2", fuse_experts),
        ("kimi-k2", wrap_as_kimi_k25),
        ("gemma4-moe", spell_gemma4_as_at_first),
        ("minimax-m2", spell_minimax_as_published),
    ],
)
def test_another_form_of_a_checkpoint_gives_the_same_file(tmp_path, case, edit):
    assert converted(edited(tmp_path, case, edit)) == tiny_gguf(case).read_bytes()


def test_kimis_experts_in_groups_of_four_bits(tmp_path):
    generator, plain = torch.Generator().manual_seed(0), {}

    def pack(tensors, settings):
        for name in [name for name in tensors if ".experts." in name]:
            rows, columns = tensors.pop(name).shape
            values = torch.randint(-8, 8, (rows, columns), generator=generator)
            scales = torch.rand(rows, columns // 32, generator=generator).bfloat16()
            words = ((values + 8).view(rows, -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
            tensors |= {f"{name}_packed": words, f"{name}_scale": scales}
            tensors[f"{name}_shape"] = torch.tensor([rows, columns])
            plain[name] = values * scales.float().repeat_interleave(32, 1)
        weights = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, "type": "int"}
        settings["quantization_config"] = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        }
        wrap_as_kimi_k25(tensors, settings)

    found = converted(packed := edited(tmp_path / "packed", "kimi-k2", pack))
    assert found == converted(edited(tmp_path / "plain", "kimi-k2", lambda tensors, _: tensors.update(plain)))
    config = packed / "config.json"
    config.write_text(config.read_text().replace('"symmetric": true', '"symmetric": false'))
    with pytest.raises(LayerlineError, match="sets quantization_config"):
        check_convertible(packed)


def test_ministrals_fp8_with_one_scale_for_a_matrix(tmp_path):
    plain = {}

    def pack(tensors, settings):
        for name in [name for name in tensors if "language_model" in name and "_proj" in name]:
            scale = (tensors[name].abs().max() / 400).bfloat16()
            tensors[name] = (tensors[name] / scale.float()).to(torch.float8_e4m3fn)
            tensors |= {
                f"{name}_scale_inv": scale,
                name.replace(".weight", ".activation_scale"): scale.clone(),
            }
            plain[name] = tensors[name].float() * scale.float()
        settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": None}

    found = converted(edited(tmp_path / "packed", "mistral3", pack))
    assert len(plain) == 21
    assert found == converted(
        edited(tmp_path / "plain", "mistral3", lambda tensors, _: tensors.update(plain))
    )


def test_mistral_mediums_yarn_has_a_zero_for_what_it_does_not_set(tmp_path):
    def unset(_, settings):
        settings["text_config"]["rope_parameters"] |= {"mscale_all_dim": 0.0, "llama_4_scaling_beta": 0}

    model = judged(edited(tmp_path, "mistral3", unset))
    assert errors(model.logits(), model.expected).max() < CLOSE


def test_a_wrapper_may_tie_the_head_of_a_text_model_that_does_not(tmp_path):
    def tie(tensors, settings):
        del settings["tie_word_embeddings"], tensors[next(name for name in tensors if "lm_head" in name)]

    converted(edited(tmp_path, "mistral3", tie))
    assert architecture_of(tmp_path / "model.gguf").tied


@pytest.mark.parametrize("case", ["glm4moe", "glm-flash"])
def test_a_predictor_is_converted_without_its_copies_of_the_tables_or_else_left_out(tmp_path, case):
    model = architecture_of(tiny_gguf(case))
    assert (model.layers, model.mtp.embedding, model.mtp.output) == (3, model.embedding, model.output)

    def drop(tensors, _):
        for name in [name for name in tensors if name.startswith("model.layers.3.")]:
            del tensors[name]

    converted(edited(tmp_path, case, drop))
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields[f"{model.name}.block_count"].contents() == 3


@pytest.mark.parametrize(
    ("case", "key", "value"),
    [
        ("smollm3", "no_rope_layers", [1, 0, 1, 0]),
        ("smollm3", "use_sliding_window", True),
        ("mistral3", "model_type", "mistral4"),
        ("mistral3", "sliding_window", 64),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "layer_types", ["sliding_attention"] * 6),
        ("gemma4", "num_kv_shared_layers", 6),
        (
            "gemma4",
            "per_layer_config",
            {"1": {"head_dim": 128}, "3": {"head_dim": 64}, "5": {"head_dim": 64}},
        ),
        ("gemma4-moe", "top_k_experts", None),
        ("glm-flash", "mlp_layer_types", ["sparse", "dense", "sparse"]),
        ("minimax-m2", "qk_norm_type", "per_head"),
        ("muse-glimmer", "layer_rope_theta", [50.0] * 4),
        ("muse-glimmer", "post_norm_eps", 1e-5),
    ],
)
def test_what_a_gguf_cannot_say_is_refused_before_the_weights_are_read(tmp_path, case, key, value):
    settings = json.loads((tiny_gguf(case).parent / "config.json").read_text())
    settings.get("text_config", settings)[key] = value
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(LayerlineError, match=key):
        check_convertible(tmp_path)
