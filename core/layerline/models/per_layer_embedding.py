"""Gemma's per-layer embeddings as plain data: each token has a short vector of its own for every layer.

The first stage computes all of a token's vectors, and they travel beside the residual. So only that stage
holds the table, which is up to half of such a model.
"""

from dataclasses import dataclass

from layerline.models.gguf_header import TensorInfo
from layerline.models.projection import Projection

# The residual and the vectors must be so wide, for each to fill whole floats in every wire type.
WIDTH_MULTIPLE = 64


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Makes a token's vectors, side by side, from its row of `table` and from its usual embedding.

    With vectors of `size` values, they are
    (row * sqrt(size) + norm(projection(embedding) / sqrt(hidden))) / sqrt(2).
    """

    table: TensorInfo
    projection: Projection
    norm: TensorInfo  # for one layer's vector


@dataclass(frozen=True)
class PerLayerInput:
    """Adds post_norm(output(gelu(gate(x)) * vector)) to the residual, at the end of a layer."""

    gate: Projection
    output: Projection
    post_norm: TensorInfo
    start: int  # where this layer's vector is among a token's

    @property
    def projections(self) -> tuple[Projection, ...]:
        return self.gate, self.output
