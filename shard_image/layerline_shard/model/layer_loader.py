"""Turns the tensors that an architecture lays out into a backend's matrices, norms and MLPs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.feed_forward import MLP, Experts
from layerline.models.gguf_header import TensorInfo
from layerline.models.layout import Architecture
from layerline.models.ngram_embedding import DiskTable
from layerline.models.projection import Projection, flattened
from layerline_shard.backends.interface import Backend, FeedForward, Linear, Norm
from layerline_shard.distributed.tp_group import TPGroup
from layerline_shard.model.expert_placement import DeviceExperts, ExpertPlacement, RoutedExperts
from layerline_shard.weights.byte_streams import cut_out
from layerline_shard.weights.fetcher import WeightFetcher
from layerline_shard.weights.table_rows import TableRows


class LayerLoader:
    """Fetches a layer's tensors and loads this rank's part of each into the backend `ops`."""

    def __init__(
        self,
        model: Architecture,
        weights: WeightFetcher,
        ops: Backend[Any],
        tp_group: TPGroup | None,
        placement: ExpertPlacement | None = None,
    ) -> None:
        self.ops, self.tp_group = ops, tp_group
        self._placement = placement
        self.hidden, self.vocabulary = model.hidden, model.vocabulary
        self._model = model
        self._weights = weights
        self._epsilon = model.norm_epsilon
        self._plain_norms: dict[int, Norm] = {}

    def vector(self, info: TensorInfo | None) -> Tensor | None:
        return self._weights.vector(info) if info else None

    def values(self, info: TensorInfo) -> Tensor:
        """Loads a small tensor of any shape as one vector."""
        return self._weights.vector(flattened(info))

    def integers(self, info: TensorInfo) -> NDArray[np.int32]:
        """Reads a tensor of type I32 into the host's memory."""
        return np.concatenate([rows.view(np.int32).copy() for rows in self._weights.rows(info)])

    def norm(self, info: TensorInfo, scale: float = 1.0) -> Norm:
        """Loads a norm whose result is also multiplied by `scale`."""
        return Norm(self._weights.vector(info) * scale, self._epsilon)

    def plain_norm(self, width: int) -> Norm:
        """Returns a norm without weights."""
        if width not in self._plain_norms:
            self._plain_norms[width] = Norm(torch.ones(width, device=self.ops.device), self._epsilon)
        return self._plain_norms[width]

    def post_norm(self, info: TensorInfo | None) -> Norm | None:
        """Loads the norm after a block, if it has one."""
        epsilon = self._model.post_norm_epsilon or self._epsilon
        return Norm(self._weights.vector(info), epsilon) if info else None

    def optional_norm(self, info: TensorInfo | None) -> Norm | None:
        return self.norm(info) if info else None

    def linear(self, projection: Projection, host: Backend[Any] | None = None) -> Linear[Any]:
        """Loads a projection into `ops`, or with `host` into that backend's memory."""
        cut, bias = projection.cut, self.vector(projection.bias)
        rows = self._rows(cut.whole if cut else projection)
        if cut:
            rows = cut_out(rows, cut.whole.matrix, cut.rows, cut.columns)
            bias = None if bias is None else torch.cat([bias[run.start : run.stop] for run in cut.rows])
        if not host:
            return Linear(
                self._weights.load_matrix(projection.matrix, rows), bias, self.vector(projection.scale)
            )
        matrix = self._weights.load_matrix_into(host, projection.matrix, rows)
        return Linear(matrix, *(v if v is None else v.cpu() for v in (bias, self.vector(projection.scale))))

    def in_column_parts(self, matrix: TensorInfo, parts: int) -> Any:
        """Loads a small matrix as a stack of equal parts of its columns, which must be whole blocks."""

        def rows() -> Iterator[NDArray[np.uint8]]:  # A resumed load may not need to read them.
            whole = np.concatenate(list(map(np.copy, self._weights.rows(matrix))))
            yield np.concatenate(np.split(whole, parts, axis=1))

        shape = parts, matrix.rows, matrix.columns // parts
        return self._weights.load_matrix(replace(matrix, shape=shape), rows())

    def table(self, whole: TensorInfo) -> Any:
        """Loads a matrix with a row for each token. A rank keeps its own tokens' rows, padded with zeros."""
        model, rows = self._model, self._weights.rows(whole)
        if model.ranks > 1:
            own = range(whole.rows)[model.rank * model.tokens_per_rank :][: model.tokens_per_rank]
            zeros = np.zeros((model.held(whole).rows - len(own), whole.row_bytes), np.uint8)
            rows = chain(cut_out(rows, whole, [own], [range(whole.columns)]), [zeros])
        return self._weights.load_matrix(model.held(whole), rows)

    def disk_table(self, table: DiskTable) -> TableRows:
        return self._weights.disk_table(table)

    def mlp(self, block: MLP, host: Backend[Any] | None = None) -> FeedForward[Any]:
        gate = self.linear(block.gate, host) if block.gate else None
        up, down = self.linear(block.up, host), self.linear(block.down, host)
        return FeedForward(gate, up, down, block.activation, block.limits)

    def routed_experts(self, block: Experts) -> RoutedExperts:
        """Loads the experts' MLPs on the side where the plan has them."""
        if self._placement:
            return self._placement.load(block, self.mlp)
        return RoutedExperts(DeviceExperts(self.ops, self.mlp(block.mlps)))

    def _rows(self, projection: Projection) -> Iterator[NDArray[np.uint8]]:
        """Yields a projection's rows, joining the tensors that the file stores it in."""
        parts = projection.all_parts() or [projection.matrix]
        if projection.transposed:
            return map(self._transposed_rows, parts)
        return self._weights.joined_rows(parts, projection.among)

    def _transposed_rows(self, part: TensorInfo) -> NDArray[np.uint8]:
        """Returns a tensor's transpose as rows of float16."""
        values = self.values(part).view(part.shape)
        return values.T.half().contiguous().cpu().numpy().view(np.uint8)
