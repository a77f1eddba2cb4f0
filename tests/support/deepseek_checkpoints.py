"""Tiny DeepSeek V4 and V4.1 checkpoints under their publisher's names, as floats and as it quantises them."""

import json
import re
import shutil
from functools import partial

import torch
from safetensors.torch import save_file

from support.family_case import ORIGINAL_CONTEXT, WINDOW, Case
from support.family_checkpoints import edit_checkpoint
from support.qwen4exp_checkpoint import NGRAMS_NEED

_FP4_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP4_BLOCK = 32
_TABLE = "engram.embed.weight"
_EXPERT = re.compile(r".*\.experts\.\d+\.w\d\.weight")
IN_FP8 = re.compile(r".*(attn\.w(q_a|q_b|kv|o_a|o_b)|indexer\.wq_b|shared_experts\.w\d|[eh]_proj)\.weight")

_SHARED = {
    "num_key_value_heads": 1,
    "head_dim": 128,  # llama.cpp divides by zero if V4's indexer has the same size.
    "qk_rope_head_dim": 32,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": WINDOW,
    "rope_theta": 500.0,
    "compress_rope_theta": 50.0,
    "rope_scaling": {
        "type": "yarn",
        "factor": 8.0,
        "original_max_position_embeddings": ORIGINAL_CONTEXT,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "index_n_heads": 24,  # With fewer, many keys would tie at a score of 0.
    "index_head_dim": 64,
    "index_topk": 6,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "rms_norm_eps": 1e-6,
}
_V4 = _SHARED | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "num_hidden_layers": 4,
    "num_hash_layers": 2,
    "num_nextn_predict_layers": 1,
}
PUBLISHED_RATIOS = {"compress_ratios": [0, 4, 128, 4, 0], "layer_types": None, "compress_rates": None}
# The tests' texts would end no group of 128. A group of 32 spans pages too, but llama.cpp cannot run it.
_SHORTER_GROUPS = {
    "compress_ratios": [0, 4, 32, 4, 0],
    "layer_types": [
        f"{kind}_attention"
        for kind in ("sliding", "compressed_sparse", "heavily_compressed", "compressed_sparse")
    ],
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 32},
}
# Layers 3 to 7 are too many for one copy of the rows, so layer 6 keeps another.
_V41 = _SHARED | {
    "architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41",
    "num_hidden_layers": 9,
    "rms_norm_eps": 1e-20,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1, 1, 1, 0],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 8],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 7,
    "candidate_block_size": 4,
    "engram_layer_ids": [1, 4],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_vocab_size": 200,
    "engram_num_embeddings": [1362, 1552],  # Each is the sum of six primes.
    "engram_compressed_vocab_size": 268,
    "engram_pad_token_id": 2,
}


def _connection(name, settings, *, of_head=False):
    streams = settings["hc_mult"]
    weights, kinds = (streams, 1) if of_head else ((2 + streams) * streams, 3)
    shapes = {"fn": (weights, streams * settings["hidden_size"]), "base": (weights,), "scale": (kinds,)}
    return {f"hc_{name}_{part}": shape for part, shape in shapes.items()}


