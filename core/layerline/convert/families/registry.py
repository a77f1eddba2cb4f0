"""Which model classes are converted, and reading config.json as the one that it names."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

from layerline.convert.families import (
    deepseek2,
    deepseek4,
    gemma,
    gemma4,
    glm,
    glm5,
    gpt_oss,
    kimi_k3,
    kimi_linear,
    llama,
    minimax_m2,
    minimax_m3,
    mistral3,
    muse_glimmer,
    nemotron_h,
    phi3,
    qwen,
    qwen4exp,
    qwen_hybrid,
    smollm3,
)
from layerline.convert.families.base import FamilyConfig
from layerline.convert.json_files import read_json, unsupported
from layerline.convert.packed_weights import is_readable

FAMILIES: dict[str, type[FamilyConfig]] = {
    "LlamaForCausalLM": llama.Llama,
    "MistralForCausalLM": llama.Mistral,
    "MixtralForCausalLM": llama.Mixtral,
    "Qwen2ForCausalLM": qwen.Qwen2,
    "Qwen3ForCausalLM": qwen.Qwen3,
    "Qwen3MoeForCausalLM": qwen.Qwen3Moe,
    "Qwen3NextForCausalLM": qwen_hybrid.Qwen3Next,
    "Qwen3_5ForCausalLM": qwen_hybrid.Qwen35,
    "Qwen3_5ForConditionalGeneration": qwen_hybrid.Qwen35,
    "Qwen3_5MoeForCausalLM": qwen_hybrid.Qwen35Moe,
    "Qwen3_5MoeForConditionalGeneration": qwen_hybrid.Qwen35Moe,
    "Qwen4ExpForCausalLM": qwen4exp.Qwen4Exp,
    "Qwen4ExpForConditionalGeneration": qwen4exp.Qwen4Exp,
    "KimiLinearForCausalLM": kimi_linear.KimiLinear,
    "KimiK3ForConditionalGeneration": kimi_k3.KimiK3,
    "NemotronHForCausalLM": nemotron_h.NemotronH,
    "Gemma2ForCausalLM": gemma.Gemma2,
    "Gemma3ForCausalLM": gemma.Gemma3,
    "Gemma3ForConditionalGeneration": gemma.Gemma3,
    "Phi3ForCausalLM": phi3.Phi3,
    "GptOssForCausalLM": gpt_oss.GptOss,
    "DeepseekV2ForCausalLM": deepseek2.DeepseekV2,
    "DeepseekV3ForCausalLM": deepseek2.DeepseekV3,
    "DeepseekV4ForCausalLM": deepseek4.DeepseekV4,
    "DeepseekV41ForCausalLM": deepseek4.DeepseekV41,
    "KimiK25ForConditionalGeneration": deepseek2.DeepseekV3,
    "Kimi_K25ForConditionalGeneration": deepseek2.DeepseekV3,
    "Gemma4ForCausalLM": gemma4.Gemma4,
    "Gemma4ForConditionalGeneration": gemma4.Gemma4,
    "Gemma4UnifiedForConditionalGeneration": gemma4.Gemma4Unified,
    "Glm4MoeForCausalLM": glm.Glm4Moe,
    "Glm4MoeLiteForCausalLM": glm.Glm4MoeLite,
    "GlmMoeDsaForCausalLM": glm5.GlmDsa,
    "Glm5NextForConditionalGeneration": glm5.Glm5Next,
    "MiniMaxM2ForCausalLM": minimax_m2.MiniMaxM2,
    "MiniMaxM3SparseForCausalLM": minimax_m3.MiniMaxM3,
    "MiniMaxM3SparseForConditionalGeneration": minimax_m3.MiniMaxM3,
    "Ministral3ForCausalLM": mistral3.Mistral3,
    "Mistral3ForConditionalGeneration": mistral3.Mistral3,
    "MuseGlimmerForConditionalGeneration": muse_glimmer.MuseGlimmer,
    "SmolLM3ForCausalLM": smollm3.SmolLM3,
}
_ONLY_VALUES = {"is_causal": (True,), "rope_interleaved": (False,), "use_bidirectional_attention": (False,)}


class _ConfigHeader(BaseModel):
    """The keys of config.json that say which family it is, and whether it can be converted at all."""

    model_config = ConfigDict(extra="allow")

    architectures: list[str] = []
    auto_map: dict[str, Any] | None = None
    quantization_config: dict[str, Any] | None = None
    text_config: dict[str, Any] | None = None


def read_config(folder: Path) -> FamilyConfig:
    """Returns a model's checked settings, or raises if it cannot be converted."""
    path = folder / "config.json"
    header = read_json(path, _ConfigHeader)
    name = ", ".join(header.architectures) or "not named"
    if name not in FAMILIES:
        raise unsupported(f"its architecture is {name:.100}; converted are {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    code = (header.auto_map or {}).get("AutoModelForCausalLM")
    if code is not None and not (family.names_own_code and str(code).endswith(f".{name}")):
        raise unsupported("it brings its own model code (auto_map in config.json)")
    settings = (header.model_extra or {}) | (header.text_config or {})
    quantization = settings.get("quantization_config") or header.quantization_config
    if quantization is not None and not is_readable(quantization):
        raise unsupported(f"config.json sets quantization_config to {quantization!r:.100}")
    for key, allowed in (_ONLY_VALUES | family.only_values).items():
        if settings.get(key) is not None and settings[key] not in allowed:
            raise unsupported(f"config.json sets {key} to {settings[key]!r:.100}")
    config = read_json(path, family)
    config.check()
    return config
