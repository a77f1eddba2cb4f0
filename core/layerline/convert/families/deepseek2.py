"""DeepSeek V2, V3 and R1, and Kimi K2 and the text of K2.5, which have V3's layers."""

from gguf import ExpertGatingFuncType, GGUFWriter

from layerline.convert.families.base import CountOrZero, Experts, FamilyConfig, add_experts, check_head_size
from layerline.convert.json_files import unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import Floats
from layerline.convert.weight_mapping import WeightMapper

_SHARED_VALUES = FamilyConfig.only_values | {
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "moe_layer_freq": (1,),
    "rope_interleave": (True,),
}


class _SharedExperts(FamilyConfig):
    """A family with routed and shared experts after a few dense layers."""

    first_k_dense_replace: CountOrZero
    moe_intermediate_size: Count
    n_routed_experts: Experts
    n_shared_experts: CountOrZero
    num_experts_per_tok: Experts
    routed_scaling_factor: Positive
    n_group: Experts | None = None
    topk_group: Experts | None = None
    num_nextn_predict_layers: CountOrZero = 1

    @property
    def expert_size(self) -> int:
        """The size of a routed expert's input and output."""
        return self.hidden_size

    @property
    def drafting_prefixes(self) -> tuple[str, ...]:
        return tuple(
            f"model.layers.{self.num_hidden_layers + i}." for i in range(self.num_nextn_predict_layers)
        )

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_experts(writer, self.n_routed_experts, self.num_experts_per_tok)
        writer.add_leading_dense_block_count(self.first_k_dense_replace)
        writer.add_expert_feed_forward_length(self.moe_intermediate_size)
        writer.add_expert_shared_count(self.n_shared_experts)
        writer.add_expert_weights_scale(self.routed_scaling_factor)

    def add_groups(self, writer: GGUFWriter, limited: bool) -> None:
        """Writes the groups that experts are chosen from, or one group if the choice is not `limited`."""
        groups, used = self.n_group or 1, self.topk_group or 1
        limited = limited and used < groups
        writer.add_expert_group_count(groups if limited else 1)
        writer.add_expert_group_used_count(used if limited else 1)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        hidden, width = self.hidden_size, self.moe_intermediate_size
        if layer < self.first_k_dense_replace:
            super().map_mlp(mapping, layer)
            return
        mapping.linear("ffn_gate_inp", "mlp.gate", self.n_routed_experts, hidden)
        mapping.expert_stacks("mlp.experts", self.n_routed_experts, self.expert_size, width)
        if self.n_shared_experts:
            mapping.mlp("mlp.shared_experts", hidden, self.n_shared_experts * width, suffix="_shexp")


class SigmoidExperts(_SharedExperts):
    """Such a family whose router takes a sigmoid and has a bias."""

    norm_topk_prob: bool = True

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)
        writer.add_expert_weights_norm(self.norm_topk_prob)
        self.add_groups(writer, limited=True)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        super().map_mlp(mapping, layer)
        if layer >= self.first_k_dense_replace:
            mapping.copy("exp_probs_b.bias", "mlp.gate.e_score_correction_bias", self.n_routed_experts)


class _Deepseek(_SharedExperts):
    """What V2 and V3 share, which is latent attention."""

    architecture = "deepseek2"
    rope_kinds = ("default", "yarn")
    names_own_code = True

    q_lora_rank: Count | None = 1536
    kv_lora_rank: Count = 512
    qk_nope_head_dim: Count = 128
    qk_rope_head_dim: Count = 64
    v_head_dim: Count = 128

    @property
    def head_size(self) -> int:
        return self.qk_rope_head_dim

    def check(self) -> None:
        super().check()
        for key in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"):
            check_head_size(key, getattr(self, key))
        rope = self.rope
        if rope.rope_type == "yarn" and (
            rope.attention_factor or not rope.mscale or rope.mscale != rope.mscale_all_dim
        ):
            raise unsupported(
                "deepseek2's YaRN needs an equal mscale and mscale_all_dim, and no attention_factor"
            )

    def add_kv_settings(self, writer: GGUFWriter) -> None:
        writer.add_head_count_kv(1)
        self.add_latent_settings(writer)

    def add_latent_settings(self, writer: GGUFWriter) -> None:
        writer.add_key_length(self.kv_lora_rank + self.qk_rope_head_dim)
        writer.add_value_length(self.kv_lora_rank)
        writer.add_key_length_mla(self.qk_nope_head_dim + self.qk_rope_head_dim)
        writer.add_value_length_mla(self.v_head_dim)
        writer.add_q_lora_rank(self.q_lora_rank or 0)
        writer.add_kv_lora_rank(self.kv_lora_rank)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        """Writes RoPE's settings, in which one log multiplier stands for both of YaRN's mscales."""
        plain = self.rope.model_copy(update={"mscale": None})
        plain.add_settings(writer, self.rotated_size, self.max_position_embeddings)
        if plain.rope_type == "yarn" and plain.mscale_all_dim:
            writer.add_rope_scaling_yarn_log_mul(plain.mscale_all_dim / 10)

    def map_attention(self, mapping: WeightMapper) -> None:
        hidden, heads, rank = self.hidden_size, self.num_attention_heads, self.kv_lora_rank
        nope_size, value_size = self.qk_nope_head_dim, self.v_head_dim
        queries = heads * (nope_size + self.qk_rope_head_dim)
        if self.q_lora_rank:
            mapping.linear("attn_q_a", "self_attn.q_a_proj", self.q_lora_rank, hidden)
            self.map_norm(mapping, "attn_q_a_norm", "self_attn.q_a_layernorm", self.q_lora_rank)
            mapping.linear("attn_q_b", "self_attn.q_b_proj", queries, self.q_lora_rank)
        else:
            mapping.linear("attn_q", "self_attn.q_proj", queries, hidden)
        mapping.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", rank + self.qk_rope_head_dim, hidden)
        self.map_norm(mapping, "attn_kv_a_norm", "self_attn.kv_a_layernorm", rank)

        head_rows = nope_size + value_size
        both = mapping.take("self_attn.kv_b_proj.weight", heads * head_rows, rank)

        def keys(rows: Floats) -> Floats:
            return rows.reshape(-1, head_rows, rank)[:, :nope_size].swapaxes(1, 2)

        def values(rows: Floats) -> Floats:
            return rows.reshape(-1, head_rows, rank)[:, nope_size:]

        mapping.derive("attn_k_b.weight", (heads, rank, nope_size), both, keys, head_rows)
        mapping.derive("attn_v_b.weight", (heads, value_size, rank), both, values, head_rows)
        mapping.linear("attn_output", "self_attn.o_proj", hidden, heads * value_size)


class DeepseekV2(_Deepseek):
    """DeepSeek V2, whose router takes a softmax."""

    only_values = _SHARED_VALUES | {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "norm_topk_prob": (False,),
    }

    topk_method: str = "greedy"

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        writer.add_expert_gating_func(ExpertGatingFuncType.SOFTMAX)
        self.add_groups(writer, self.topk_method == "group_limited_greedy")


class DeepseekV3(SigmoidExperts, _Deepseek):
    """DeepSeek V3 and R1. Their layer for multi-token prediction is left out, as llama.cpp leaves it."""

    only_values = _SHARED_VALUES | {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    n_group: Experts | None = 8
    topk_group: Experts | None = 4
