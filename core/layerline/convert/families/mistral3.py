"""Ministral 3, Devstral 2, and the text of Mistral's models that see images."""

from typing import Any

from gguf import GGUFWriter
from pydantic import model_validator

from layerline.convert.families.base import FamilyConfig
from layerline.convert.families.llama import Llama
from layerline.convert.json_files import invalid
from layerline.convert.rope import Count, Positive

_SLOPE = "llama_4_scaling_beta"


class Mistral3(Llama):
    """Llama whose queries may grow with their position."""

    architecture = "mistral3"
    rope_extras = (_SLOPE, "max_position_embeddings")
    # The wrapper for images may also hold Mistral 4, which has latent attention.
    only_values = FamilyConfig.only_values | {
        "model_type": ("mistral", "mistral3", "ministral3"),
        "sliding_window": (),
        "layer_types": (),
    }

    num_key_value_heads: Count | None = 8
    rms_norm_eps: Positive = 1e-5

    @model_validator(mode="wrap")
    @classmethod
    def _tie_as_wrapped(cls, settings: Any, validate: Any) -> Any:
        """In the model with images, the outer settings say whether the head is tied, and by default it is."""
        if isinstance(settings, dict) and isinstance(text := settings.get("text_config"), dict):
            tied = settings.get("tie_word_embeddings", True) or text.get("tie_word_embeddings", False)
            settings = settings | {"text_config": text | {"tie_word_embeddings": tied}}
        return validate(settings)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        super().add_rope_settings(writer)
        if slope := (self.rope.model_extra or {}).get(_SLOPE):
            if type(slope) not in (int, float) or not 0 < slope < 1e6:
                raise invalid(f"config.json: {_SLOPE} must be a positive number, not {slope!r:.40}")
            writer.add_attn_temperature_scale(slope)
            if self.rope.rope_type != "yarn":
                writer.add_rope_scaling_orig_ctx_len(self.rope.original_max_position_embeddings)
