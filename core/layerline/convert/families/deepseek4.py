"""DeepSeek V4 and the text of V4.1, under DeepSeek's own names. Experts in FP4 stay so, as MXFP4."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray
from pydantic import Field, model_validator

from layerline.convert.families.base import (
    CountOrZero,
    Experts,
    FamilyConfig,
    Vocabulary,
    add_experts,
    check_head_size,
    text_settings,
)
from layerline.convert.families.engram import hash_constants, token_map
from layerline.convert.families.hyper_connections import HyperConnected
from layerline.convert.families.ngram_tables import (
    HashConstants,
    HeadsPerNgram,
    NgramSize,
    add_ngram_settings,
    add_table,
)
from layerline.convert.families.recurrent import Heads, keep_float
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.quantization import Weight
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.compressed_builder import INDEXED_RATIO
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, MAX_TOP_K, ratio_fault

Ratio = Annotated[int, Field(ge=0, le=MAX_BLOCK_TOKENS)]
TopK = Annotated[int, Field(gt=0, le=MAX_TOP_K)]
LayerKind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]

_SQRT_SOFTPLUS = 4  # the value of `expert_gating_func`, which the released `gguf` lacks
_EXPERT_NAMES = ("w1", "w3", "w2")
_IMAGE_TENSORS = ("vision.", "aligner.", "image_")
# The last two undo what transformers does to the publisher's names when it saves a checkpoint.
_RENAMED = {
    "model.embed.": "model.embed_tokens.",
    "model.head.": "lm_head.",
    "model.mtp.": "mtp.",
    ".hc_head.hc_": ".hc_head_",
    ".attn.norm.": ".attn.kv_norm.",
}
_USUAL_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": 4,
    "heavily_compressed_attention": 128,
}


class _Deepseek4(HyperConnected):
    """What both versions share, which is all but the compressors and the indexers."""

    rope_kinds = ("default", "yarn")
    only_values = FamilyConfig.only_values | {
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "scoring_func": ("sqrtsoftplus",),
        "topk_method": ("noaux_tc",),
        "gate_temp": (1,),
    }

    intermediate_size: Count = Field(validation_alias="moe_intermediate_size")
    num_key_value_heads: Literal[1] = 1
    head_dim: Count = 512
    qk_rope_head_dim: Count = 64
    q_lora_rank: Count = 1024
    o_groups: Heads = 8
    o_lora_rank: Count = 1024
    sliding_window: Count = 128
    compress_ratios: list[Ratio] = []
    compress_rope_theta: Annotated[Positive, Field(gt=1)] = 160_000
    index_n_heads: Heads = 64
    index_head_dim: Count = 128
    index_topk: TopK = 512
    rms_norm_eps: Annotated[float, Field(gt=1e-30, lt=1)] = 1e-6  # V4.1's is 1e-20.
    n_routed_experts: Experts = 256
    n_shared_experts: Experts = 1
    num_experts_per_tok: Experts = 6
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10

    @property
    def rotated_size(self) -> int:
        return self.qk_rope_head_dim

    @property
    def ratios(self) -> list[int]:
        """Each layer's compression ratio."""
        return self.compress_ratios[: self.num_hidden_layers]

    @property
    def hash_layers(self) -> int:
        """How many of the first layers choose their experts by the token's id."""
        return 0

    def check(self) -> None:
        super().check()
        for key in ("index_head_dim", "o_lora_rank"):
            check_head_size(key, getattr(self, key))
        if len(self.ratios) < self.num_hidden_layers:
            raise invalid("config.json does not give each layer's compression ratio")
        for ratio in filter(None, self.ratios):
            if fault := ratio_fault(ratio):
                raise unsupported(fault)
        if self.num_attention_heads % self.o_groups:
            raise invalid("config.json: num_attention_heads is not a multiple of o_groups")
        if self.rope.attention_factor not in (None, 1) or self.rope.mscale:
            raise unsupported(
                f"{self.architecture}'s YaRN can have no mscale, and only 1 for attention_factor"
            )

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        name, limits = self.architecture, [self.swiglu_limit] * (self.num_hidden_layers + self.mtp_layers)
        writer.add_q_lora_rank(self.q_lora_rank)
        writer.add_sliding_window(self.sliding_window)
        writer.add_uint32(f"{name}.attention.output_group_count", self.o_groups)
        writer.add_uint32(f"{name}.attention.output_lora_rank", self.o_lora_rank)
        writer.add_array(f"{name}.attention.compress_ratios", self.ratios + [0] * self.mtp_layers)
        writer.add_indexer_head_count(self.index_n_heads)
        writer.add_indexer_key_length(self.index_head_dim)
        writer.add_indexer_top_k(self.index_topk)
        writer.add_swiglu_clamp_exp(list(map(float, limits)))
        writer.add_swiglu_clamp_shexp(list(map(float, limits)))

    def add_feed_forward_settings(self, writer: GGUFWriter) -> None:
        add_experts(writer, self.n_routed_experts, self.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.intermediate_size)
        writer.add_expert_shared_count(self.n_shared_experts)
        writer.add_expert_weights_scale(self.routed_scaling_factor)
        writer.add_expert_weights_norm(self.norm_topk_prob)
        writer.add_uint32(f"{self.architecture}.expert_gating_func", _SQRT_SOFTPLUS)
        writer.add_uint32(f"{self.architecture}.hash_layer_count", self.hash_layers)

    def add_rope_settings(self, writer: GGUFWriter) -> None:
        """Writes RoPE's settings. The architecture itself says that YaRN has no gain."""
        plain = self.rope.model_copy(update={"attention_factor": None})
        plain.add_settings(writer, self.rotated_size, self.max_position_embeddings)
        writer.add_float32(f"{self.architecture}.attention.compress_rope_freq_base", self.compress_rope_theta)

    def text_tensors(self, checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Gives the outer tensors, and the parts of quantised matrices, the names that other families use."""
        named = {
            _usual_name(name): tensor
            for name, tensor in checkpoint.items()
            if not name.startswith(_IMAGE_TENSORS)
        }
        for name in [name for name in named if name.endswith(".scale")]:
            matrix = f"{name.removesuffix('scale')}weight"
            if matrix in named and named[matrix].dtype in ("I8", "U8"):
                named[f"{matrix}_packed"], named[f"{matrix}_scale"] = named.pop(matrix), named.pop(name)
            elif matrix in named:
                named[f"{matrix}_scale_inv"] = named.pop(name)
        return named

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        self.map_connections(mapping)
        self.map_norm(mapping, "attn_norm", "attn_norm")
        self.map_attention(mapping)
        if layer < self.num_hidden_layers and self.ratios[layer]:
            self.map_compression(mapping, layer)
        self.map_norm(mapping, "ffn_norm", "ffn_norm")
        self.map_mlp(mapping, layer)

    def map_attention(self, mapping: WeightMapper) -> None:
        hidden, heads, size, rank = (
            self.hidden_size,
            self.num_attention_heads,
            self.head_dim,
            self.q_lora_rank,
        )
        grouped = self.o_groups * self.o_lora_rank
        mapping.copy("attn_sinks.weight", "attn.attn_sink", heads)
        mapping.linear("attn_q_a", "attn.wq_a", rank, hidden)
        self.map_norm(mapping, "attn_q_a_norm", "attn.q_norm", rank)
        mapping.linear("attn_q_b", "attn.wq_b", heads * size, rank)
        mapping.linear("attn_kv", "attn.wkv", size, hidden)
        self.map_norm(mapping, "attn_kv_a_norm", "attn.kv_norm", size)
        mapping.linear("attn_output_a", "attn.wo_a", grouped, heads // self.o_groups * size)
        mapping.linear("attn_output_b", "attn.wo_b", hidden, grouped)

    def map_compression(self, mapping: WeightMapper, layer: int) -> None:
        """Maps any compressors and indexer of a layer that sees compressed rows."""
        raise NotImplementedError

    def map_compressor(
        self, mapping: WeightMapper, role: str, module: str, size: int, width: int, *, gated: bool = True
    ) -> None:
        mapping.linear(f"{role}_kv", f"{module}.wkv", width, self.hidden_size)
        if gated:
            mapping.linear(f"{role}_gate", f"{module}.wgate", width, self.hidden_size)
        self.map_norm(mapping, f"{role}_norm", f"{module}.norm", size)

    def map_indexer_queries(self, mapping: WeightMapper) -> None:
        heads = self.index_n_heads
        mapping.linear("indexer.attn_q_b", "attn.indexer.wq_b", heads * self.index_head_dim, self.q_lora_rank)
        weights = mapping.take("attn.indexer.weights_proj.weight", heads, self.hidden_size)
        keep_float(mapping, "indexer.proj.weight", weights.shape, weights)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        hidden, width, count = self.hidden_size, self.intermediate_size, self.n_routed_experts
        mapping.experts("ffn", count, hidden, width, _EXPERT_NAMES)
        shared = self.n_shared_experts * width
        shapes = {"gate": (shared, hidden), "up": (shared, hidden), "down": (hidden, shared)}
        for (role, shape), name in zip(shapes.items(), _EXPERT_NAMES, strict=True):
            mapping.linear(f"ffn_{role}_shexp", f"ffn.shared_experts.{name}", *shape)
        if layer < self.hash_layers:
            table = mapping.take(
                "ffn.gate.tid2eid", self.vocab_size, self.num_experts_per_tok, types=("I64", "I32")
            )
            rows, kind = partial(_expert_numbers, table, count), GGMLQuantizationType.I32
            mapping.add(Weight("ffn_gate_tid2eid.weight", table.shape, rows, table.name, table.size, kind))
        else:
            mapping.copy("exp_probs_b.bias", "ffn.gate.bias", count)
        mapping.skip("ffn.gate.bias")  # Any that are left route only images' tokens.


class DeepseekV4(_Deepseek4):
    """DeepSeek V4. Its settings may be in the publisher's form, or in the one that transformers saves."""

    architecture = "deepseek4"

    num_hash_layers: CountOrZero = 3
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    layer_types: list[LayerKind] | None = None
    compress_rates: dict[LayerKind, Annotated[Ratio, Field(gt=1)]] | None = None

    @model_validator(mode="before")
    @classmethod
    def _join_ropes(cls, settings: Any) -> Any:
        """Takes the scaling from the compressed layers' RoPE, if the two kinds are given apart."""
        if not isinstance(settings, dict):
            return settings
        own = text_settings(settings)
        match own.get("rope_parameters"):
            case {"main": dict(main), "compress": dict(compress)}:
                if main.get("rope_type", "default") != "default":
                    raise ValueError("only the compressed layers' RoPE can be scaled")
                own["rope_parameters"] = compress | {"rope_theta": main.get("rope_theta", 10_000)}
                own["compress_rope_theta"] = compress.get("rope_theta")
        return own

    @property
    def rotated_size(self) -> int:
        return self.partly_rotated_size if self.partial_rotary_factor else self.qk_rope_head_dim

    @property
    def ratios(self) -> list[int]:
        if self.layer_types is None:
            return super().ratios
        ratios = _USUAL_RATIOS | {str(kind): ratio for kind, ratio in (self.compress_rates or {}).items()}
        return [ratios[kind] for kind in self.layer_types[: self.num_hidden_layers]]

    @property
    def hash_layers(self) -> int:
        if self.mlp_layer_types is None:
            return min(self.num_hash_layers, self.num_hidden_layers)
        return len(list(takewhile("hash_moe".__eq__, self.mlp_layer_types[: self.num_hidden_layers])))

    def check(self) -> None:
        super().check()
        for kind, ratio in zip(self.layer_types or [], self.ratios, strict=False):
            if (kind == "compressed_sparse_attention") != (ratio == INDEXED_RATIO):
                raise unsupported(
                    f"the layers with an indexer, and only they, must have a ratio of {INDEXED_RATIO}"
                )

    def has_mtp(self, checkpoint: dict[str, StoredTensor]) -> bool:
        # Later checkpoints have another kind of drafter under the same prefix.
        return "mtp.0.e_proj.weight" in checkpoint

    def map_embedding(self, mapping: WeightMapper) -> None:
        super().map_embedding(mapping)
        self.map_connection(mapping, "output_hc", "model.hc_head_", self.hc_mult, 1)

    def map_compression(self, mapping: WeightMapper, layer: int) -> None:
        ratio = self.ratios[layer]
        indexed, compressors = ratio == INDEXED_RATIO, {"attn": ("attn.compressor", self.head_dim)}
        if indexed:
            compressors["indexer"] = "attn.indexer.compressor", self.index_head_dim
            self.map_indexer_queries(mapping)
        for owner, (module, size) in compressors.items():
            role, width = f"{owner}_compressor", size * (1 + indexed)
            self.map_compressor(mapping, role, module, size, width)
            keep_float(
                mapping, f"{role}_ape.weight", (ratio, width), mapping.take(f"{module}.ape", ratio, width)
            )

    def map_mtp(self, mapping: WeightMapper) -> None:
        hidden = self.hidden_size
        mapping.enter(self.num_hidden_layers, "mtp.0.")
        self.map_layer(mapping, self.num_hidden_layers)
        for role, module in (("enorm", "enorm"), ("hnorm", "hnorm"), ("shared_head_norm", "norm")):
            self.map_norm(mapping, f"nextn.{role}", module)
        mapping.side_by_side("nextn.eh_proj", ("e_proj", "h_proj"), hidden, hidden)
        self.map_connection(mapping, "nextn.hc_head", "hc_head_", self.hc_mult, 1)


class DeepseekV41(_Deepseek4):
    """DeepSeek V4.1, in which few layers make compressed rows, and a few more pick among them."""

    architecture = "deepseek41"
    only_values = _Deepseek4.only_values | {"num_hash_layers": (0,)}

    kv_source_layer_ids: Annotated[list[CountOrZero], Field(min_length=1)]
    index_source_layer_ids: Annotated[list[CountOrZero], Field(min_length=1)]
    candidate_source_layer_id: Annotated[int, Field(ge=-1, lt=1 << 16)] = -1
    candidate_topk_blocks: Annotated[int, Field(ge=0, le=MAX_TOP_K)] = 0
    candidate_block_size: Ratio = 0
    engram_layer_ids: Annotated[list[CountOrZero], Field(max_length=8)] | None = None
    engram_max_ngram_size: NgramSize = 4
    engram_n_heads: HeadsPerNgram = 8
    engram_head_dim: Count = 256
    engram_vocab_size: Annotated[int, Field(gt=0, lt=1 << 31)] = 16_000_000
    engram_compressed_vocab_size: Vocabulary | None = None
    engram_pad_token_id: Annotated[int, Field(ge=0)] = 2

    @property
    def engram_layers(self) -> list[int]:
        return self.engram_layer_ids or []

    def check(self) -> None:
        super().check()
        if self.engram_layers != sorted(set(self.engram_layers) & set(range(self.num_hidden_layers))):
            raise invalid("config.json: engram_layer_ids are not layers of the model in ascending order")
        if self.engram_layers and self.engram_pad_token_id >= self.vocab_size:
            raise invalid("config.json: engram_pad_token_id is not in the vocabulary")

    def add_token_settings(self, writer: GGUFWriter, folder: Path) -> None:
        if not self.engram_layers:
            return
        numbers = token_map(folder)
        if (len(numbers), max(numbers, default=-1) + 1) != (
            self.vocab_size,
            self.engram_compressed_vocab_size,
        ):
            raise invalid(
                "tokenizer.json does not give config.json's vocab_size and engram_compressed_vocab_size"
            )
        sizes = self.engram_max_ngram_size, self.engram_n_heads, self.engram_head_dim
        add_ngram_settings(writer, self.engram_layers, *sizes, self._hash_constants())
        writer.add_uint32(f"{self.architecture}.engram.pad_token_id", self.engram_pad_token_id)
        writer.add_array(f"{self.architecture}.engram.token_map", numbers)

    def map_embedding(self, mapping: WeightMapper) -> None:
        super().map_embedding(mapping)
        if self.engram_layers:
            rows = np.reshape(self._hash_constants().head_vocab_sizes, (len(self.engram_layers), -1)).sum(1)
            tables = [
                mapping.take(f"model.layers.{layer}.engram.embed.weight", int(count), self.engram_head_dim)
                for layer, count in zip(self.engram_layers, rows, strict=True)
            ]
            add_table(mapping, tables)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        super().map_layer(mapping, layer)
        if layer in self.engram_layers:
            width = (self.engram_max_ngram_size - 1) * self.engram_n_heads * self.engram_head_dim
            mapping.linear("engram_kv", "engram.wkv", (self.hc_mult + 1) * self.hidden_size, width)
            shape = self.hc_mult, self.hidden_size
            queries, keys = (mapping.take(f"engram.{letter}_weight", *shape) for letter in "qk")
            keep_float(
                mapping, "engram_gate.weight", shape, queries, change=lambda q: q * keys.read(0, len(q))
            )

    def _hash_constants(self) -> HashConstants:
        sizes = self.engram_max_ngram_size, self.engram_n_heads, self.engram_vocab_size
        return hash_constants(self.engram_layers, *sizes, self.engram_compressed_vocab_size or 1)

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        prefix = f"{self.architecture}.attention"
        writer.add_array(f"{prefix}.kv_source_layers", self.kv_source_layer_ids)
        writer.add_array(f"{prefix}.indexer.source_layers", self.index_source_layer_ids)
        if self.candidate_source_layer_id >= 0:
            writer.add_int32(f"{prefix}.indexer.candidate_source_layer", self.candidate_source_layer_id)
            writer.add_uint32(f"{prefix}.indexer.candidate_top_k_blocks", self.candidate_topk_blocks)
            writer.add_uint32(f"{prefix}.indexer.candidate_block_size", self.candidate_block_size)

    def map_compression(self, mapping: WeightMapper, layer: int) -> None:
        size = self.head_dim
        if layer in self.kv_source_layer_ids:
            self.map_compressor(
                mapping, "attn_compressor", "attn.compressor", size, size, gated=self.ratios[layer] > 1
            )
            mapping.linear("indexer.attn_k", "attn.indexer.wk", self.index_head_dim, size)
            self.map_norm(mapping, "indexer.k_norm", "attn.indexer.k_norm", self.index_head_dim)
        if layer in self.index_source_layer_ids:
            self.map_indexer_queries(mapping)


def _usual_name(name: str) -> str:
    name = name if name.startswith(("model.", "lm_head.")) else f"model.{name}"
    for own, usual in _RENAMED.items():
        name = name.replace(own, usual)
    return name


def _expert_numbers(table: StoredTensor, experts: int) -> Iterator[NDArray[np.uint8]]:
    numbers = table.read_stored(0, table.shape[0])
    if not 0 <= numbers.min() <= numbers.max() < experts:
        raise invalid(f"tensor {table.name} names an expert that is not among the {experts}")
    yield numbers.astype("<i4").view(np.uint8)
