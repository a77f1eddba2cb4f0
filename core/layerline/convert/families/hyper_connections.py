"""The settings and tensors of DeepSeek's hyper-connections, which GLM-5.3 has too."""

from typing import Annotated

from gguf import GGUFWriter
from pydantic import Field

from layerline.convert.families.base import FamilyConfig
from layerline.convert.families.recurrent import keep_float
from layerline.convert.rope import Positive
from layerline.convert.weight_mapping import WeightMapper
from layerline.models.connection_builder import MAX_SINKHORN_ITERATIONS
from layerline.models.connections import MAX_MIXED_STREAMS


class HyperConnected(FamilyConfig):
    """A family whose residual has several streams. Their small matrices are never quantised."""

    hc_mult: Annotated[int, Field(gt=1, le=MAX_MIXED_STREAMS)] = 4
    hc_sinkhorn_iters: Annotated[int, Field(gt=0, le=MAX_SINKHORN_ITERATIONS)] = 20
    hc_eps: Positive = 1e-6

    def add_settings(self, writer: GGUFWriter) -> None:
        super().add_settings(writer)
        prefix = f"{self.architecture}.hyper_connection"
        writer.add_uint32(f"{prefix}.count", self.hc_mult)
        writer.add_uint32(f"{prefix}.sinkhorn_iterations", self.hc_sinkhorn_iters)
        writer.add_float32(f"{prefix}.epsilon", self.hc_eps)

    def map_connections(self, mapping: WeightMapper) -> None:
        """Maps a layer's two connections, which have the publisher's names or else transformers'."""
        for block in ("attn", "ffn"):
            role = f"hc_{block}"
            source = f"{block}_hc." if mapping.holds(f"{block}_hc.fn") else f"{role}_"
            self.map_connection(mapping, role, source, (2 + self.hc_mult) * self.hc_mult, 3)

    def map_connection(self, mapping: WeightMapper, role: str, source: str, weights: int, kinds: int) -> None:
        """Maps one that gives so many `weights`, of so many `kinds`. `source` starts its tensors' names."""
        shapes = {"fn": (weights, self.hc_mult * self.hidden_size), "base": (weights,), "scale": (kinds,)}
        for part, shape in shapes.items():
            keep_float(mapping, f"{role}_{part}.weight", shape, mapping.take(source + part, *shape))
