"""The supported architectures, and reading a GGUF's header as the one that it names."""

from collections.abc import Callable

from layerline.models.architectures import (
    deepseek2,
    deepseek4,
    gemma,
    gemma4,
    glm4moe,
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
from layerline.models.gguf_header import Header
from layerline.models.layer_builder import LayerBuilder
from layerline.models.layout import Architecture
from layerline.models.metadata_reader import ollama_format_error, unsupported
from layerline.models.ollama_names import OWN_ARCHITECTURES, with_usual_names

ARCHITECTURES: dict[str, Callable[[LayerBuilder], Architecture]] = {
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3moe,
    "qwen3next": qwen_hybrid.qwen3next,
    "qwen35": qwen_hybrid.qwen35,
    "qwen35moe": qwen_hybrid.qwen35moe,
    "qwen4exp": qwen4exp.qwen4exp,
    "kimi-linear": kimi_linear.kimi_linear,
    "kimi-k3": kimi_k3.kimi_k3,
    "nemotron_h": nemotron_h.nemotron_h,
    "nemotron_h_moe": nemotron_h.nemotron_h_moe,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "phi3": phi3.phi3,
    "gpt-oss": gpt_oss.gpt_oss,
    "deepseek2": deepseek2.deepseek2,
    "deepseek4": deepseek4.deepseek4,
    "deepseek41": deepseek4.deepseek41,
    "gemma4": gemma4.gemma4,
    "glm4moe": glm4moe.glm4moe,
    "glm-dsa": glm5.glm_dsa,
    "glm5-next": glm5.glm5_next,
    "minimax-m2": minimax_m2.minimax_m2,
    "minimax-m3": minimax_m3.minimax_m3,
    "mistral3": mistral3.mistral3,
    "muse-glimmer": muse_glimmer.muse_glimmer,
    "smollm3": smollm3.smollm3,
}
# Files were published under these names before llama.cpp chose its own. Their tensors are the same.
_EARLIER_NAMES = {"glm5next": "glm5-next"}


def read_architecture(header: Header) -> Architecture:
    """Returns a model's layout, or raises if the header has anything that is unsupported or damaged."""
    name = header.metadata.get("general.architecture")
    if isinstance(name, str) and name in OWN_ARCHITECTURES:
        raise ollama_format_error(OWN_ARCHITECTURES[name])
    if isinstance(name, str) and name == "clip":
        raise unsupported("this file is only a projector for images or sound; name the model's own GGUF")
    if not isinstance(name, str) or (usual := _EARLIER_NAMES.get(name, name)) not in ARCHITECTURES:
        raise unsupported(
            f"the architecture {name!r:.60} is not supported; supported are {', '.join(ARCHITECTURES)}"
        )
    model = LayerBuilder(with_usual_names(header, name), name)
    architecture = ARCHITECTURES[usual](model)
    model.refuse_unread()
    return architecture
