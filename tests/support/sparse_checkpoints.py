"""The tiny models whose attention sees only what an indexer picks, which is a fraction of the tests' text."""

from functools import partial

from support.family_case import Case
from support.family_checkpoints import EXPERTS_NEED, LATENT, add_glm_predictor, edit_checkpoint

_ROPE = {"rope_type": "default", "rope_theta": 50.0}
# With fewer heads, many keys would tie at a score of 0.
_GLM = LATENT | {"num_hidden_layers": 4, "index_n_heads": 24, "index_head_dim": 64, "index_topk": 16}
_NEEDS = f"selection, budget, {EXPERTS_NEED}"
_GLM_NEEDS = f"{_NEEDS}, shared selection, indexer's ReLU, heads' weights, keys' LayerNorm, keys' bias"
_GLM5_NEXT = _GLM | {
    "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "indexed_attention"],
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "linear_attn_config": {
        "num_heads": 4,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
        "gate_lower_bound": -2.0,
    },
    "qk_rope_head_dim": 0,
    "mla_use_nope": True,
    "index_kpool": 4,
    "swiglu_limit": 1.0,
}
_SPARSE_ATTENTION = {
    "sparse_num_index_heads": 2,
    "sparse_index_dim": 64,
    "sparse_topk_blocks": 3,
    "sparse_block_size": 8,
    "sparse_local_block": 1,
    "sparse_attention_freq": [0, 1, 1],
}
_MINIMAX = {
    "head_dim": 64,
    "rotary_dim": 32,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.5},
    "intermediate_size": 64,
    "dense_intermediate_size": 96,
    "shared_intermediate_size": 256,
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "scoring_func": "sigmoid",
    "moe_layer_freq": [0, 1, 1],
    "sparse_attention_config": _SPARSE_ATTENTION,
}
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def _glm_distribution(name):
    if name.endswith("A_log"):
        return 0, 0.5
    if name.endswith("dt_bias"):
        return -3, 1  # A token then takes about a tenth off the state.
    if name.endswith("_hc.scale"):
        return 1, 0.25
    if name.endswith("o_proj.weight"):
        return 0, 0.035  # Rounding swaps a selected position here and there, which must not swamp the logits.
    if name.endswith("indexer.wk.weight"):
        return 0.05, 0.09  # Keys then have a mean, which their norm must take out.
    return (
        (0, 1) if name.endswith(("compress_ape", "_hc.base")) else (0, 0.5) if "k_norm.bias" in name else None
    )


def _publish_minimax(_, settings):
    """transformers saves only its own names for these."""
    text = settings["text_config"]
    text |= {key: _MINIMAX[key] for key in ("moe_layer_freq", "sparse_attention_config")}
    text["n_shared_experts"] = text["shared_intermediate_size"] // text["intermediate_size"]
    for key in [key for key in text if key.startswith("index_") or "layer_types" in key]:
        del text[key]


SPARSE_CASES = {
    "glm-dsa": Case(
        "GlmMoeDsa",
        _GLM | {"indexer_types": ["full", "shared", "shared", "full"], "rope_parameters": _ROPE},
        f"layout, indexer's rotation, {_GLM_NEEDS}",
        distribution=_glm_distribution,
        finish=partial(edit_checkpoint, edit=add_glm_predictor),
        needs_new_llama_cpp=True,
    ),
    "glm5-next": Case(
        "Glm5NextText",
        _GLM5_NEXT,
        f"pooling's gate, pooling's bias, unfinished block, {_GLM_NEEDS}",
        wrapper=(
            "Glm5Next",
            {"vision_config": _VISION | {"out_hidden_size": 128, "projection_intermediate_size": 32}},
        ),
        distribution=_glm_distribution,
        finish=partial(edit_checkpoint, edit=add_glm_predictor),
        needs_new_llama_cpp=True,
    ),
    "minimax-m3": Case(
        "MiniMaxM3VLText",
        _MINIMAX,
        "layout, half rotation, query norm, key norm, activation, indexer's rotation, indexer's query norm, "
        f"indexer's key norm, newest block, a list for each head, {_NEEDS}",
        wrapper=("MiniMaxM3VL", {"vision_config": _VISION, "projector_hidden_size": 32}),
        distribution=lambda name: (0, 0.5 if "indexer" in name else 0.25) if "norm" in name else None,
        finish=partial(edit_checkpoint, edit=_publish_minimax),
        needs_new_llama_cpp=True,
    ),
}
