"""The two ends of a model: from token ids to the stream that layers update, and from that to logits."""

from typing import Any

from torch import Tensor

from layerline.models.layout import Architecture
from layerline.models.per_layer_embedding import PerLayerEmbedding
from layerline_shard.backends.interface import Linear, Norm, Tokens
from layerline_shard.model.connections import load_connection
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.stream import Stream


class Embedding:
    """Turns tokens into rows of `Architecture.stream_width`. `table` is the head's matrix, if it is tied."""

    def __init__(self, model: Architecture, load: LayerLoader, table: Any = None) -> None:
        self.table = load.table(model.embedding) if table is None else table
        self._ops, self._tp_group, self._model = load.ops, load.tp_group, model
        self._norm = load.plain_norm(model.hidden) if model.normed_embedding else None
        self._per_layer = model.per_layer_embedding and _PerLayer(model.per_layer_embedding, model, load)

    def stream(self, tokens: Tokens) -> Tensor:
        """Returns the first layer's input. A rank takes the tokens as `to_rank_local_tokens` maps them."""
        ops, model, own = self._ops, self._model, self._per_layer
        x = self._rows(self.table, tokens, model.embedding_scale)
        if self._norm:
            ops.normalize(x[:, None], self._norm, x[:, None])
        if model.stream_width == model.hidden:
            return x
        stream = ops.scratch_rows("stream", len(x), model.stream_width)
        parts, used = Stream.of(stream, model), model.streams_before(0)
        if model.carried_width or used * model.hidden < model.residual_width:
            ops.zero(stream)
        ops.copy(x[:, None].expand(-1, used, -1), parts.residual.unflatten(1, (-1, model.hidden))[:, :used])
        if own:
            vectors = parts.vectors.unflatten(1, (-1, own.size))
            ops.normalize(ops.project(x, None, own.projection).view(vectors.shape), own.norm, vectors)
            ops.add(vectors, self._rows(own.table, tokens, (own.size / 2) ** 0.5).view(vectors.shape))
        return stream

    def _rows(self, table: Any, tokens: Tokens, scale: float) -> Tensor:
        rows = self._ops.embed(table, tokens, scale)
        if not self._tp_group:
            return rows
        total = self._tp_group.zeros("embedded", rows)
        self._tp_group.all_reduce_add(total, rows)
        return total


class _PerLayer:
    """The weights of per-layer embeddings, with their constant factors folded into the norm."""

    def __init__(self, block: PerLayerEmbedding, model: Architecture, load: LayerLoader) -> None:
        self.size = block.norm.columns
        self.table = load.table(block.table)
        self.projection = [load.linear(block.projection)]
        # Dividing a norm's input by sqrt(hidden) is the same as multiplying its epsilon by hidden.
        self.norm = Norm(load.norm(block.norm, 0.5**0.5).weight, model.norm_epsilon * model.hidden)


class Head:
    """The final norm and the output projection, which turn the residual stream into logits."""

    def __init__(self, model: Architecture, output: Any, load: LayerLoader) -> None:
        self.output = output
        self._ops, self._tp_group, self._model = load.ops, load.tp_group, model
        self._connection = load_connection(model.head_connection, load)
        self._norm = load.norm(model.output_norm, model.logit_scale) if model.output_norm else None
        self._linears = [Linear(output, scale=load.vector(model.output_scale))]

    def collapsed(self, stream: Tensor) -> Tensor:
        """Returns the input of the final norm, which has one vector for each token."""
        return self._connection.read(Stream.of(stream, self._model))[0]

    def logits(self, stream: Tensor) -> Tensor:
        model = self._model
        logits = self._ops.project(self.collapsed(stream), self._norm, self._linears)
        if model.logit_cap:
            self._ops.soft_cap(logits, model.logit_cap)
        if self._tp_group:
            return self._tp_group.all_gather(logits, model.tokens_per_rank)[:, : model.vocabulary]
        return logits
