"""Kimi Linear, under its publisher's names or those of transformers."""

import re
from typing import Any, ClassVar, Literal

from gguf import GGUFWriter
from pydantic import AliasChoices, Field, model_validator

from layerline.convert.families.base import CountOrZero, Experts
from layerline.convert.families.deepseek2 import DeepseekV3
from layerline.convert.families.recurrent import Heads, check_state, decay_rates, keep_float, runs_at
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.features import StateRule, StateShape

# The publisher's keys, and what transformers and DeepSeek call them.
_KEYS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_LINEAR_KEYS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "full_attn_layers": "full_attn_layers",
    "kda_layers": "kda_layers",
}
_TENSORS = {
    "block_sparse_moe": "mlp",
    "self_attn.forget_gate": "self_attn",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
_RENAMED = re.compile(rf"\b({'|'.join(map(re.escape, _TENSORS))})\b")


class KimiLinear(DeepseekV3):
    """Kimi Linear: DeepSeek V3 without RoPE, and with Kimi Delta Attention in most layers."""

    architecture = "kimi-linear"
    only_values = DeepseekV3.only_values | {
        "mla_use_nope": (True,),
        "moe_router_activation_func": ("sigmoid",),
        "use_grouped_topk": (True,),
    }

    further_linear_keys: ClassVar[tuple[str, ...]] = ()  # those of `linear_attn_config` that a subclass knows

    rms_norm_eps: Positive = 1e-5
    q_lora_rank: Count | None = None
    first_k_dense_replace: CountOrZero = 1
    n_routed_experts: Experts = Field(validation_alias=AliasChoices("num_experts", "num_local_experts"))
    n_group: Experts | None = 1
    topk_group: Experts | None = 1
    num_nextn_predict_layers: CountOrZero = 0
    linear_head_dim: Count = 128
    linear_num_heads: Heads = 32
    linear_conv_kernel_dim: Count = 4
    linear_attn_config: dict[str, Any] = {}
    full_attn_layers: list[int] = []  # counted from 1
    kda_layers: list[int] = []
    layer_types: list[Literal["linear_attention", "full_attention"]] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        if (text := settings.get("text_config")) and isinstance(text, dict):
            return settings | {"text_config": cls._renamed(text)}
        return cls._renamed(settings)

    @staticmethod
    def _renamed(settings: dict[str, Any]) -> dict[str, Any]:
        renamed = settings | {new: settings[old] for old, new in _KEYS.items() if old in settings}
        if isinstance(linear := settings.get("linear_attn_config"), dict):
            renamed |= {new: linear[old] for old, new in _LINEAR_KEYS.items() if old in linear}
        if isinstance(kinds := settings.get("mlp_layer_types"), list):
            renamed["first_k_dense_replace"] = kinds.count("dense")
        return renamed

    @property
    def state(self) -> StateShape:
        heads, size = self.linear_num_heads, self.linear_head_dim
        return StateShape(StateRule.CHANNEL_DELTA, heads, heads, size, size, self.linear_conv_kernel_dim)

    @property
    def recurrent_layers(self) -> list[bool]:
        if self.layer_types is not None:
            return [kind == "linear_attention" for kind in self.layer_types]
        recurrent = set(self.kda_layers)
        return [i + 1 in recurrent for i in range(self.num_hidden_layers)]

    def is_recurrent(self, layer: int) -> bool:
        """Returns whether a layer has a state. One for multi-token prediction has attention."""
        return layer < self.num_hidden_layers and self.recurrent_layers[layer]

    def check(self) -> None:
        super().check()
        check_state(self.state)
        for key in self.linear_attn_config.keys() - {*_LINEAR_KEYS, *self.further_linear_keys}:
            raise unsupported(f"its linear_attn_config has {key:.40}")
        if self.linear_num_heads != self.num_attention_heads:
            raise unsupported(f"{self.architecture} has one number of heads for both kinds of layer")
        if self.mlp_layer_types and self.mlp_layer_types != sorted(self.mlp_layer_types):
            raise unsupported("its mlp_layer_types are not some dense ones, and then sparse")
        layers, listed = self.num_hidden_layers, sorted(self.full_attn_layers + self.kda_layers)
        is_described = self.layer_types is not None or listed == list(range(1, layers + 1))
        if not is_described or len(self.recurrent_layers) != layers:
            raise invalid("config.json does not give each layer one kind of attention")

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        writer.add_ssm_conv_kernel(self.linear_conv_kernel_dim)
        writer.add_kda_head_dim(self.linear_head_dim)

    def add_kv_settings(self, writer: GGUFWriter) -> None:
        layers = range(self.num_hidden_layers + self.mtp_layers)
        writer.add_head_count_kv([int(not self.is_recurrent(layer)) for layer in layers])
        self.add_latent_settings(writer)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        """Writes only the size of the key that all heads share, which here does not rotate."""
        writer.add_rope_dimension_count(self.qk_rope_head_dim)

    def text_tensors(self, checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        return {
            _RENAMED.sub(lambda found: _TENSORS[found[0]], name): tensor
            for name, tensor in super().text_tensors(checkpoint).items()
        }

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        self.map_norm(mapping, "attn_norm", "input_layernorm")
        if self.is_recurrent(layer):
            self._map_delta_attention(mapping)
        else:
            self.map_attention(mapping)
        self.map_feed_forward(mapping, layer)

    def _map_delta_attention(self, mapping: WeightMapper) -> None:
        hidden, heads, size = self.hidden_size, self.linear_num_heads, self.linear_head_dim
        width = heads * size
        for part in "qkv":
            mapping.linear(f"attn_{part}", f"self_attn.{part}_proj", width, hidden)
        self._map_convolutions(mapping, width)
        self.map_low_rank(mapping, "f")
        self.map_gate_and_rates(mapping)
        mapping.linear("ssm_beta", "self_attn.b_proj", heads, hidden)
        mapping.copy("ssm_dt.bias", "self_attn.dt_bias", width)
        self.map_norm(mapping, "ssm_norm", "self_attn.o_norm", size)
        mapping.linear("attn_output", "self_attn.o_proj", hidden, width)

    def map_gate_and_rates(self, mapping: WeightMapper) -> None:
        self.map_low_rank(mapping, "g")
        rates = mapping.take("self_attn.A_log", 1, 1, self.linear_num_heads, 1)
        keep_float(mapping, "ssm_a", (self.linear_num_heads, 1), rates, change=decay_rates)

    def map_low_rank(self, mapping: WeightMapper, part: str) -> None:
        size = self.linear_head_dim
        mapping.linear(f"ssm_{part}_a", f"self_attn.{part}_a_proj", size, self.hidden_size)
        mapping.linear(f"ssm_{part}_b", f"self_attn.{part}_b_proj", self.linear_num_heads * size, size)

    def _map_convolutions(self, mapping: WeightMapper, width: int) -> None:
        """Maps the convolutions of queries, keys and values, which transformers joins into one."""
        taps, name = self.linear_conv_kernel_dim, "self_attn.conv1d.weight"
        joined = mapping.take(name, 3 * width, 1, taps) if mapping.holds(name) else None
        for index, part in enumerate("qkv"):
            source = joined or mapping.take(f"self_attn.{part}_conv1d.weight", width, 1, taps)
            runs = runs_at([index * width if joined else 0], width)
            keep_float(mapping, f"ssm_conv1d_{part}.weight", (width, 1, taps), source, runs)
