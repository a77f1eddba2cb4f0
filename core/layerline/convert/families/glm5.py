"""GLM-5 to 5.2, and the text of GLM-5.3-Flash. Both have latent attention with an indexer."""

from typing import Annotated, Any, Literal

from gguf import GGUFWriter
from pydantic import AliasChoices, Field, model_validator

from layerline.convert.families.base import CountOrZero, Experts, check_head_size, text_settings
from layerline.convert.families.glm import Glm4MoeLite
from layerline.convert.families.hyper_connections import HyperConnected
from layerline.convert.families.kimi_linear import KimiLinear
from layerline.convert.families.recurrent import Heads, decay_rates, keep_float
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, MAX_TOP_K, ratio_fault

_SPARSE_LAYER_TYPES = ("indexed_attention", "deepseek_sparse_attention")


class GlmDsa(Glm4MoeLite):
    """GLM-5 to 5.2. Some of 5.2's layers have no indexer, and share an earlier layer's selection."""

    architecture = "glm-dsa"
    only_values = Glm4MoeLite.only_values | {"indexer_rope_interleave": (True,)}

    q_lora_rank: Count = 2048
    first_k_dense_replace: CountOrZero = 3
    index_n_heads: Heads = 32
    index_head_dim: Count = 128
    index_topk: Annotated[int, Field(gt=0, le=MAX_TOP_K)] = 2048
    # The first of these three that is set says which layers have an indexer.
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: Annotated[str, Field(pattern="^[FS]*$")] | list[Literal["full", "shared"]] | None = (
        None
    )
    index_topk_freq: CountOrZero = 1
    index_skip_topk_offset: CountOrZero = 2

    @property
    def indexed_layers(self) -> list[bool]:
        if kinds := self.indexer_types or self.index_topk_pattern:
            return [kind in ("full", "F") for kind in kinds]
        period, offset = max(1, self.index_topk_freq), self.index_skip_topk_offset
        return [max(0, i + 1 - offset) % period == 0 for i in range(self.num_hidden_layers)]

    def check(self) -> None:
        super().check()
        check_head_size("index_head_dim", self.index_head_dim)
        if len(self.indexed_layers) != self.num_hidden_layers:
            raise invalid("config.json does not say for each layer whether it has an indexer")

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        writer.add_indexer_head_count(self.index_n_heads)
        writer.add_indexer_key_length(self.index_head_dim)
        writer.add_indexer_top_k(self.index_topk)
        writer.add_array(f"{self.architecture}.attention.indexer.types", self.indexed_layers)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        super().map_layer(mapping, layer)
        if self.has_indexer(mapping, layer):
            self.map_indexer(mapping)
        mapping.skip("self_attn.indexer.")  # transformers does not load those of a layer that shares one.

    def has_indexer(self, mapping: WeightMapper, layer: int) -> bool:
        if layer < self.num_hidden_layers:
            return self.indexed_layers[layer]
        return mapping.holds("self_attn.indexer.wk.weight")

    def map_indexer(self, mapping: WeightMapper) -> None:
        hidden, heads, size = self.hidden_size, self.index_n_heads, self.index_head_dim
        mapping.linear("indexer.attn_q_b", "self_attn.indexer.wq_b", heads * size, self.q_lora_rank)
        mapping.linear("indexer.attn_k", "self_attn.indexer.wk", size, hidden)
        for part in ("weight", "bias"):
            mapping.copy(f"indexer.k_norm.{part}", f"self_attn.indexer.k_norm.{part}", size)
        weights = mapping.take("self_attn.indexer.weights_proj.weight", heads, hidden)
        keep_float(mapping, "indexer.proj.weight", weights.shape, weights)


class Glm5Next(GlmDsa, KimiLinear, HyperConnected):
    """GLM-5.3-Flash: Kimi Linear's layers with an indexer over pooled keys, between hyper-connections."""

    architecture = "glm5-next"
    only_values = KimiLinear.only_values | {"mhc": (True,), "index_kpool_always_select_tail": (True,)}

    head_dim: CountOrZero | None = None
    q_lora_rank: Count = 1536
    qk_nope_head_dim: Count = 256
    qk_rope_head_dim: Literal[0] = 0
    n_routed_experts: Experts = Field(validation_alias=AliasChoices("n_routed_experts", "num_local_experts"))
    layer_types: list[Literal["linear_attention", "full_attention"]]
    linear_num_heads: Heads = 64
    linear_lower_bound: Annotated[float, Field(gt=-1e6, lt=0)] | None = -5.0
    index_kpool: Annotated[int, Field(gt=1, le=MAX_BLOCK_TOKENS)] = 16
    swiglu_limit: Positive = 10.0

    @model_validator(mode="before")
    @classmethod
    def _as_kimi_linear(cls, settings: Any) -> Any:
        """Gives the layers' kinds Kimi Linear's names, and lifts the decay's bound out of its settings."""
        if not isinstance(settings, dict):
            return settings
        own = text_settings(settings)
        if isinstance(kinds := own.get("layer_types"), list):
            own["layer_types"] = ["full_attention" if kind in _SPARSE_LAYER_TYPES else kind for kind in kinds]
        if isinstance(linear := own.get("linear_attn_config"), dict):
            own["linear_attn_config"] = linear = dict(linear)
            bound = linear.pop("gate_lower_bound", own.pop("linear_lower_bound", -5.0))
            if not linear.pop("safe_gate", True) or bound is not None:
                own["linear_lower_bound"] = bound
        return own

    @property
    def head_size(self) -> int:
        return self.qk_nope_head_dim

    def check(self) -> None:
        super().check()
        if fault := ratio_fault(self.index_kpool):
            raise unsupported(fault)
        if self.index_topk % self.index_kpool:
            raise invalid("config.json: index_topk is not a multiple of index_kpool")

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        name, limits = self.architecture, [self.swiglu_limit] * (self.num_hidden_layers + self.mtp_layers)
        writer.add_layer_norm_eps(1e-6)
        writer.add_uint32(f"{name}.attention.indexer.kpool", self.index_kpool)
        writer.add_bool(f"{name}.attention.indexer.kpool_select_tail", True)
        writer.add_swiglu_clamp_exp(limits)
        writer.add_swiglu_clamp_shexp(limits)
        if self.linear_lower_bound is not None:
            writer.add_float32(f"{name}.kda.gate_lower_bound", self.linear_lower_bound)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        super().map_layer(mapping, layer)
        if layer < self.num_hidden_layers:  # The layer for multi-token prediction has one stream.
            self.map_connections(mapping)

    def has_indexer(self, mapping: WeightMapper, layer: int) -> bool:
        return not self.is_recurrent(layer) and super().has_indexer(mapping, layer)

    def map_indexer(self, mapping: WeightMapper) -> None:
        super().map_indexer(mapping)
        size = self.index_head_dim
        for part, shape in (("gate", (size, self.hidden_size)), ("ape", (self.index_kpool, size))):
            source = mapping.take(f"self_attn.indexer.index_kpool_compress_{part}", *shape)
            keep_float(mapping, f"indexer_compressor_{part}.weight", shape, source)

    def map_gate_and_rates(self, mapping: WeightMapper) -> None:
        self.map_low_rank(mapping, "g")
        rates = mapping.take("self_attn.A_log", self.linear_num_heads)
        keep_float(mapping, "ssm_a", rates.shape, rates, change=decay_rates)
