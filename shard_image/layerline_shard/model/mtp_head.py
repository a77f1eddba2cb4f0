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

from layerline.models.layout import OUTPUT_NORM, Architecture
from layerline.models.rope import Rope
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import LayerRequirements, Linear, Norm, Rows
from layerline_shard.model.attention import Caches
from layerline_shard.model.forward_pass import LayerStack
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.layers import Layer
from layerline_shard.model.scratch import zeros


class MtpHead:
    """The loaded head. `tables` has the model's embedding and output, by name, if they are loaded already.

    The hidden states that it takes and returns have not been through their final norm.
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
        self._embedding_norm, self._hidden_norm = load.norm(head.embedding_norm), load.norm(head.hidden_norm)
        self._projection = load.linear(head.projection)
        self._layer = Layer(head.layer, load)
        self._models_norm, self._own_norm = load.norm(model.tensors[OUTPUT_NORM]), load.norm(head.output_norm)

    def requirements(self, caches: Caches) -> LayerRequirements:
        return self._layer.requirements(caches, "f32")

    def store(self, hidden: Tensor, caches: Caches, batch: Batch) -> Tensor:
        """Only writes the KV of the batch's tokens. `hidden` has the model's state before each of them."""
        return self._start(hidden, self._models_norm, caches, batch, batch)[0]

    def predict(
        self, hidden: Tensor, caches: Caches, batch: Batch, visible: Batch, *, chained: bool
    ) -> tuple[Tensor, Tensor]:
        """Runs the batch's tokens, and returns their hidden states and the logits of the tokens after them.

        With `chained`, `hidden` is the head's own earlier result, and otherwise the model's. `visible` is
        `batch` less the pages that have no KV, and so with lower positions.
        """
        x, stored = self._start(
            hidden, self._own_norm if chained else self._models_norm, caches, batch, visible
        )
        self._layer.finish(x, stored, x[:, :0], caches, visible)
        return x, self.ops.project(x, self._own_norm, [self._output])

    def _start(
        self, hidden: Tensor, final_norm: Norm, caches: Caches, batch: Batch, visible: Batch
    ) -> tuple[Tensor, Tensor]:
        """Returns the layer's input, and the result of the part of the layer that writes the KV."""
        ops = self.ops
        joined = ops.scratch_rows("mtp halves", len(hidden), 2 * self.model.hidden)
        of_token, of_state = joined[:, None].tensor_split(2, dim=2)
        ops.normalize(ops.embed_batch(self._embedding, batch)[:, None], self._embedding_norm, of_token)
        ops.normalize(hidden[:, None], final_norm, of_state)
        ops.normalize(of_state, self._hidden_norm, of_state)
        x = zeros(ops, "mtp input", hidden)
        ops.project_onto(x, joined, self._projection)
        stack = LayerStack(ops, self.model, [(self._layer, caches)], self._frequencies, "f32")
        return x, self._layer.store(x, stack.position_tables(batch), caches, visible)


@dataclass(frozen=True)
class MtpStorePass:
    """The `RecordablePass` of `MtpHead.store`, which every step runs. It takes rows of float32."""

    head: MtpHead
    caches: Caches
    in_tp_group = False

    @property
    def row_bytes(self) -> int:
        return self.head.model.hidden * torch.float32.itemsize

    def body(self, inputs: Rows, batch: Batch) -> Tensor:
        hidden = torch.as_tensor(inputs, device=self.head.ops.device).view(torch.float32)
        return self.head.store(hidden, self.caches, batch)

    def ending(self, x: Tensor) -> Tensor:
        return x
