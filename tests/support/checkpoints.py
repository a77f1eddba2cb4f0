"""A tiny seeded transformers model of each family, with weights that make every feature count."""

import functools
import json

import tokenizers
import torch
import transformers

from support.deepseek_checkpoints import DEEPSEEK_CASES
from support.family_case import ORIGINAL_CONTEXT, WINDOW, Case
from support.family_checkpoints import FAMILY_CASES
from support.hybrid_checkpoints import HYBRID_CASES
from support.kimi_k3_checkpoint import KIMI_K3
from support.qwen4exp_checkpoint import QWEN4EXP
from support.sparse_checkpoints import SPARSE_CASES

TEXT = (
    "The river rises in the hills, runs past three mills and a church, and reaches the sea after 120 miles. "
    "In the winter the river floods the fields, and the farmers drive their sheep up to the"
)

_SIZES = {
    "vocab_size": 352,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOKENS = 330
_UNPADDED_SIZES = _SIZES | {"vocab_size": _TOKENS}
_SCALED = {"rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": ORIGINAL_CONTEXT}
_LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
_LLAMA3 = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_YARN = _SCALED | {"rope_type": "yarn"}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + i / 8 for i in range(12)],
    "long_factor": [2.0 + i for i in range(12)],
}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 16, "sliding_window": WINDOW}
_GPT_OSS = {"head_dim": 32, "sliding_window": WINDOW, "num_local_experts": 6, "num_experts_per_tok": 3}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 2.5,
    "rope_parameters": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
}
_GROUPED = {"q_lora_rank": 96, "n_group": 4, "topk_group": 2}

# Each case is a transformers family and its settings. Only our converter writes these.
CASES = {
    "llama2": ("Llama", {"rope_parameters": _LINEAR, "attention_bias": True, "mlp_bias": True}),
    "llama3": ("Llama", {"rope_parameters": _LLAMA3, "head_dim": 64, "tie_word_embeddings": True}),
    "mistral": ("Mistral", {"sliding_window": WINDOW}),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "qwen2": ("Qwen2", {"rope_parameters": _YARN | {"attention_factor": 1.5}}),
    "qwen3": ("Qwen3", {"head_dim": 64, "rope_parameters": _YARN}),
    "qwen3moe": (
        "Qwen3Moe",
        {"num_experts": 10, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True},
    ),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 2.0}),
    "gemma3": (
        "Gemma3Text",
        _GEMMA
        | {
            "num_hidden_layers": 7,
            "rope_parameters": {
                "full_attention": _LINEAR,
                "sliding_attention": {"rope_type": "default", "rope_theta": 10_000.0},
            },
        },
    ),
    "phi3": ("Phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": ORIGINAL_CONTEXT}),
    "phi3-short": ("Phi3", {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 256}),
    "phi3-window": ("Phi3", {"sliding_window": WINDOW}),
    "gpt-oss": ("GptOss", _GPT_OSS | {"rope_parameters": _YARN | {"truncate": True}}),
    "gpt-oss-untruncated": (
        "GptOss",
        _GPT_OSS | {"rope_parameters": _YARN | {"truncate": False, "beta_fast": 3.0, "beta_slow": 1.5}},
    ),
    "deepseek-v2-lite": ("DeepseekV2", _DEEPSEEK | {"q_lora_rank": None}),
    "deepseek-v2": ("DeepseekV2", _DEEPSEEK | _GROUPED | {"topk_method": "group_limited_greedy"}),
    "deepseek-v3": ("DeepseekV3", _DEEPSEEK | _GROUPED),
}
# llama.cpp's converter writes these too. It does not pad a vocabulary, so theirs is the tokenizer's.
NEWER_CASES = (
    FAMILY_CASES | HYBRID_CASES | SPARSE_CASES | {"kimi-k3": KIMI_K3, "qwen4exp": QWEN4EXP} | DEEPSEEK_CASES
)


def save_case(folder, name, **changes):
    """The weights are float16 values, so that an F16 conversion loses nothing."""
    case, sizes = (Case(*CASES[name]), _SIZES) if name in CASES else (NEWER_CASES[name], _UNPADDED_SIZES)
    settings = json.loads(json.dumps(sizes | case.settings | changes))  # transformers writes into them
    (case.save or functools.partial(_save_with_transformers, case))(folder, settings)
    save_sentencepiece(folder)
    case.finish(folder)
    return folder


def _save_with_transformers(case, folder, settings):
    config, kind = (
        getattr(transformers, f"{case.family}Config")(**settings),
        transformers.AutoModelForCausalLM,
    )
    if case.wrapper:
        family, outer = case.wrapper
        config = getattr(transformers, f"{family}Config")(text_config=config, **json.loads(json.dumps(outer)))
        kind = transformers.AutoModelForImageTextToText
    model, generator = kind.from_config(config), torch.Generator().manual_seed(0)
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        mean, spread = case.distribution(key) or _distribution(case.family, key, tensor.shape)
        tensor.copy_((mean + spread * torch.randn(tensor.shape, generator=generator)).half())
    model.save_pretrained(folder)


def _distribution(family, name, shape):
    if "norm" in name:
        return 0 if family.startswith("Gemma") else 1, 0.25
    if name.endswith("sinks"):
        return 3, 1
    if name.endswith("e_score_correction_bias"):
        return 0, 0.2
    if name.endswith("bias"):
        return 0, 0.5
    if "embed_tokens" in name:
        return 0, shape[1] ** -0.5 if family.startswith("Gemma") else 1
    if family == "GptOss" and "experts" in name:
        # These are stored transposed, and some gates must reach the clamp.
        return 0, (4 if "gate_up" in name else 0.15) * shape[1] ** -0.5
    return 0, shape[-1] ** -0.5


def save_sentencepiece(folder):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    reserved = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.train_from_iterator(
        [TEXT], tokenizers.trainers.BpeTrainer(vocab_size=_TOKENS, special_tokens=reserved)
    )
    model = json.loads(backend.to_str())["model"]
    merges = [tuple(merge) for merge in model["merges"]]
    tokenizer = transformers.LlamaTokenizer(vocab=model["vocab"], merges=merges, add_bos_token=True)
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
