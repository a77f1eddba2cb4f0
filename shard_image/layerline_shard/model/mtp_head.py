"""Runs a multi-token prediction (MTP) head, which is one layer that predicts the token after the next.

The head's row at a position is made from the token there and the model's hidden state one position earlier.
At position 0 that state is zeros, as in llama.cpp. A row thus depends on the same tokens as the model's own.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.layout import Architecture
from layerline.models.mtp_head import hidden_state_width
from layerline.models.projection import flattened
from layerline.models.rope import Rope
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import LayerRequirements, Linear, Norm, Rows
from layerline_shard.model.connections import load_connection
from layerline_shard.model.forward_pass import LayerStack
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.layers import Layer, Stored
from layerline_shard.model.mixer import Caches
from layerline_shard.model.stream import Stream


class MtpHead:
    """The loaded head. `tables` has the model's embedding and output, by name, if they are loaded already.

    The hidden states that it takes and returns have not been through their final norm. If its layer has
    connections, a state is all the residual streams, and no final norm applies to it.
    """

    def __init__(
        self,
        model: Architecture,
        load: LayerLoader,
        tables: Mapping[str, Any],
        frequencies: Mapping[Rope, NDArray[np.float64]],
    ) -> None:
        head = model.mtp
        assert head
        self.ops, self.model = load.ops, model
        self._frequencies = frequencies
        self.tables = {
            table.name: tables[table.name] if table.name in tables else load.table(table)
            for table in dict.fromkeys((head.embedding, head.output))
        }
        self._embedding = self.tables[head.embedding.name]
        self._output = Linear(self.tables[head.output.name], scale=load.vector(head.output_scale))
        self._embedding_norm = load.norm(head.embedding_norm)
        self._hidden_norm = load.norm(flattened(head.hidden_norm))
        self._projection = load.linear(head.projection)
        self._layer = Layer(head.layer, load)
        self._connection = load_connection(head.head_connection, load)
        self._own_norm = load.optional_norm(head.output_norm)
        # These are the final norms of the model's states and of the head's own.
        self._models_norm = None if head.head_connection else load.optional_norm(model.output_norm)
        self._chained_norm = None if head.head_connection else self._own_norm

    def requirements(self, caches: Caches) -> LayerRequirements:
        return self._layer.requirements(caches, "f32")

    def store(self, hidden: Tensor, caches: Caches, batch: Batch) -> Tensor:
        """Only writes the KV of the batch's tokens. `hidden` has the model's state before each of them."""
        return self._start(hidden, self._models_norm, caches, batch, batch)[0].residual

    def predict(
        self, hidden: Tensor, caches: Caches, batch: Batch, visible: Batch, *, chained: bool
    ) -> tuple[Tensor, Tensor]:
        """Runs the batch's tokens, and returns their hidden states and the logits of the tokens after them.

        With `chained`, `hidden` is the head's own earlier result, and otherwise the model's. `visible` is
        `batch` less the pages that have no KV, and so with lower positions.
        """
        stream, stored = self._start(
            hidden, self._chained_norm if chained else self._models_norm, caches, batch, visible
        )
        self._layer.finish(stream, stored, caches, visible)
        x, _ = self._connection.read(stream)
        return stream.residual, self.ops.project(x, self._own_norm, [self._output])

    def _start(
        self, hidden: Tensor, final_norm: Norm | None, caches: Caches, batch: Batch, visible: Batch
    ) -> tuple[Stream, Stored]:
        """Returns the layer's input, and the result of the part of the layer that writes the KV."""
        ops, model, rows = self.ops, self.model, len(hidden)
        states = hidden.unflatten(1, (-1, model.hidden))
        joined = ops.scratch_rows("mtp halves", rows, 2 * hidden.shape[1]).unflatten(
            1, (-1, 2 * model.hidden)
        )
        of_token, of_state = joined.tensor_split(2, dim=2)
        embedded = ops.embed_batch(self._embedding, batch)
        ops.normalize(embedded[:, None].expand_as(states), self._embedding_norm, of_token)
        if final_norm:
            ops.normalize(states, final_norm, of_state)
        ops.normalize(of_state if final_norm else states, self._hidden_norm, of_state)
        x = ops.scratch_rows("mtp input", *hidden.shape)
        for halves, own in zip(joined.unbind(1), x.view(states.shape).split(1, dim=1), strict=True):
            ops.copy(ops.project(halves, None, [self._projection])[:, None], own)
        carried = x[:, :0]
        if model.carried_width:
            carried = ops.scratch_rows("mtp carried", rows, model.carried_width)
            ops.zero(carried)
        stream = Stream(x, x[:, :0], carried)
        stack = LayerStack(ops, self.model, [(self._layer, caches)], self._frequencies, "f32")
        return stream, self._layer.store(stream, stack.position_tables(batch), caches, visible)


@dataclass(frozen=True)
class MtpStorePass:
    """The `RecordablePass` of `MtpHead.store`, which every step runs. It takes rows of float32."""

    head: MtpHead
    caches: Caches
    in_tp_group = False

    @property
    def row_bytes(self) -> int:
        return hidden_state_width(self.head.model) * torch.float32.itemsize

    def body(self, inputs: Rows, batch: Batch) -> Tensor:
        hidden = torch.as_tensor(inputs, device=self.head.ops.device).view(torch.float32)
        return self.head.store(hidden, self.caches, batch)

    def ending(self, x: Tensor) -> Tensor:
        return x
