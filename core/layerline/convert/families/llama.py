"""Llama, Mistral and Mixtral, which are all llama in a GGUF."""

from gguf import GGUFWriter

from layerline.convert.families.base import Experts, FamilyConfig, add_experts
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import Floats
from layerline.convert.weight_mapping import WeightMapper


class Llama(FamilyConfig):
    """Llama 2 and 3, whose query and key rows are reordered for the GGUF's kind of RoPE."""

    architecture = "llama"
    rope_kinds = (*FamilyConfig.rope_kinds, "llama3")

    mlp_bias: bool = False

    def map_attention(self, mapping: WeightMapper) -> None:
        def paired(rows: Floats) -> Floats:
            """Reorders a head's rows: transformers pairs row i with i + size / 2, and a GGUF neighbours."""
            return (
                rows.reshape(-1, 2, self.head_size // 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)
            )

        self.map_projections(mapping, self.attention_bias, self.attention_bias, paired, paired)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        mapping.mlp("mlp", self.hidden_size, self.intermediate_size, bias=self.mlp_bias)


class Mistral(Llama):
    """Mistral, which is Llama with a sliding window in every layer."""

    only_values = FamilyConfig.only_values | {"layer_types": ()}

    num_key_value_heads: Count | None = 8
    sliding_window: Count | None = 4096

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        if self.sliding_window and self.sliding_window < self.max_position_embeddings:
            writer.add_sliding_window(self.sliding_window)


class Mixtral(Mistral):
    """Mixtral, which is Mistral with a mixture of experts."""

    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 1e6
    sliding_window: Count | None = None
    num_local_experts: Experts = 8
    num_experts_per_tok: Experts = 2

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_experts(writer, self.num_local_experts, self.num_experts_per_tok)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        sizes = self.num_local_experts, self.hidden_size, self.intermediate_size
        mapping.experts("block_sparse_moe", *sizes, names=("w1", "w3", "w2"))
