"""A tiny Qwen3.8-Flash-Next, as its publisher saves it."""

import json

import torch

from support.family_case import Case
from support.family_checkpoints import edit_checkpoint
from support.hybrid_checkpoints import HYBRID_CASES, keep_tokenizers_size, turned_over

_LIKE = HYBRID_CASES["qwen35moe"]
_SETTINGS = _LIKE.settings | {
    "linear_num_value_heads": 8,
    "output_gate_type": "sigmoid",
    "hc_count": 3,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,  # With fewer, many keys would tie at a score of 0.
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 700,
    "split_ngram_parts": 4,
    "eos_token_id": 0,  # `_finish` sets it.
}


def _distribution(name):
    if name.endswith("ngram_embedding.weight"):
        return 0, 1
    if name.endswith("self_attn.o_proj.weight"):
        return 0, 0.1
    return None if "input_mix" in name or "inject" in name else _LIKE.distribution(name)


def _add_predictor(tensors, settings):
    hidden, generator = settings["hidden_size"], torch.Generator().manual_seed(1)
    tensors |= turned_over(tensors, "model.layers.2.", "mtp.layers.0.")
    tensors |= turned_over(tensors, "model.hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    own = {f"fc_{name}": ((hidden, hidden), (2 * hidden) ** -0.5) for name in ("embedding", "hidden")}
    own["pre_fc_norm_embedding"], own["pre_fc_norm_hidden"] = (
        (hidden, 0.25),
        (settings["hc_count"] * hidden, 0.25),
    )
    for name, (shape, spread) in own.items():
        values = torch.randn(shape if isinstance(shape, tuple) else (shape,), generator=generator)
        tensors[f"mtp.{name}.weight"] = (spread * values).half().float()


def _finish(folder):
    def publish(tensors, settings):
        _add_predictor(tensors, settings)
        # Without a model type, llama.cpp's converter reads the config as it is, and knows the kinds of layer.
        del settings["model_type"]
        settings["layer_types"] = [kind.replace("indexed", "full") for kind in settings["layer_types"]]
        # The hash starts again after the end token, so that is one which the tests' text has often.
        settings["eos_token_id"] = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"][
            "▁the"
        ]

    edit_checkpoint(folder, publish)
    keep_tokenizers_size(folder)


NGRAMS_NEED = "n-grams, multipliers' order, n-grams' lengths, heads' rows, gates' weights"
QWEN4EXP = Case(
    "Qwen4ExpText",
    _SETTINGS,
    f"{_LIKE.needs}, selection, budget, unfinished block, indexer's ReLU, indexer's rotation, "
    f"indexer's query norm, indexer's key norm, {NGRAMS_NEED}, hash's reset, n-grams' convolution, dilation",
    distribution=_distribution,
    finish=_finish,
    needs_new_llama_cpp=True,
)
