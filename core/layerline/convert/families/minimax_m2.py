"""MiniMax M2 and its point releases."""

from gguf import ExpertGatingFuncType, GGUFWriter

from layerline.convert.families.base import Experts, FamilyConfig, add_experts
from layerline.convert.rope import Count, Positive
from layerline.convert.weight_mapping import WeightMapper


class MiniMaxM2(FamilyConfig):
    """MiniMax M2. Its settings name modules for multi-token prediction, which its checkpoints lack."""

    architecture = "minimax-m2"
    names_own_code = True
    only_values = FamilyConfig.only_values | {
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "sliding_window": (),
    }

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    rotary_dim: Count | None = None
    rope_theta: Positive = 5e6
    num_local_experts: Experts = 256
    num_experts_per_tok: Experts = 8

    @property
    def rotated_size(self) -> int:
        named = self.rope.partial_rotary_factor != 1 or self.partial_rotary_factor
        return self.partly_rotated_size if named else min(self.rotary_dim or self.head_size, self.head_size)

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_experts(writer, self.num_local_experts, self.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.intermediate_size)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)

    def map_attention(self, mapping: WeightMapper) -> None:
        super().map_attention(mapping)
        self.map_norm(mapping, "attn_q_norm", "self_attn.q_norm", self.num_attention_heads * self.head_size)
        self.map_norm(mapping, "attn_k_norm", "self_attn.k_norm", self.kv_heads * self.head_size)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        module, count = "block_sparse_moe", self.num_local_experts
        mapping.experts(module, count, self.hidden_size, self.intermediate_size, names=("w1", "w3", "w2"))
        mapping.copy("exp_probs_b.bias", f"{module}.e_score_correction_bias", count)
