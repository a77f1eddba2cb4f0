"""The tiny models without recurrent layers that llama.cpp's own converter writes, as well as ours."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.family_case import ORIGINAL_CONTEXT, WINDOW, Case

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 50.0,
    "factor": 8.0,
    "original_max_position_embeddings": ORIGINAL_CONTEXT,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA4 = {
    "head_dim": 32,
    "global_head_dim": 64,
    "pad_token_id": 0,
    "sliding_window": WINDOW,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
        _SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
}
_GEMMA4_NEEDS = (
    "layout, window, exact window, full layers, divisors, local base, query norm, key norm, value norm, "
    "unscaled scores, attention's post-norm, network's post-norm, output scale, embedding scale, logit cap, "
    "activation"
)
_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "n_group": 1,
    "topk_group": 1,
}
EXPERTS_NEED = "sigmoid, choice bias, normalisation, routed scale, shared experts, experts used"
LATENT = _EXPERTS | {
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "scoring_func": "sigmoid",
}
_GLM_PREDICTOR = {"num_nextn_predict_layers": 1}


def _gemma4_distribution(name):
    if "q_norm" in name:
        return 0.2, 0.05  # Nothing else scales the scores down.
    if name.endswith("router.scale"):
        return 12, 4
    if name.endswith("layer_scalar"):
        return 0.7, 0.1
    return (1, 0.25) if "norm" in name or name.endswith("per_expert_scale") else None


def _muse_distribution(name):
    if "embed_tokens" in name:
        return 0, 0.3
    if "down_proj" in name:
        return 0, 2e-4  # Only so small a result shows the epsilon of the norm after it.
    return (0, 0.25) if "layernorm" in name else None


def edit_checkpoint(folder, edit):
    """Saves the checkpoint again after `edit(tensors, settings)` has changed either dictionary."""
    tensors, settings = (
        load_file(folder / "model.safetensors"),
        json.loads((folder / "config.json").read_text()),
    )
    edit(tensors, settings)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))


def add_glm_predictor(tensors, settings):
    """transformers has no such layer, so this one is the last layer's weights in another order."""
    stem = "model.language_model" if "text_config" in settings else "model"
    settings = settings.get("text_config", settings)
    last, hidden = settings["num_hidden_layers"] - 1, settings["hidden_size"]
    source, generator = f"{stem}.layers.{last}.", torch.Generator().manual_seed(1)
    own = {name.removeprefix(source): t.flip(0) for name, t in tensors.items() if name.startswith(source)}
    own = {name: tensor for name, tensor in own.items() if not name.startswith("hc_")}  # It has one stream.
    own["eh_proj.weight"] = torch.randn(hidden, 2 * hidden, generator=generator) * (2 * hidden) ** -0.5
    for name in ("enorm", "hnorm", "shared_head.norm"):
        own[f"{name}.weight"] = 1 + torch.randn(hidden, generator=generator) / 4
    own["embed_tokens.weight"] = tensors[f"{stem}.embed_tokens.weight"].clone()
    own["shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    tensors |= {f"{stem}.layers.{last + 1}.{name}": tensor.half().float() for name, tensor in own.items()}
    settings |= _GLM_PREDICTOR


def _add_unread_kv(tensors, _):
    """Google's checkpoints have key and value weights in the layers that share KV."""
    for name in [name for name in tensors if ".self_attn.k_" in name or ".self_attn.v_" in name]:
        for source in (2, 3):
            if f".layers.{source}." in name:
                tensors[name.replace(f".layers.{source}.", f".layers.{source + 2}.")] = -tensors[name]


FAMILY_CASES = {
    "smollm3": Case(
        "SmolLM3",
        {"num_hidden_layers": 4, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        "layout, layers without RoPE",
        distribution=lambda name: (0, 0.1) if "embed_tokens" in name else None,
    ),
    "mistral3": Case(
        "Ministral3",
        {"head_dim": 64, "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3}},
        "layout, scale, YaRN's blend, YaRN's multiplier, query scale, query scale's period",
        wrapper=("Mistral3", {"vision_config": _VISION | {"head_dim": 16}, "tie_word_embeddings": False}),
    ),
    "gemma4": Case(
        "Gemma4Text",
        _GEMMA4
        | {
            "num_hidden_layers": 6,
            "layer_types": [_SLIDING, _FULL] * 3,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 330,
        },
        f"{_GEMMA4_NEEDS}, KV's source, per-layer inputs, per-layer order",
        wrapper=("Gemma4", {}),
        distribution=_gemma4_distribution,
        finish=lambda folder: edit_checkpoint(folder, _add_unread_kv),
    ),
    "gemma4-moe": Case(
        "Gemma4Text",
        _GEMMA4
        | {
            "layer_types": [_SLIDING, _SLIDING, _FULL],
            "num_key_value_heads": 4,
            "num_global_key_value_heads": 2,
            "attention_k_eq_v": True,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 3,
            "moe_intermediate_size": 64,
        },
        f"{_GEMMA4_NEEDS}, experts' scales, experts' norm, router's norm, experts' post-norm, "
        "sum's post-norm, experts used, order of fused experts",
        distribution=_gemma4_distribution,
    ),
    "glm4moe": Case(
        "Glm4Moe",
        _EXPERTS
        | {
            "head_dim": 64,
            "attention_bias": True,
            "use_qk_norm": True,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.5},
        },
        f"layout, half rotation, query norm, key norm, attn_q bias, attn_v bias, {EXPERTS_NEED}",
        finish=lambda folder: edit_checkpoint(folder, add_glm_predictor),
    ),
    "glm-flash": Case(
        "Glm4MoeLite",
        LATENT | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        f"layout, {EXPERTS_NEED}",
        finish=lambda folder: edit_checkpoint(folder, add_glm_predictor),
        needs_new_llama_cpp=True,  # for the predictor's tensors
    ),
    "kimi-k2": Case(
        "DeepseekV3",
        LATENT | {"rope_parameters": _YARN | {"beta_fast": 1.0, "beta_slow": 1.0}},
        f"layout, score gain, YaRN's blend, YaRN's betas, {EXPERTS_NEED}",
        llama_cpp_lacks="YaRN's betas",
    ),
    "minimax-m2": Case(
        "MiniMaxM2",
        {
            "head_dim": 64,
            "rotary_dim": 32,
            "num_local_experts": 8,
            "num_experts_per_tok": 3,
            "scoring_func": "sigmoid",
            "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        },
        "layout, half rotation, query norm, key norm, norms across heads, sigmoid, choice bias, "
        "normalisation",
    ),
    "muse-glimmer": Case(
        "MuseGlimmerText",
        {
            "num_hidden_layers": 4,
            "head_dim": 32,
            "sliding_window": WINDOW,
            "qk_scale_factor": 1.5,
            "output_multiplier": 0.5,
            "final_logit_softcapping": 1.0,
            "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
        },
        "layout, window, exact window, full layers, layers without RoPE, query norm, key norm, output gate, "
        "attention's post-norm, network's post-norm, post-norms' epsilon, embedding norm, logit scale, "
        "logit cap",
        wrapper=(
            "MuseGlimmer",
            {"vision_config": _VISION, "out_hidden_size": 128, "projector_hidden_size": 32},
        ),
        distribution=_muse_distribution,
        needs_new_llama_cpp=True,
    ),
}
