"""gpt-oss. Experts that come as MXFP4 stay so, bit for bit."""

from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter
from numpy.typing import NDArray

from layerline.convert.families.base import Experts, FamilyConfig, add_experts, add_window
from layerline.convert.packed_weights import MXFP4_BLOCK, mxfp4_blocks
from layerline.convert.quantization import Weight
from layerline.convert.rope import Count, Positive, RopeConfig
from layerline.convert.safetensors_reader import StoredTensor
from layerline.convert.weight_mapping import WeightMapper


class GptOss(FamilyConfig):
    """gpt-oss, which has attention sinks and stores each projection of all its experts in one tensor."""

    architecture = "gpt-oss"
    only_values = {"swiglu_limit": (7,), "swiglu_alpha": (1.702,), "attention_bias": (True,)}

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 64
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 150_000
    rope_parameters: RopeConfig | None = RopeConfig.model_validate(
        {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
    )
    sliding_window: Count = 128
    layer_types: list[str] | None = None
    num_local_experts: Experts = 128
    num_experts_per_tok: Experts = 4

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        add_window(writer, self.sliding_window, self.layer_types, self.num_hidden_layers, 2)
        add_experts(writer, self.num_local_experts, self.num_experts_per_tok)
        writer.add_expert_feed_forward_length(self.intermediate_size)

    def map_attention(self, mapping: WeightMapper) -> None:
        self.map_projections(mapping, qkv_bias=True, output_bias=True)
        mapping.copy("attn_sinks.weight", "self_attn.sinks", self.num_attention_heads)

    def map_feed_forward(self, mapping: WeightMapper, layer: int) -> None:
        hidden, width = self.hidden_size, self.intermediate_size
        self.map_norm(mapping, "post_attention_norm", "post_attention_layernorm")
        mapping.linear("ffn_gate_inp", "mlp.router", self.num_local_experts, hidden, bias=True)
        self._map_experts(mapping, "mlp.experts.gate_up_proj", ("gate", "up"), width, hidden)
        self._map_experts(mapping, "mlp.experts.down_proj", ("down",), hidden, width)

    def _map_experts(
        self, mapping: WeightMapper, module: str, roles: tuple[str, ...], rows: int, columns: int
    ) -> None:
        """Splits a stacked tensor into a weight and a bias for each of `roles`, whose rows alternate."""
        count, all_rows = self.num_local_experts, rows * len(roles)
        bias, scales = mapping.take(f"{module}_bias", count, all_rows), None
        if mapping.holds(f"{module}_blocks") and columns % MXFP4_BLOCK == 0:
            blocks = count, all_rows, columns // MXFP4_BLOCK
            source = mapping.take(f"{module}_blocks", *blocks, MXFP4_BLOCK // 2, types=("U8",))
            scales = mapping.take(f"{module}_scales", *blocks, types=("U8",))
        else:
            source = mapping.take(module, count, columns, all_rows)

        def add(name: str, own: slice) -> None:
            shape = count, rows, columns
            if scales:
                size, kind = source.size // len(roles), GGMLQuantizationType.MXFP4
                mapping.add(
                    Weight(f"{name}.weight", shape, lambda: _blocks(source, scales, own), module, size, kind)
                )
            else:
                mapping.derive(
                    f"{name}.weight", shape, source, lambda experts: experts.swapaxes(1, 2)[:, own]
                )
            mapping.derive(f"{name}.bias", (count, rows), bias, lambda experts: experts[:, own])

        for first, role in enumerate(roles):
            add(f"ffn_{role}_exps", slice(first, None, len(roles)))


def _blocks(codes: StoredTensor, scales: StoredTensor, rows: slice) -> Iterator[NDArray[np.uint8]]:
    """Yields some rows of each expert as a GGUF's MXFP4 blocks."""
    for expert in range(codes.shape[0]):
        yield mxfp4_blocks(*(tensor.read_stored(expert, expert + 1)[0, rows] for tensor in (codes, scales)))
