"""The text of Muse Glimmer."""

import numpy as np
from gguf import GGUFWriter

from layerline.convert.families.base import add_sliding_layers
from layerline.convert.families.llama import Llama
from layerline.convert.json_files import unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import Floats
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.architectures.muse_glimmer import POST_NORM_EPSILON


class MuseGlimmer(Llama):
    """Muse Glimmer. Its layers' norms add 1 to their weights, and its queries' and keys' have none."""

    architecture = "muse-glimmer"
    rope_kinds = ("default",)
    only_values = {"hidden_activation": ("silu",), "post_norm_eps": (POST_NORM_EPSILON,)}

    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count = 2048
    layer_types: list[str] | None = None
    layer_rope_theta: list[float] | None = None
    final_logit_softcapping: Positive = 20
    qk_scale_factor: Positive = 3.87
    output_multiplier: Positive = 26**-0.5

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        layers, base = self.num_hidden_layers, self.rope.rope_theta
        usual = [(layers - 1 - i) % 4 > 0 for i in range(layers)]
        sliding = add_sliding_layers(writer, self.sliding_window, self.layer_types, usual)
        if (self.layer_rope_theta or [base * slides for slides in usual]) != [
            base * slides for slides in sliding
        ]:
            raise unsupported(
                "muse-glimmer has RoPE in just its sliding layers, and its layer_rope_theta differs"
            )
        writer.add_final_logit_softcapping(self.final_logit_softcapping)
        writer.add_logit_scale(self.output_multiplier)

    def computed_tensors(self) -> dict[str, Floats]:
        return {
            f"blk.{layer}.attn_{role}_norm.weight": np.full(self.head_size, gain, np.float32)
            for layer in range(self.num_hidden_layers)
            for role, gain in (("q", self.qk_scale_factor), ("k", 1))
        }

    def map_norm(self, mapping: WeightMapper, role: str, module: str, width: int | None = None) -> None:
        shift = role != "output_norm"
        mapping.copy(f"{role}.weight", f"{module}.weight", self.hidden_size, change=lambda w: w + shift)

    def map_attention(self, mapping: WeightMapper) -> None:
        super().map_attention(mapping)
        gates = self.num_attention_heads * self.head_size
        mapping.linear("attn_gate", "self_attn.gate_proj", gates, self.hidden_size)

    def map_feed_forward(self, mapping: WeightMapper, layer: int) -> None:
        self.map_post_normed_feed_forward(mapping, layer)
