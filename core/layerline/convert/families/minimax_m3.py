"""The text of MiniMax M3, under its publisher's names or those of transformers."""

import re
from typing import Annotated, Any, Literal

from gguf import GGUFWriter
from pydantic import Field, model_validator

from layerline.convert.families.base import CountOrZero, Experts, check_head_size, text_settings
from layerline.convert.families.minimax_m2 import MiniMaxM2
from layerline.convert.families.recurrent import Heads, gather_rows, keep_float, runs_at
from layerline.convert.json_files import invalid, unsupported
from layerline.convert.rope import Count, Positive
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.indexer_builder import MAX_BLOCK_TOKENS, MAX_TOP_K

# The keys of the publisher's sparse_attention_config, and what transformers calls them.
_SPARSE_KEYS = {
    "sparse_num_index_heads": "index_n_heads",
    "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size",
    "sparse_topk_blocks": "index_topk_blocks",
    "sparse_local_block": "index_local_blocks",
    "sparse_attention_freq": "sparse_attention_freq",
}
_SPARSE_VALUES = {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0}
_TENSORS = {
    r"\.mlp\.gate\.e_score": ".block_sparse_moe.e_score",
    r"\.mlp\.(experts|gate|shared_experts)\.": r".block_sparse_moe.\1.",
    r"\.indexer\.": ".index_",
}


class MiniMaxM3(MiniMaxM2):
    """MiniMax M3, whose norms' weights are stored less 1."""

    architecture = "minimax-m3"
    only_values = MiniMaxM2.only_values | {
        "hidden_act": ("swigluoai", "silu"),  # transformers writes the second, and computes the first.
        "qk_norm_type": ("per_head",),
        "use_gemma_norm": (True,),
        "attention_output_gate": (False,),
        "swiglu_alpha": (1.702,),
        "swiglu_limit": (7.0,),
    }

    num_key_value_heads: Count | None = 4
    num_local_experts: Experts = 128
    num_experts_per_tok: Experts = 4
    dense_intermediate_size: Count = 12288
    shared_intermediate_size: Count = 3072
    routed_scaling_factor: Positive = 2.0
    index_n_heads: Heads = 4
    index_head_dim: Count = 128
    index_block_size: Annotated[int, Field(gt=0, le=MAX_BLOCK_TOKENS)] = 128
    index_topk_blocks: Annotated[int, Field(gt=0, le=MAX_TOP_K)] = 16
    index_local_blocks: CountOrZero = 1
    sparse_attention_config: dict[str, Any] | None = None
    layer_types: list[Literal["full_attention", "indexed_attention", "minimax_m3_sparse"]] | None = None
    sparse_attention_freq: list[bool] | None = None
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_layer_freq: list[bool] | None = None

    @model_validator(mode="before")
    @classmethod
    def _lift_sparse_settings(cls, settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        own = text_settings(settings)
        if isinstance(sparse := own.get("sparse_attention_config"), dict):
            own |= {new: sparse[old] for old, new in _SPARSE_KEYS.items() if old in sparse}
        return own

    @property
    def indexed_layers(self) -> list[bool]:
        if self.layer_types is not None:
            return [kind != "full_attention" for kind in self.layer_types]
        return self.sparse_attention_freq or [False] * self.num_hidden_layers

    @property
    def routed_layers(self) -> list[bool]:
        if self.mlp_layer_types is not None:
            return [kind == "sparse" for kind in self.mlp_layer_types]
        return self.moe_layer_freq or [True] * self.num_hidden_layers

    def check(self) -> None:
        super().check()
        check_head_size("index_head_dim", self.index_head_dim)
        for key, value in _SPARSE_VALUES.items():
            if (found := (self.sparse_attention_config or {}).get(key, value)) != value:
                raise unsupported(f"config.json sets {key} to {found!r:.100}")
        if {len(self.indexed_layers), len(self.routed_layers)} != {self.num_hidden_layers}:
            raise invalid("config.json does not give each layer one kind of attention and of MLP")
        if self.routed_layers != sorted(self.routed_layers):
            raise unsupported("its layers are not some dense ones, and then those with experts")
        if self.shared_intermediate_size % self.intermediate_size:
            raise unsupported("its shared_intermediate_size is not a multiple of intermediate_size")

    def add_feed_forward_settings(self, writer: GGUFWriter) -> None:
        writer.add_feed_forward_length(self.dense_intermediate_size)
        writer.add_leading_dense_block_count(self.routed_layers.count(False))
        writer.add_expert_shared_count(self.shared_intermediate_size // self.intermediate_size)
        writer.add_expert_weights_scale(self.routed_scaling_factor)
        writer.add_expert_weights_norm(True)

    def add_kv_settings(self, writer: GGUFWriter) -> None:
        super().add_kv_settings(writer)
        indexer = f"{self.architecture}.attention.indexer"
        writer.add_indexer_head_count(self.index_n_heads)
        writer.add_indexer_key_length(self.index_head_dim)
        writer.add_indexer_top_k(self.index_topk_blocks)
        writer.add_uint32(f"{indexer}.block_size", self.index_block_size)
        writer.add_uint32(f"{indexer}.local_blocks", self.index_local_blocks)
        writer.add_array(f"{indexer}.types", self.indexed_layers)

    def text_tensors(self, checkpoint: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        tensors = super().text_tensors(checkpoint)
        for theirs, publishers in _TENSORS.items():
            tensors = {re.sub(theirs, publishers, name): tensor for name, tensor in tensors.items()}
        return tensors

    def map_norm(self, mapping: WeightMapper, role: str, module: str, width: int | None = None) -> None:
        mapping.copy(f"{role}.weight", f"{module}.weight", width or self.hidden_size, change=lambda x: x + 1)

    def map_attention(self, mapping: WeightMapper) -> None:
        self.map_projections(mapping, qkv_bias=False, output_bias=False)
        for part in "qk":
            self.map_norm(mapping, f"attn_{part}_norm", f"self_attn.{part}_norm", self.head_size)

    def map_layer(self, mapping: WeightMapper, layer: int) -> None:
        super().map_layer(mapping, layer)
        size = self.index_head_dim
        for part, heads in (("q", self.index_n_heads), ("k", 1)) if self.indexed_layers[layer] else ():
            matrix = mapping.take(f"self_attn.index_{part}_proj.weight", heads * size, self.hidden_size)
            keep_float(mapping, f"indexer.{part}_proj.weight", matrix.shape, matrix)
            self.map_norm(mapping, f"indexer.{part}_norm", f"self_attn.index_{part}_norm", size)

    def map_mlp(self, mapping: WeightMapper, layer: int) -> None:
        if self.routed_layers[layer]:
            super().map_mlp(mapping, layer)
            self._map_dense(
                mapping, "block_sparse_moe.shared_experts", self.shared_intermediate_size, "_shexp"
            )
        else:
            self._map_dense(mapping, "mlp", self.dense_intermediate_size)

    def _map_dense(self, mapping: WeightMapper, module: str, width: int, suffix: str = "") -> None:
        """Maps an MLP, whose gate and up projections transformers joins into one."""
        hidden, joined = self.hidden_size, f"{module}.gate_up_proj.weight"
        if not mapping.holds(joined):
            mapping.mlp(module, hidden, width, suffix=suffix)
            return
        both = mapping.take(joined, 2 * width, hidden)
        for half, role in enumerate(("gate", "up")):
            gather_rows(mapping, f"ffn_{role}{suffix}.weight", both, runs_at([half * width], width))
        mapping.linear(f"ffn_down{suffix}", f"{module}.down_proj", hidden, width)
