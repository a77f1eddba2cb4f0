"""The tiny models that have recurrent layers, and what it takes to save them as their publishers do."""

import json
from functools import partial

import torch

from support.family_case import Case
from support.family_checkpoints import edit_checkpoint

# With two ranks, each still has two key heads, so that tiled heads differ from neighbouring ones.
_QWEN = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "full_attention_interval": 3,
    "head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "partial_rotary_factor": 0.25},
}
_QWEN35 = _QWEN | {
    "mtp_num_hidden_layers": 1,
    "rope_parameters": _QWEN["rope_parameters"] | {"mrope_section": [3, 3, 2], "mrope_interleaved": True},
}
_QWEN_EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
_KIMI = {
    "num_hidden_layers": 4,
    "num_key_value_heads": 4,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4],
        "full_attn_layers": [3],
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    },
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "mla_use_nope": True,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "num_experts": 8,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "moe_router_activation_func": "sigmoid",
}
_NEMOTRON = {
    "head_dim": 64,
    "mamba_num_heads": 8,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 4,
    "chunk_size": 32,
}
_DENSE_PATTERN = "M-M*-"
_NEMOTRON_EXPERTS = _NEMOTRON | {
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 96,
    "routed_scaling_factor": 2.5,
}

_QWEN_NEEDS = (
    "tiled heads, decay and beta, decay's bias, gate's function, gate's place, "
    "layout, half rotation, query norm, key norm, output gate"
)
_QWEN_EXPERTS_NEED = f"{_QWEN_NEEDS}, experts used, normalisation, shared experts, shared expert's gate"
_SIGMOID_EXPERTS_NEED = "sigmoid, choice bias, normalisation, routed scale, shared experts, experts used"
_NEMOTRON_NEEDS = (
    "tiled heads, norm's groups, gate's function, gate's place, convolution's bias, decay's bias, skip, "
    "no RoPE, squared ReLU"
)
_QWEN35_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 128,
}


def _distribution(name):
    if name.endswith("A_log"):
        return -3, 1.2  # A token then takes about 4% off the state, and ten times more or less in some heads.
    if name.endswith(".D"):
        return 1, 0.25
    return (0, 1) if name.endswith("embeddings.weight") else None


def _qwen_distribution(name):
    return (0, 0.25) if "norm" in name and "linear_attn" not in name else _distribution(name)


def turned_over(tensors, source, target):
    """transformers has no predictor, so its layers are the model's, with the rows in another order."""
    return {name.replace(source, target): t.flip(0) for name, t in tensors.items() if name.startswith(source)}


def _predictor_inputs(hidden, projection, norms, mean):
    generator = torch.Generator().manual_seed(1)
    own = {projection: torch.randn(hidden, 2 * hidden, generator=generator) * (2 * hidden) ** -0.5}
    own |= {norm: mean + torch.randn(hidden, generator=generator) / 4 for norm in norms}
    return {f"mtp.{name}.weight": tensor.half().float() for name, tensor in own.items()}


def add_qwen_predictor(tensors, _):
    (name,) = (name for name in tensors if name.endswith("layers.2.input_layernorm.weight"))
    norms = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    tensors |= turned_over(tensors, name.removesuffix("input_layernorm.weight"), "mtp.layers.0.")
    tensors |= _predictor_inputs(len(tensors[name]), "fc", norms, 0)


def _finish_qwen35(folder):
    edit_checkpoint(folder, add_qwen_predictor)
    keep_tokenizers_size(folder)


def keep_tokenizers_size(folder):
    """llama.cpp's converter reads the tokenizer as Qwen's, which would add a padding token of its own."""
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"pad_token": "<unk>"}))


def _add_nemotron_predictor(tensors, settings):
    norms = "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"
    tensors |= turned_over(tensors, "backbone.layers.2.", "mtp.layers.0.")
    tensors |= turned_over(tensors, "backbone.layers.3.", "mtp.layers.1.")
    tensors |= _predictor_inputs(settings["hidden_size"], "layers.0.eh_proj", norms, 1)


def name_kimis_dense_layer(tensors, _):
    """transformers saves it under the experts' name."""
    for name in [name for name in tensors if ".layers.0.block_sparse_moe." in name]:
        tensors[name.replace("block_sparse_moe", "mlp")] = tensors.pop(name)


def _publish_dense_nemotron(_, settings):
    """llama.cpp's converter must read this config as it is: transformers would give it experts by default."""
    for key in ("model_type", "layers_block_type", "n_routed_experts", "num_experts_per_tok"):
        del settings[key]
    del settings["n_group"], settings["topk_group"]
    settings |= {"hybrid_override_pattern": _DENSE_PATTERN, "num_hidden_layers": len(_DENSE_PATTERN)}
    settings["time_step_limit"] = [0.0, float("inf")]


HYBRID_CASES = {
    "qwen35": Case(
        "Qwen3_5Text",
        _QWEN35 | {"tie_word_embeddings": True},
        _QWEN_NEEDS,
        wrapper=("Qwen3_5", {"vision_config": _QWEN35_VISION, "tie_word_embeddings": True}),
        distribution=_qwen_distribution,
        finish=_finish_qwen35,
    ),
    "qwen35moe": Case(
        "Qwen3_5MoeText",
        _QWEN35 | _QWEN_EXPERTS | {"linear_num_value_heads": 12},
        _QWEN_EXPERTS_NEED,
        distribution=_qwen_distribution,
        finish=_finish_qwen35,
    ),
    "qwen3next": Case(
        "Qwen3Next",
        _QWEN | _QWEN_EXPERTS,
        _QWEN_EXPERTS_NEED,
        distribution=_qwen_distribution,
        flags=("--no-mtp",),
    ),
    "kimi-linear": Case(
        "KimiLinear",
        _KIMI,
        "order of convolutions, order of channels, decay and gate, gate's function, gate's place, "
        f"no latent RoPE, {_SIGMOID_EXPERTS_NEED}",
        distribution=_distribution,
        finish=partial(edit_checkpoint, edit=name_kimis_dense_layer),
    ),
    "nemotron-h": Case(
        "NemotronH",
        _NEMOTRON | {"hybrid_override_pattern": _DENSE_PATTERN, "conv_kernel": 3, "rms_norm_eps": 1e-5},
        _NEMOTRON_NEEDS,
        distribution=_distribution,
        finish=partial(edit_checkpoint, edit=_publish_dense_nemotron),
    ),
    "nemotron-h-moe": Case(
        "NemotronH",
        _NEMOTRON_EXPERTS | {"hybrid_override_pattern": "MEM*E", "norm_eps": 1e-5},
        f"{_NEMOTRON_NEEDS}, {_SIGMOID_EXPERTS_NEED}",
        distribution=_distribution,
    ),
    "nemotron-h-latent": Case(
        "NemotronH",
        _NEMOTRON_EXPERTS
        | {"hybrid_override_pattern": "ME*EM", "moe_latent_size": 64, "num_nextn_predict_layers": 1},
        f"latent space, {_SIGMOID_EXPERTS_NEED}",
        distribution=_distribution,
        finish=partial(edit_checkpoint, edit=_add_nemotron_predictor),
        needs_new_llama_cpp=True,
    ),
}
