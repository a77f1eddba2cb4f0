"""Qwen 2, 2.5 and 3."""

from gguf import GGUFWriter
from pydantic import AliasChoices, Field

from layerline.convert.families.base import Experts, FamilyConfig, add_experts
from layerline.convert.json_files import unsupported
from layerline.convert.rope import Count
from layerline.convert.weight_mapping import WeightMapper


class Qwen2(FamilyConfig):
    """Qwen 2 and 2.5, which have biases on their queries, keys and values."""

    architecture = "qwen2"

    num_key_value_heads: Count | None = 32
    use_sliding_window: bool = False
    sliding_window: Count | None = 4096
    max_window_layers: int = 28  # the first layer that slides
    layer_types: list[str] | None = None

    @property
    def some_layers_slide(self) -> bool:
        if self.layer_types is not None:
            return set(self.layer_types) != {"full_attention"}
        return self.max_window_layers < self.num_hidden_layers

    def check(self) -> None:
        super().check()
        window = self.use_sliding_window and self.some_layers_slide and self.sliding_window
        if window and window < self.max_position_embeddings:
            raise unsupported(
                f"{self.architecture} has no sliding window, and config.json sets use_sliding_window"
            )

    def map_attention(self, mapping: WeightMapper) -> None:
        self.map_projections(mapping, qkv_bias=True, output_bias=False)


class Qwen3(Qwen2):
    """Qwen 3, which normalises its queries and keys."""

    architecture = "qwen3"

    head_dim: Count | None = 128

    def map_attention(self, mapping: WeightMapper) -> None:
        self.map_projections(mapping, self.attention_bias, self.attention_bias)
        self.map_norm(mapping, "attn_q_norm", "self_attn.q_norm", self.head_size)
        self.map_norm(mapping, "attn_k_norm", "self_attn.k_norm", self.head_size)


class Qwen3Moe(Qwen3):
    """Qwen 3 with a mixture of experts in every layer."""

    architecture = "qwen3moe"
    only_values = FamilyConfig.only_values | {"decoder_sparse_step": (1,), "mlp_only_layers": ([],)}

    head_dim: Count | None = None
    num_key_value_heads: Count | None = 4
    num_experts: Experts = Field(128, validation_alias=AliasChoices("num_experts", "num_local_experts"))
    num_experts_per_tok: Experts = 8
    moe_intermediate_size: Count = 768
    norm_topk_prob: bool = False

    @property
    def some_layers_slide(self) -> bool:
        return True

    def add_settings(self, writer: GGUFWriter) -> None:
        if not self.norm_topk_prob:
            raise unsupported("qwen3moe always normalises the experts' weights, and norm_topk_prob is false")
        super().add_settings(writer)
        add_experts(writer, self.num_experts, self.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.moe_intermediate_size)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        mapping.experts("mlp", self.num_experts, self.hidden_size, self.moe_intermediate_size)
