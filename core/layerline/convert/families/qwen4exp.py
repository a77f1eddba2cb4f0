"""The text of Qwen3.8-Flash-Next, with its n-gram table and its layer for multi-token prediction."""

from typing import Annotated, Any, Self

from gguf import GGUFWriter
from pydantic import Field, PrivateAttr, model_validator

from layerline.convert.families.base import Layers, check_head_size
from layerline.convert.families.ngram_tables import (
    HashConstants,
    HeadsPerNgram,
    NgramSize,
    add_ngram_settings,
    add_table,
)
from layerline.convert.families.qwen_hybrid import Qwen35Moe
from layerline.convert.families.recurrent import Heads, gather_rows, keep_float
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.rope import Count
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.connections import MAX_MIXED_STREAMS
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, MAX_TOP_K, ratio_fault
from layerline.models.recurrent_builder import MAX_CONV_WIDTH, MIN_CONV_WIDTH

_TABLE = "ngram_embedding"


class Qwen4Exp(Qwen35Moe):
    """Qwen3.5's layers, with gated connections in place of their norms."""

    architecture = "qwen4exp"
    only_values = Qwen35Moe.only_values | {"output_gate_type": ("sigmoid",), "indexer_kv_heads": (1,)}

    output_gate_type: str | None = None
    hc_count: Annotated[int, Field(ge=2, le=MAX_MIXED_STREAMS)] = 4
    hc_lowrank: Count = 320
    indexer_n_heads: Heads
    indexer_head_dim: Count
    indexer_budget: Annotated[int, Field(gt=0, le=MAX_TOP_K)]
    indexer_compress_ratio: Annotated[int, Field(ge=2, le=MAX_BLOCK_TOKENS)]
    ple_layer_ids: list[Layers] | None = None  # counted from 1
    ple_embed_dim: Count | None = None
    ple_conv_kernel_size: Annotated[int, Field(ge=MIN_CONV_WIDTH, le=MAX_CONV_WIDTH)] = 4
    ngram_size: NgramSize = 3
    heads_per_ngram: HeadsPerNgram = 8
    hash_reset_token: int | None = None
    _constants: HashConstants | None = PrivateAttr(None)

    @model_validator(mode="before")
    @classmethod
    def _usual_settings(cls, settings: Any) -> Any:
        """Takes the text's own first end token for the hash, and the publisher's names for kinds of layer."""
        if not isinstance(settings, dict):
            return settings
        nested = isinstance(settings.get("text_config"), dict)
        own = dict(settings["text_config"] if nested else settings)
        ends = own.get("eos_token_id")
        own["hash_reset_token"] = ends[0] if ends and isinstance(ends, list) else ends
        if isinstance(kinds := own.get("layer_types"), list):
            own["layer_types"] = ["full_attention" if kind == "indexed_attention" else kind for kind in kinds]
        return settings | {"text_config": own} if nested else own

    @property
    def ngram_layer(self) -> int | None:
        return self.ple_layer_ids[0] - 1 if self.ple_layer_ids else None

    @property
    def ngram_heads(self) -> int:
        return (self.ngram_size - 1) * self.heads_per_ngram

    @property
    def embedded_width(self) -> int:
        return self.ple_embed_dim or self.hidden_size

    def has_mtp(self, checkpoint: dict[str, StoredTensor]) -> bool:
        return "mtp.fc_hidden.weight" in checkpoint

    def check(self) -> None:
        super().check()
        check_head_size("indexer_head_dim", self.indexer_head_dim)
        if self.output_gate_type is None:
            raise unsupported("config.json does not set output_gate_type to sigmoid")
        if fault := ratio_fault(self.indexer_compress_ratio):
            raise unsupported(fault)
        if self.indexer_budget % self.indexer_compress_ratio:
            raise invalid("config.json: indexer_budget is not a multiple of indexer_compress_ratio")
        if self.ngram_layer is None:
            return
        if len(set(self.ple_layer_ids or ())) > 1:
            raise unsupported("config.json has several ple_layer_ids, and its GGUF has a place for one")
        if self.ngram_layer >= self.num_hidden_layers or self.embedded_width % self.ngram_heads:
            raise invalid("config.json: ple_layer_ids or ple_embed_dim does not suit the model's sizes")
        if self.hash_reset_token is None or not 0 <= self.hash_reset_token < self.vocab_size:
            raise invalid("config.json: the n-gram embeddings need an eos_token_id in the vocabulary")

    def for_checkpoint(self, checkpoint: dict[str, StoredTensor]) -> Self:
        """Also reads the hash's constants, which are tensors in a checkpoint and keys in a GGUF."""
        config, mapping = super().for_checkpoint(checkpoint), WeightMapper(self.text_tensors(checkpoint))
        if self.ngram_layer is None:
            return config

        def numbers(name: str, without_file: list[int]) -> list[int]:
            tensor = mapping.take(self._ngram_module + name, len(without_file), types=("I64",))
            found = tensor.read_stored(0, len(without_file)).tolist() if tensor.path else without_file
            if min(found) < 0:
                raise invalid(f"tensor {tensor.name} holds a negative number")
            return found

        # A plan reads no tensor, and must still count the table's disk. Real heads have about equal shares.
        each = sum(part.shape[0] for part in self._table_parts(mapping)) // self.ngram_heads
        config._constants = HashConstants(
            numbers("layer_multipliers", [1] * self.ngram_size),
            numbers("ngram_heads_offsets", [head * each for head in range(self.ngram_heads)]),
            numbers("ngram_heads_vocab_sizes", [each] * self.ngram_heads),
        )
        return config

    def _table_parts(self, mapping: WeightMapper) -> list[StoredTensor]:
        stem, names = f"{self._ngram_module}{_TABLE}", list[str]()
        while mapping.holds(name := f"{stem}.shard_{len(names)}.weight"):
            names.append(name)
        columns = self.embedded_width // self.ngram_heads
        return [
            mapping.take(name, *mapping.shape_of(name)[:1], columns) for name in names or [f"{stem}.weight"]
        ]

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        name = self.architecture
        writer.add_uint32(f"{name}.hyper_connection.count", self.hc_count)
        writer.add_uint32(f"{name}.hyper_connection.low_rank", self.hc_lowrank)
        writer.add_indexer_head_count(self.indexer_n_heads)
        writer.add_indexer_key_length(self.indexer_head_dim)
        writer.add_indexer_top_k(self.indexer_budget)
        ratios = [0 if recurrent else self.indexer_compress_ratio for recurrent in self.recurrent_layers]
        writer.add_array(f"{name}.attention.compress_ratios", ratios)
        if self._constants and self.ngram_layer is not None:
            sizes = self.ngram_size, self.heads_per_ngram, self.embedded_width // self.ngram_heads
            add_ngram_settings(writer, [self.ngram_layer], *sizes, self._constants)
            writer.add_uint32(f"{name}.ple.conv_kernel", self.ple_conv_kernel_size)
            writer.add_uint32(f"{name}.ple.eos_token_id", self.hash_reset_token or 0)

    def text_tensors(self, checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """Gives each part of a table in FP8 the scale that they share."""
        named = super().text_tensors(checkpoint)
        if scale := named.pop(f"{self._ngram_module}{_TABLE}.weight_scale", None):
            parts = [name for name in named if name.startswith(f"{self._ngram_module}{_TABLE}.")]
            named |= {f"{name}_scale_inv": scale for name in parts}
        return named

    def map_embedding(self, mapping: WeightMapper) -> None:
        super().map_embedding(mapping)
        if not self._constants:
            return
        parts = self._table_parts(mapping)
        needed = max(
            map(sum, zip(self._constants.head_offsets, self._constants.head_vocab_sizes, strict=True))
        )
        if (rows := sum(part.shape[0] for part in parts)) < needed:
            raise invalid(f"the n-gram table has {rows:,} rows, and its heads need {needed:,}")
        add_table(mapping, parts)
        mapping.skip(f"{self._ngram_module}layer_multipliers", f"{self._ngram_module}ngram_heads_")

    def map_output_norm(self, mapping: WeightMapper) -> None:
        self._map_connection(mapping, "output_hc", "model.hyper_connection_mixer")

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        for role, module in (("hc_attn", "attn_hyper_connection"), ("hc_ffn", "mlp_hyper_connection")):
            self._map_connection(mapping, role, module)
            shares = mapping.take(f"{module}.block_inject_weight.weight", self.hc_count, self._streams_width)
            keep_float(mapping, f"{role}_inject.weight", shares.shape, shares)
        if layer == self.ngram_layer:
            self._map_ngram_embedding(mapping)
        self.map_mixer(mapping, layer)
        self.map_mlp(mapping, layer)

    def map_attention(self, mapping: WeightMapper) -> None:
        super().map_attention(mapping)
        size = self.indexer_head_dim
        queries = self.indexer_n_heads * size
        both = mapping.take("self_attn.indexer.index_qk_proj.weight", queries + size, self.hidden_size)
        for letter, rows in (("q", range(queries)), ("k", range(queries, queries + size))):
            gather_rows(mapping, f"indexer.{letter}_proj.weight", both, [rows])
            self.map_norm(mapping, f"indexer.{letter}_norm", f"self_attn.indexer.{letter}_layernorm", size)

    def map_mtp(self, mapping: WeightMapper) -> None:
        layer, hidden = self.num_hidden_layers, self.hidden_size
        mapping.enter(layer, "mtp.layers.0.")
        self.map_layer(mapping, layer)
        mapping.enter(layer, "mtp.")
        mapping.side_by_side("nextn.eh_proj", ("fc_embedding", "fc_hidden"), hidden, hidden)
        self.map_norm(mapping, "nextn.enorm", "pre_fc_norm_embedding")
        self.map_norm(mapping, "nextn.hnorm", "pre_fc_norm_hidden", self._streams_width)
        self._map_connection(mapping, "nextn.hc_head", "hyper_connection_mixer")

    @property
    def _streams_width(self) -> int:
        return self.hc_count * self.hidden_size

    @property
    def _ngram_module(self) -> str:
        return f"model.layers.{self.ngram_layer}.ple.ple_embedding."

    def _map_connection(self, mapping: WeightMapper, role: str, module: str) -> None:
        width, rank = self._streams_width, self.hc_lowrank
        self.map_norm(mapping, f"{role}_norm", f"{module}.hc_norm", width)
        mapping.linear(f"{role}_down", f"{module}.input_mix_weight_down", rank, width)
        mapping.linear(f"{role}_up", f"{module}.input_mix_weight_up", width, rank)

    def _map_ngram_embedding(self, mapping: WeightMapper) -> None:
        width = self._streams_width
        mapping.linear("ple_key", "ple.key_proj", width, self.embedded_width)
        mapping.linear("ple_value", "ple.value_proj", self.hidden_size, self.embedded_width)
        for role in ("key", "query", "conv"):
            self.map_norm(mapping, f"ple_norm_{role}", f"ple.norm_{role}", width)
        taps = mapping.take("ple.conv1d.weight", width, 1, self.ple_conv_kernel_size)
        keep_float(mapping, "ple_conv1d.weight", taps.shape[::2], taps)
