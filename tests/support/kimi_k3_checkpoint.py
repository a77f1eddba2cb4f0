"""A tiny Kimi K3. transformers has no class for it, so it is a Kimi Linear with what K3 adds."""

import re
from functools import partial

import torch

from support.family_case import Case
from support.family_checkpoints import edit_checkpoint
from support.hybrid_checkpoints import HYBRID_CASES, name_kimis_dense_layer

_LINEAR = HYBRID_CASES["kimi-linear"]
_LATENT = 64
# The limits are far lower than the published ones, so that a tiny model's values reach them.
_OWN_SETTINGS = {
    "hidden_act": "situ",
    "activation_situ_beta": 1.0,
    "activation_situ_linear_beta": 1.5,
    "attn_res_block_size": 2,
    "routed_expert_hidden_size": _LATENT,
    "model_type": "kimi_linear",
}


def _as_k3(tensors, settings):
    name_kimis_dense_layer(tensors, settings)
    generator, hidden = torch.Generator().manual_seed(1), settings["hidden_size"]
    heads, linear = settings["num_attention_heads"], settings["linear_attn_config"]

    def add(name, *shape, mean=0.0, spread=None):
        values = torch.randn(shape, generator=generator) * (spread or shape[-1] ** -0.5)
        tensors[name] = (mean + values).half().float()

    def add_query(module):
        add(f"{module}_res_norm.weight", hidden, mean=1, spread=0.25)
        add(f"{module}_res_proj.weight", 1, hidden)

    add_query("model.output_attn")
    for i in range(settings["num_hidden_layers"]):
        layer, recurrent = f"model.layers.{i}", i + 1 in linear["kda_layers"]
        add_query(f"{layer}.self_attention")
        add_query(f"{layer}.mlp")
        size = linear["head_dim"] if recurrent else settings["v_head_dim"]
        add(f"{layer}.self_attn.g_proj.weight", heads * size, hidden)
        if recurrent:
            del tensors[f"{layer}.self_attn.g_a_proj.weight"], tensors[f"{layer}.self_attn.g_b_proj.weight"]
            add(f"{layer}.self_attn.A_log", heads + 3, spread=0.3)
            # A token then takes about 5% off the state.
            add(f"{layer}.self_attn.dt_bias", heads * size, mean=-4.5, spread=0.5)
        if i >= settings["first_k_dense_replace"]:
            add(f"{layer}.block_sparse_moe.routed_expert_down_proj.weight", _LATENT, hidden)
            add(f"{layer}.block_sparse_moe.routed_expert_up_proj.weight", hidden, _LATENT)
            # This keeps the experts' output as small as in the other cases, or it would magnify all rounding.
            add(f"{layer}.block_sparse_moe.routed_expert_norm.weight", _LATENT, mean=0.2, spread=0.05)
    width = settings["moe_intermediate_size"]
    for name in list(tensors):
        if found := re.search(r"\.experts\.\d+\.w(\d)", name):
            add(name, *((_LATENT, width) if found[1] == "2" else (width, _LATENT)))
        tensors[f"language_model.{name}"] = tensors.pop(name)
    text = settings | _OWN_SETTINGS | {"linear_attn_config": linear | {"gate_lower_bound": -5.0}}
    settings.clear()
    settings |= {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "text_config": text,
    }


KIMI_K3 = Case(
    "KimiLinear",
    _LINEAR.settings
    | {
        "num_hidden_layers": 5,
        "linear_attn_config": _LINEAR.settings["linear_attn_config"] | {"full_attn_layers": [3, 5]},
        "q_lora_rank": 96,
        "routed_scaling_factor": 1.5,
    },
    "residual queries, head's residual query, banked residuals, situ, situ's limit of up, latent norm, "
    "latent output gate, decay's floor, gate's function, no latent RoPE, sigmoid, choice bias, "
    "shared experts, experts used",
    finish=partial(edit_checkpoint, edit=_as_k3),
    needs_new_llama_cpp=True,
    transformers_lacks_it=True,
)
