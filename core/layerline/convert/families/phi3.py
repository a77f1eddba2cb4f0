"""Phi-3, 3.5 and 4."""

from typing import Annotated

from gguf import GGUFWriter
from pydantic import Field

from layerline.convert.families.base import FamilyConfig
from layerline.convert.rope import Count, Positive, RopeConfig
from layerline.convert.weight_mapping import WeightMapper


class Phi3(FamilyConfig):
    """Phi-3, 3.5 and 4, whose fused projections stay fused in the GGUF."""

    architecture = "phi3"
    rope_kinds = ("default", "longrope")
    names_own_code = True

    original_max_position_embeddings: Annotated[Count, Field(gt=1)] | None = 4096
    rms_norm_eps: Positive = 1e-5
    sliding_window: Count | None = None

    @property
    def rope(self) -> RopeConfig:
        rope = super().rope
        # The first of these models had other names for LongRoPE.
        return rope.model_copy(update={"rope_type": "longrope"}) if rope.rope_type in ("su", "yarn") else rope

    @property
    def rotated_size(self) -> int:
        return int(self.head_size * self.rope.partial_rotary_factor)

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        writer.add_sliding_window(self.sliding_window or 0)

    def map_attention(self, mapping: WeightMapper) -> None:
        queries, keys = self.num_attention_heads * self.head_size, self.kv_heads * self.head_size
        mapping.linear("attn_qkv", "self_attn.qkv_proj", queries + 2 * keys, self.hidden_size)
        mapping.linear("attn_output", "self_attn.o_proj", self.hidden_size, queries)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        mapping.linear("ffn_up", "mlp.gate_up_proj", 2 * self.intermediate_size, self.hidden_size)
        mapping.linear("ffn_down", "mlp.down_proj", self.hidden_size, self.intermediate_size)
