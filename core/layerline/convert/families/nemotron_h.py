"""Nemotron-H and Nemotron 3, under their publisher's names or those of transformers."""

import math
import re
from typing import Annotated, Any

from gguf import GGUFWriter
from pydantic import AliasChoices, Field, model_validator

from layerline.convert.families.base import CountOrZero, Experts, FamilyConfig, add_experts
from layerline.convert.families.recurrent import Heads, add_ssm_settings, check_state, decay_rates, keep_float
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.features import StateRule, StateShape

# A pattern has one of these for each layer.
_MAMBA, _ATTENTION, _DENSE, _EXPERTS = "M*-E"
_LETTERS = {
    "mamba": _MAMBA,
    "linear_attention": _MAMBA,
    "attention": _ATTENTION,
    "full_attention": _ATTENTION,
    "mlp": _DENSE,
    "moe": _EXPERTS,
}
_PATTERN_KEYS = {
    "layers_block_type": "hybrid_override_pattern",
    "mtp_layers_block_type": "mtp_hybrid_override_pattern",
}
_NO_LIMIT = ([0, math.inf], [0, {"__float__": "Infinity"}])
_NAMES = {"model.embeddings.weight": "model.embed_tokens.weight", "model.norm_f.weight": "model.norm.weight"}


def _also(*names: str, default: int) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class NemotronH(FamilyConfig):
    """Nemotron's hybrids, in which a layer is only one of Mamba-2, attention, an MLP or experts."""

    names_own_code = True
    only_values = {
        "mlp_hidden_act": ("relu2",),
        "mamba_hidden_act": ("silu", "swish"),
        "sliding_window": (),
        "time_step_limit": _NO_LIMIT,
        "mamba_dt_limit": _NO_LIMIT,
        **dict.fromkeys(("attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"), (False,)),
    }

    hybrid_override_pattern: Annotated[str, Field(pattern=r"^[M*E-]+$")]
    mtp_hybrid_override_pattern: str = _ATTENTION + _EXPERTS
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_epsilon")
    num_key_value_heads: Count | None = 8
    head_dim: Count | None = _also("head_dim", "attention_head_dim", default=128)
    mamba_num_heads: Heads = 128
    mamba_head_dim: Count = 64
    ssm_state_size: Count = 128
    n_groups: Heads = _also("mamba_n_groups", "n_groups", default=8)
    conv_kernel: Count = _also("mamba_d_conv", "conv_kernel", default=4)
    use_conv_bias: bool = _also("mamba_conv_bias", "use_conv_bias", default=True)
    n_routed_experts: Experts = 8
    n_shared_experts: CountOrZero = 1
    num_experts_per_tok: Experts = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    routed_scaling_factor: Positive = 1
    norm_topk_prob: bool = True
    n_group: Experts = 1
    topk_group: Experts = 1

    @model_validator(mode="before")
    @classmethod
    def _spell_patterns(cls, settings: Any) -> Any:
        """Turns lists of the layers' kinds into patterns, whose length is the number of layers."""
        if not isinstance(settings, dict):
            return settings
        settings = settings | {
            pattern: "".join(_LETTERS.get(str(kind), "?") for kind in settings[key])
            for key, pattern in _PATTERN_KEYS.items()
            if isinstance(settings.get(key), list)
        }
        pattern = settings.get("hybrid_override_pattern")
        return settings | {"num_hidden_layers": len(pattern)} if isinstance(pattern, str) else settings

    @property
    def architecture(self) -> str:  # type: ignore[override]
        return "nemotron_h_moe" if _EXPERTS in self.hybrid_override_pattern else "nemotron_h"

    @property
    def state(self) -> StateShape:
        sizes = self.ssm_state_size, self.mamba_head_dim, self.conv_kernel
        return StateShape(StateRule.MAMBA2, self.mamba_num_heads, self.n_groups, *sizes)

    @property
    def drafting_prefixes(self) -> tuple[str, ...]:
        return ("mtp.",)

    def has_mtp(self, checkpoint: dict[str, StoredTensor]) -> bool:
        """A GGUF has room only for attention and then experts, which it holds as one layer."""
        return (
            "mtp.layers.0.eh_proj.weight" in checkpoint
            and self.mtp_hybrid_override_pattern == _ATTENTION + _EXPERTS
            and _EXPERTS in self.hybrid_override_pattern
        )

    def check(self) -> None:
        super().check()
        check_state(self.state)
        if {_DENSE, _EXPERTS} <= set(self.hybrid_override_pattern):
            raise unsupported("nemotron_h_moe cannot have dense layers beside those with experts")
        if self.topk_group > self.n_group:
            raise invalid("config.json: topk_group is above n_group")

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        writer.add_layer_norm_eps(self.rms_norm_eps)  # llama.cpp requires it.
        add_ssm_settings(writer, self.state)

    def add_feed_forward_settings(self, writer: GGUFWriter) -> None:
        if _EXPERTS not in self.hybrid_override_pattern:
            writer.add_feed_forward_length(self._in_layers(_DENSE, self.intermediate_size))
            return
        writer.add_feed_forward_length(self._in_layers(_EXPERTS, self.moe_intermediate_size))
        add_experts(writer, self.n_routed_experts, self.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.moe_intermediate_size)
        writer.add_expert_shared_count(self.n_shared_experts)
        writer.add_expert_shared_feed_forward_length(self.moe_shared_expert_intermediate_size)
        writer.add_expert_weights_norm(self.norm_topk_prob)
        writer.add_expert_weights_scale(self.routed_scaling_factor)
        if self.topk_group < self.n_group:
            writer.add_expert_group_count(self.n_group)
            writer.add_expert_group_used_count(self.topk_group)
        if self.moe_latent_size:
            writer.add_moe_latent_size(self.moe_latent_size)

    def add_kv_settings(self, writer: GGUFWriter) -> None:
        writer.add_head_count_kv(self._in_layers(_ATTENTION, self.kv_heads))
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        """Writes nothing, since no layer has RoPE."""

    def text_tensors(self, checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        renamed = {re.sub(r"^backbone\.", "model.", name): tensor for name, tensor in checkpoint.items()}
        return {_NAMES.get(name, name): tensor for name, tensor in renamed.items()}

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "attn_norm", "norm")
        blocks = {
            _MAMBA: self._map_mamba,
            _ATTENTION: self.map_attention,
            _DENSE: self._map_dense,
            _EXPERTS: self._map_experts,
        }
        blocks[self.hybrid_override_pattern[layer]](mapping)

    def map_attention(self, mapping: WeightMapper) -> None:
        hidden, size, heads = self.hidden_size, self.head_size, self.num_attention_heads
        for letter, count in (("q", heads), ("k", self.kv_heads), ("v", self.kv_heads)):
            mapping.linear(f"attn_{letter}", f"mixer.{letter}_proj", count * size, hidden)
        mapping.linear("attn_output", "mixer.o_proj", hidden, heads * size)

    def map_mtp(self, mapping: WeightMapper) -> None:
        layer, hidden = self.num_hidden_layers, self.hidden_size
        mapping.enter(layer, "mtp.layers.0.")
        mapping.linear("nextn.eh_proj", "eh_proj", hidden, 2 * hidden)
        for role, module in (("nextn.enorm", "enorm"), ("nextn.hnorm", "hnorm"), ("attn_norm", "norm")):
            self.map_norm(mapping, role, module)
        self.map_attention(mapping)
        mapping.enter(layer, "mtp.layers.1.")
        self.map_norm(mapping, "post_attention_norm", "norm")
        self._map_experts(mapping)
        self.map_norm(mapping, "nextn.shared_head_norm", "final_layernorm")

    def _in_layers(self, letter: str, value: int) -> list[int]:
        """Returns `value` for the layers of one kind and for the predictor, and 0 for the others."""
        return [value * (own == letter) for own in self.hybrid_override_pattern] + [value] * self.mtp_layers

    def _map_mamba(self, mapping: WeightMapper) -> None:
        state, hidden = self.state, self.hidden_size
        heads, channels, values = state.heads, state.conv_channels, state.heads * state.value_size
        mapping.linear("ssm_in", "mixer.in_proj", values + channels + heads, hidden)
        conv = mapping.take("mixer.conv1d.weight", channels, 1, state.conv_width)
        keep_float(mapping, "ssm_conv1d.weight", conv.shape[::2], conv)
        if self.use_conv_bias:
            mapping.copy("ssm_conv1d.bias", "mixer.conv1d.bias", channels)
        mapping.copy("ssm_dt.bias", "mixer.dt_bias", heads)
        keep_float(mapping, "ssm_a", (heads, 1), mapping.take("mixer.A_log", heads), change=decay_rates)
        keep_float(mapping, "ssm_d", (heads, 1), mapping.take("mixer.D", heads))
        groups = state.key_heads, values // state.key_heads
        keep_float(mapping, "ssm_norm.weight", groups, mapping.take("mixer.norm.weight", values))
        mapping.linear("ssm_out", "mixer.out_proj", hidden, values)

    def _map_dense(self, mapping: WeightMapper) -> None:
        self._map_ungated(mapping, "mixer", self.intermediate_size)

    def _map_experts(self, mapping: WeightMapper) -> None:
        hidden, count, latent = self.hidden_size, self.n_routed_experts, self.moe_latent_size
        mapping.linear("ffn_gate_inp", "mixer.gate", count, hidden)
        mapping.copy("exp_probs_b.bias", "mixer.gate.e_score_correction_bias", count)
        if latent:
            mapping.linear("ffn_latent_down", "mixer.fc1_latent_proj", latent, hidden)
            mapping.linear("ffn_latent_up", "mixer.fc2_latent_proj", hidden, latent)
        names = None, "up_proj", "down_proj"
        mapping.expert_stacks("mixer.experts", count, latent or hidden, self.moe_intermediate_size, names)
        self._map_ungated(mapping, "mixer.shared_experts", self.moe_shared_expert_intermediate_size, "_shexp")

    def _map_ungated(self, mapping: WeightMapper, module: str, width: int, suffix: str = "") -> None:
        mapping.linear(f"ffn_up{suffix}", f"{module}.up_proj", width, self.hidden_size)
        mapping.linear(f"ffn_down{suffix}", f"{module}.down_proj", self.hidden_size, width)
