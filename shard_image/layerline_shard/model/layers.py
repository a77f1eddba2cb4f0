"""Runs the layers that an architecture lays out, over a backend's fused ops.

Torch only makes views in this package, so that a backend can record a pass and replay it.
"""

from typing import NamedTuple

from torch import Tensor

from layerline.models import attention, compressed_attention, layout
from layerline.models.features import Gating
from layerline.models.per_layer_embedding import PerLayerInput
from layerline.models.recurrent import Recurrent
from layerline.protocol.model_location import WireType
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import LayerRequirements
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import IndexerShape
from layerline_shard.model.attention import SelfAttention
from layerline_shard.model.compressed_attention import CompressedAttention
from layerline_shard.model.compressed_rows import indexer_shapes
from layerline_shard.model.connections import load_connection
from layerline_shard.model.feed_forward import FeedForwardBlocks
from layerline_shard.model.latent_attention import LatentAttention
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches, Mixer, PositionTables
from layerline_shard.model.ngram_embedding import NgramEmbedding
from layerline_shard.model.recurrent import RecurrentBlock
from layerline_shard.model.residual import Residual
from layerline_shard.model.scratch import contiguous
from layerline_shard.model.stream import Stream


class Stored(NamedTuple):
    """What `Layer.store` leaves for `Layer.finish`, with a row for each token."""

    rows: Tensor  # the mixer's
    weights: Tensor  # its connection's

    def only(self, rows: Tensor) -> "Stored":
        return Stored(self.rows[rows], self.weights[rows])


class Layer:
    """One layer: attention or a block in its place, and then feed-forward blocks. Either may be absent."""

    def __init__(self, layer: layout.Layer, load: LayerLoader) -> None:
        self._ops = load.ops
        self._residual = Residual(load)
        self._mixer = _mixer(layer.attention, load) if layer.attention else None
        self._feed_forward = FeedForwardBlocks(layer, load) if layer.dense or layer.experts else None
        self._connected = bool(layer.attention_connection)
        self._attention_connection = load_connection(layer.attention_connection, load)
        self._ffn_connection = load_connection(layer.ffn_connection, load)
        self._per_layer_input = layer.per_layer_input and _PerLayerInput(layer.per_layer_input, load)
        self._output_scale = load.vector(layer.output_scale)
        self._indexers = _indexer_shapes(layer)
        self.ngrams = NgramEmbedding(layer.ngram_embedding, load) if layer.ngram_embedding else None
        self.rope, self.group_rope = layer.rope, layer.group_rope
        self.query_scale = (
            layer.attention.query_scale if isinstance(layer.attention, attention.SelfAttention) else None
        )

    def requirements(self, own: Caches, wire_type: WireType) -> LayerRequirements:
        routing = self._feed_forward.routing if self._feed_forward else None
        settings = self._mixer.settings if self._mixer else None
        own, others = self._divided(own)
        convolved = tuple(cache for cache in others if isinstance(cache, LayerCache))
        inputs = self._mixer.inputs if self._mixer else ()
        return LayerRequirements(
            own, settings, routing, wire_type, self._connected, self._indexers, convolved, inputs
        )

    def store(self, stream: Stream, tables: PositionTables, caches: Caches, batch: Batch) -> Stored:
        """Runs the part that later tokens depend on, which may already update `stream`."""
        caches, others = self._divided(caches)
        if self.ngrams:
            self.ngrams.run(stream.residual, others, batch)
        x, weights = self._attention_connection.read(stream)
        return Stored(
            self._mixer.store(x, tables, caches, batch, stream.carried) if self._mixer else x, weights
        )

    def finish(self, stream: Stream, stored: Stored, caches: Caches, batch: Batch) -> None:
        """Runs the rest for rows that `store` has run, and updates `stream` in place."""
        if mixer := self._mixer:
            mixed = mixer.mix(stored.rows, self._divided(caches)[0], batch, stream.carried)
            out = self._attention_connection.accumulator(stream)
            self._residual.add_product(out, self._residual.share(out), mixed, mixer.output, mixer.post_norm)
            self._attention_connection.write(stream, out, stored.weights)
        if self._feed_forward:
            x, weights = self._ffn_connection.read(stream)
            out = self._ffn_connection.accumulator(stream)
            self._feed_forward.run(x, out, batch)
            self._ffn_connection.write(stream, out, weights)
        if self._per_layer_input:
            self._per_layer_input.run(stream.residual, stream.vectors)
        if self._output_scale is not None:
            self._ops.multiply(stream.residual[:, None], self._output_scale.view(1, 1, 1))

    def _divided(self, caches: Caches) -> tuple[Caches, Caches]:
        """Returns the mixer's caches, and the n-gram embedding's."""
        count = len(caches) - (self.ngrams.num_caches if self.ngrams else 0)
        return caches[:count], caches[count:]


def _indexer_shapes(layer: layout.Layer) -> tuple[IndexerShape, ...] | None:
    """Returns the layer's `LayerRequirements.indexers`."""
    if isinstance(layer.attention, compressed_attention.CompressedAttention):
        return indexer_shapes(layer.attention.compressed) if layer.attention.compressed else ()
    if not (sparsity := layer.sparsity):
        return None
    indexer = sparsity.indexer
    return (IndexerShape(indexer.heads, indexer.size, sparsity.budget, sparsity.lists),) if indexer else ()


def _mixer(block: layout.Mixer, load: LayerLoader) -> Mixer:
    match block:
        case attention.SelfAttention():
            return SelfAttention(block, load)
        case attention.LatentAttention():
            return LatentAttention(block, load)
        case compressed_attention.CompressedAttention():
            return CompressedAttention(block, load)
        case Recurrent():
            return RecurrentBlock(block, load)


class _PerLayerInput:
    """Adds the layer's own embedding of each token to the residual. Every rank computes all of it."""

    def __init__(self, block: PerLayerInput, load: LayerLoader) -> None:
        self._ops = load.ops
        self._columns = slice(block.start, block.start + block.gate.matrix.rows)
        self._gate, self._output = [load.linear(block.gate)], load.linear(block.output)
        self._post_norm = load.post_norm(block.post_norm)

    def run(self, x: Tensor, vectors: Tensor) -> None:
        ops = self._ops
        own = contiguous(ops, "per-layer input", vectors[:, self._columns])
        ops.multiply(own[:, None], ops.project(x, None, self._gate)[:, None], Gating.GELU)
        ops.project_onto(x, own, self._output, self._post_norm)
