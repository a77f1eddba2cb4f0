"""Gives the header of a file from Ollama's converter the names that llama.cpp's converter uses.

These forms hold the same values as llama.cpp's. Whatever is not listed here stays as it is, and is then
refused like any other key or tensor that nothing reads.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

from layerline.models.gguf_header import Header

Value = TypeVar("Value")

# Ollama's own architectures, and what llama.cpp calls them. Their settings differ by more than names.
OWN_ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2", "nemotron_h_omni": "nemotron_h_moe"}
_LAYER = re.compile(r"blk\.\d+\.")


@dataclass(frozen=True)
class _Form:
    """How Ollama's files of one architecture differ. Keys lack its prefix, and roles lack their layer's."""

    keys: Mapping[str, str] = field(default_factory=dict)  # llama.cpp's name for each
    roles: Mapping[str, str] = field(default_factory=dict)  # the same for a layer's tensors
    assumed: Mapping[str, object] = field(default_factory=dict)  # keys that say what llama.cpp assumes
    image_keys: tuple[str, ...] = ()
    spare_tensors: tuple[str, ...] = ()  # the starts of names that have no part in the logits


_QWEN3NEXT = _Form(
    roles={"ssm_dt": "ssm_dt.bias"}, assumed={"norm_top_k_prob": True}, spare_tensors=("mtp.",)
)
_QWEN35 = replace(
    _QWEN3NEXT,
    assumed={**_QWEN3NEXT.assumed, "ssm.v_head_reordered": True},
    image_keys=(
        "image_token_id",
        "vision_start_token_id",
        "vision_end_token_id",
        "mrope_sections",
        "rope.mrope_section",
        "rope.mrope_interleaved",
    ),
)
_QWEN_FORMS = {"qwen3next": _QWEN3NEXT, "qwen35": _QWEN35, "qwen35moe": _QWEN35}
_FORMS = _QWEN_FORMS | {
    "gemma4": _Form(
        roles={"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}, spare_tensors=("model.vision_tower.",)
    ),
    "mistral3": _Form(
        keys={
            "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
            "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
            "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
            "rope.scaling_beta": "attention.temperature_scale",
        },
        assumed={"rope.scaling.mscale": 1},
        image_keys=("image_token_index", "spatial_merge_size"),
    ),
    "nemotron_h_moe": _Form(
        roles={
            "ffn_latent_in.weight": "ffn_latent_down.weight",
            "ffn_latent_out.weight": "ffn_latent_up.weight",
        },
        spare_tensors=("mtp.",),
    ),
}


def with_usual_names(header: Header, architecture: str) -> Header:
    """Returns the header under llama.cpp's names. Each `TensorInfo` keeps its name from the file."""
    if not (form := _FORMS.get(architecture)):
        return header
    prefix = f"{architecture}."
    metadata = _renamed(header.metadata, {prefix + own: prefix + usual for own, usual in form.keys.items()})
    for key in form.image_keys:
        metadata.pop(prefix + key, None)
    for key, value in form.assumed.items():
        if metadata.get(prefix + key) == value:
            del metadata[prefix + key]
    # Qwen's key heads are listed for each layer, with 0 for the recurrent ones, which their tensors show too.
    counts = metadata.get(key := f"{prefix}attention.head_count_kv")
    if architecture in _QWEN_FORMS and isinstance(counts, list) and len(used := set(counts) - {0}) == 1:
        (metadata[key],) = used

    tensors = {name: t for name, t in header.tensors.items() if not name.startswith(form.spare_tensors)}
    names = {
        name: layer[0] + usual
        for name in tensors
        if (layer := _LAYER.match(name)) and (usual := form.roles.get(name[layer.end() :]))
    }
    for name, usual in names.items():
        if usual.endswith("ffn_latent_down.weight"):  # Only this shape gives the latent space's size.
            metadata.setdefault(f"{prefix}moe_latent_size", tensors[name].rows)
    return Header(metadata, _renamed(tensors, names))


def _renamed(items: Mapping[str, Value], names: Mapping[str, str]) -> dict[str, Value]:
    """Returns a copy under the new names. An item whose new name is taken keeps its own, to be refused."""
    free = {own: usual for own, usual in names.items() if usual not in items}
    return {free.get(name, name): value for name, value in items.items()}
