"""Tiny models, given the keys and tensors that Ollama's converter writes, and judged by transformers."""

import numpy as np
import pytest

from layerline.errors import LayerlineError
from layerline.models.gguf_header import Header
from layerline.models.registry import read_architecture
from support.tiny import rewrite
from support.tiny_families import CLOSE, errors, tiny_model

SECTIONS = [11, 11, 10]
SPARE = np.ones((8, 8), np.float32)


def rename(tensors, usual, own):
    names = [name for name in tensors if name.endswith(usual)]
    assert names
    for name in names:
        tensors[name.removesuffix(usual) + own] = tensors.pop(name)


def qwen3next(keys, tensors):
    recurrent = keys["attention.recurrent_layers"]
    keys["attention.head_count_kv"] = [0 if own else keys["attention.head_count_kv"] for own in recurrent]
    keys["norm_top_k_prob"] = True
    rename(tensors, "ssm_dt.bias", "ssm_dt")
    tensors |= {"mtp.fc.weight": SPARE, "mtp.layers.0.mlp.experts.0.up_proj.weight": SPARE}


def qwen35moe(keys, tensors):
    qwen3next(keys, tensors)
    keys |= dict.fromkeys(["mrope_sections", "rope.mrope_section", "rope.dimension_sections"], SECTIONS)
    keys |= {"image_token_id": 248056, "vision_start_token_id": 248053, "vision_end_token_id": 248054}
    keys |= {"rope.mrope_interleaved": True, "ssm.v_head_reordered": True}
    keys |= {"feed_forward_length": 0, "vision.block_count": 27}
    tensors["v.blk.0.attn_q.weight"] = SPARE


def gemma4(_, tensors):
    rename(tensors, "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")
    tensors["model.vision_tower.std_bias"] = SPARE


def mistral3(keys, _):
    for key in ("attn_factor", "yarn_truncate"):
        del keys[f"rope.scaling.{key}"]
    for end in ("fast", "slow"):
        keys[f"rope.scaling.beta_{end}"] = keys.pop(f"rope.scaling.yarn_beta_{end}")
    keys |= {"rope.scaling_beta": keys.pop("attention.temperature_scale")}
    keys |= {"rope.scaling.mscale": 1.0, "rope.scaling.mscale_all_dim": 1.0}
    keys |= {"image_token_index": 10, "spatial_merge_size": 2, "mm.projector_bias": False}


def nemotron(keys, tensors):
    del keys["moe_latent_size"]
    rename(tensors, "ffn_latent_down.weight", "ffn_latent_in.weight")
    rename(tensors, "ffn_latent_up.weight", "ffn_latent_out.weight")
    tensors["mtp.layers.1.mixer.experts.0.up_proj.weight"] = SPARE


EDITS = {
    "qwen3next": qwen3next,
    "qwen35moe": qwen35moe,
    "gemma4-moe": gemma4,
    "mistral3": mistral3,
    "nemotron-h-latent": nemotron,
}


@pytest.mark.parametrize("case", EDITS)
def test_ollamas_form_gives_the_same_logits(tmp_path, case):
    def edit(metadata, tensors):
        prefix = metadata["general.architecture"] + "."
        keys = {
            key.removeprefix(prefix): metadata.pop(key) for key in list(metadata) if key.startswith(prefix)
        }
        EDITS[case](keys, tensors)
        metadata.update({prefix + key: value for key, value in keys.items()})

    model = tiny_model(case)
    path = rewrite(model.path, tmp_path / "ollama.gguf", edit)
    assert errors(model.logits(path=path), model.expected).max() < CLOSE


@pytest.mark.parametrize("name", ["glm4moelite", "nemotron_h_omni"])
def test_an_architecture_that_only_ollama_has_is_named_as_such(name):
    with pytest.raises(LayerlineError, match="Ollama's own form"):
        read_architecture(Header({"general.architecture": name}, {}))