def _attention(settings, layer):
    hidden, heads, size, rank = map(
        settings.get, ("hidden_size", "num_attention_heads", "head_dim", "q_lora_rank")
    )
    groups, index_heads, key_size = map(settings.get, ("o_groups", "index_n_heads", "index_head_dim"))
    grouped, ratio = groups * settings["o_lora_rank"], settings["compress_ratios"][layer]
    weights = {"wq_a": (rank, hidden), "q_norm": (rank,), "wq_b": (heads * size, rank), "wkv": (size, hidden)}
    weights |= {"kv_norm": (size,), "wo_a": (grouped, heads // groups * size), "wo_b": (hidden, grouped)}
    others, compressors = {"attn_sink": (heads,)}, {"compressor": size}
    if is_v4 := "kv_source_layer_ids" not in settings:
        compresses, indexes = ratio > 0, ratio == 4
        compressors |= {"indexer.compressor": key_size} if indexes else {}
    else:
        compresses, indexes = (layer in settings[f"{kind}_source_layer_ids"] for kind in ("kv", "index"))
        weights |= {"indexer.wk": (key_size, size), "indexer.k_norm": (key_size,)} if compresses else {}
    for module, own_size in compressors.items() if compresses else ():
        width = own_size * (1 + (is_v4 and indexes))
        weights |= {f"{module}.wkv": (width, hidden), f"{module}.norm": (own_size,)}
        weights |= {f"{module}.wgate": (width, hidden)} if ratio > 1 else {}
        others |= {f"{module}.ape": (ratio, width)} if is_v4 else {}
    if indexes:
        weights |= {
            "indexer.wq_b": (index_heads * key_size, rank),
            "indexer.weights_proj": (index_heads, hidden),
        }
    return {f"attn.{name}": shape for name, shape in (_as_weights(weights) | others).items()}


def _layer(settings, layer):
    hidden, width, count = map(settings.get, ("hidden_size", "moe_intermediate_size", "n_routed_experts"))
    weights = {"attn_norm": (hidden,), "ffn_norm": (hidden,), "ffn.gate": (count, hidden)}
    for module in ("shared_experts", *(f"experts.{i}" for i in range(count))):
        weights |= {f"ffn.{module}.w{n}": (hidden, width) if n == 2 else (width, hidden) for n in (1, 2, 3)}
    shapes = _as_weights(weights) | _attention(settings, layer)
    if layer < settings.get("num_hash_layers", 0):
        shapes["ffn.gate.tid2eid"] = settings["vocab_size"], settings["num_experts_per_tok"]
    else:
        shapes["ffn.gate.bias"] = (count,)
    if layer in (layers := settings.get("engram_layer_ids", [])):
        size, streams = settings["engram_head_dim"], settings["hc_mult"]
        heads = (settings["engram_max_ngram_size"] - 1) * settings["engram_n_heads"]
        shapes[_TABLE] = settings["engram_num_embeddings"][layers.index(layer)], size
        shapes["engram.wkv.weight"] = (streams + 1) * hidden, heads * size
        shapes |= dict.fromkeys(("engram.q_weight", "engram.k_weight"), (streams, hidden))
    return shapes | _connection("attn", settings) | _connection("ffn", settings)


def _as_weights(shapes):
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _shapes(settings):
    hidden, layers = settings["hidden_size"], settings["num_hidden_layers"]
    table = settings["vocab_size"], hidden
    shapes = _as_weights({"embed": table, "head": table, "norm": (hidden,)})
    for i in range(layers):
        shapes |= {f"layers.{i}.{name}": shape for name, shape in _layer(settings, i).items()}
    if "kv_source_layer_ids" in settings:
        return shapes
    head = _connection("head", settings, of_head=True)
    own = _as_weights(dict.fromkeys(("enorm", "hnorm", "norm"), (hidden,)))
    own |= (
        _as_weights(dict.fromkeys(("e_proj", "h_proj"), (hidden, hidden))) | head | _layer(settings, layers)
    )
    return (
        shapes | head | {f"mtp.0.{name}": own[name] for name in own if settings["num_nextn_predict_layers"]}
    )


def _distribution(name, shape):
    if "norm" in name or name.endswith(("_scale", "q_weight", "k_weight")):
        return 1, 0.25
    if name.endswith("attn_sink"):
        return 1.5, 1
    if name.endswith(("wo_b.weight", "w2.weight")):
        # Rounding changes a few choices of rows and experts, which larger outputs would spread to all tokens.
        return 0, 0.4 * shape[-1] ** -0.5
    if name.endswith("gate.bias"):
        return 0, 0.2
    return 0, 1 if name.endswith((".ape", "_base", "embed.weight")) else shape[-1] ** -0.5


def _save(folder, settings):
    """The weights are float16 values, and the experts' are FP4's too, and the tables' FP8's."""
    generator, tensors = torch.Generator().manual_seed(0), {}
    settings = {
        key: value for key, value in settings.items() if value is not None and key != "intermediate_size"
    }
    for name, shape in _shapes(settings).items():
        if name.endswith("tid2eid"):
            order = torch.rand(shape[0], settings["n_routed_experts"], generator=generator).argsort()
            tensors[name] = order[:, : shape[1]].contiguous()
            continue
        mean, spread = _distribution(name, shape)
        values = (mean + spread * torch.randn(shape, generator=generator)).half().float()
        values = to_fp8(values, 32, 1)[0] if name.endswith(_TABLE) else values
        tensors[name] = _to_fp4(values)[0] if _EXPERT.fullmatch(name) else values
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(settings))


def _beside_images(tensors, settings):
    """V4.1 has an encoder of images, and a drafter that is no head for multi-token prediction."""
    for name in ("vision.norm.weight", "aligner.w1.bias", "image_start", "mtp.0.main_norm.weight"):
        tensors[name] = torch.ones(32)
    tensors["layers.0.ffn.gate.bias_vl"] = -tensors["layers.0.ffn.gate.bias"]
    text, outer = dict(settings), ("architectures", "model_type")
    settings.clear()
    settings |= {key: text.pop(key) for key in outer} | {"text_config": text}


def _to_fp4(values):
    """Returns the nearest values, their codes in pairs, and their blocks' scales."""
    blocks = values.unflatten(1, (-1, _FP4_BLOCK))
    scales = (blocks.abs().amax(2, keepdim=True) / _FP4_SIZES[-1]).log2().ceil().exp2()
    codes = torch.bucketize(blocks.abs() / scales, (_FP4_SIZES[1:] + _FP4_SIZES[:-1]) / 2)
    rounded = (_FP4_SIZES[codes] * scales * blocks.sign()).flatten(1)
    low, high = (codes + 8 * (blocks < 0)).to(torch.uint8).flatten(1).unflatten(1, (-1, 2)).unbind(2)
    return rounded, (low | high << 4).view(torch.int8), scales[..., 0].to(torch.float8_e8m0fnu)


def to_fp8(values, block, height=None):
    """Returns the nearest values, the same before scaling, and the blocks' scales, which vary."""
    height = height or block
    counts = -(-len(values) // height), -(-values.shape[1] // block)
    scales = (torch.arange(counts[0] * counts[1]).view(counts) % 3 - (8.0 if height > 1 else 6.0)).exp2()
    spread = scales.repeat_interleave(height, 0).repeat_interleave(block, 1)[: len(values), : values.shape[1]]
    stored = (values / spread).to(torch.float8_e4m3fn)
    return stored.float() * spread, stored, scales.to(torch.float8_e8m0fnu)


def quantised_copy(folder, fp8_block=0):
    """Returns a copy with experts in FP4 and tables in FP8. With `fp8_block`, most matrices are FP8."""

    def quantise(tensors, settings):
        for name, values in list(tensors.items()):
            scale = name.removesuffix("weight") + "scale"
            if _EXPERT.fullmatch(name):
                _, tensors[name], tensors[scale] = _to_fp4(values)
            elif name.endswith(_TABLE):
                _, tensors[name], tensors[scale] = to_fp8(values, 32, 1)
            elif fp8_block and IN_FP8.fullmatch(name):
                _, tensors[name], tensors[scale] = to_fp8(values, fp8_block)
        if fp8_block:
            blocks = {"weight_block_size": [fp8_block] * 2, "scale_fmt": "ue8m0"}
            settings["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3"} | blocks

    others = shutil.ignore_patterns("*.gguf", "quantised-*")
    copy = shutil.copytree(folder, folder / f"quantised-{fp8_block}", ignore=others, dirs_exist_ok=True)
    edit_checkpoint(copy, quantise)
    return copy


_NEEDS = (
    "scale, window layers' RoPE, YaRN's blend, YaRN's multiplier, compressed layers' RoPE, "
    "window beside the rows, sinks beside the rows, heads' query norm, compressed rows, rows' budget, "
    "compressor's gate, Sinkhorn's iterations, clamps, square root of softplus, choice bias, normalisation, "
    "routed scale, shared experts"
)
_case = partial(Case, "", save=_save, for_llama_cpp=quantised_copy, needs_new_llama_cpp=True)
DEEPSEEK_CASES = {
    "deepseek4": _case(
        _V4 | _SHORTER_GROUPS,
        f"{_NEEDS}, heavily compressed rows, compressor's bias, keys' compressor, routing by token",
        llama_cpp_runs_it=False,
    ),
    "deepseek41": _case(
        _V41,
        f"{_NEEDS}, rows' key norm, candidates, shared rows, shared keys, later indexer, "
        f"lagging connections, {NGRAMS_NEED}, token map",
        finish=partial(edit_checkpoint, edit=_beside_images),
        transformers_lacks_it=True,
    ),
}
