"""The ops of sparse attention, on the C++ kernels."""

import numpy as np
import torch
from torch import Tensor

from layerline_shard.backends import _native
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cpu.arguments import cache_argument, norm_argument, optional_array
from layerline_shard.backends.cpu.op_recording import OpRunner
from layerline_shard.backends.interface import Attention, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import Pooling, Ranking, Selection


class NativeSparseOps:
    """The part of `NativeBackend` that serves sparse attention."""

    ops: _native.Ops
    runner: OpRunner

    def rotate(self, x: Tensor, cos_sin: Tensor, *, halves: bool = False, inverse: bool = False) -> None:
        self.runner.do(self.ops.rotate(x.numpy(), cos_sin.numpy(), halves, inverse))

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> None:
        self.runner.do(self.ops.layer_norm(x.numpy(), norm_argument(norm), bias.numpy()))

    def store_rows(self, rows: Tensor, cache: LayerCache, batch: Batch) -> None:
        self.runner.do(self.ops.store_rows(rows.numpy(), cache_argument(cache)), batch)

    def pool(self, recent: LayerCache, batch: Batch, pooling: Pooling) -> Tensor:
        size = pooling.pooled_size(recent.shape.key_size)
        out = self.runner.buffer("pool", self.runner.rows_for(batch), 4 * size).view(np.float32)
        settings = pooling.ratio, pooling.gated, optional_array(pooling.bias), pooling.overlap
        self.runner.do(self.ops.pool(cache_argument(recent), *settings, out), batch)
        return torch.from_numpy(out)

    def add_convolution(
        self, x: Tensor, recent: LayerCache, batch: Batch, taps: Tensor, dilation: int
    ) -> None:
        op = self.ops.add_convolution(x.numpy(), cache_argument(recent), taps.numpy(), dilation)
        self.runner.do(op, batch)

    def select(
        self,
        queries: Tensor,
        weights: Tensor | None,
        keys: LayerCache,
        batch: Batch,
        ranking: Ranking,
        out: Tensor,
        within: Selection | None = None,
    ) -> None:
        inputs = queries.numpy(), optional_array(weights), cache_argument(keys)
        settings = ranking.rectified, ranking.block, ranking.pinned
        self.runner.do(self.ops.select(*inputs, *settings, _selection(within), out.numpy()), batch)

    def attend_sparse(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        attention: Attention,
        selection: Selection | None,
        recent: LayerCache | None = None,
    ) -> Tensor:
        row_bytes = 4 * attention.heads * attention.kv.value_size
        out = self.runner.buffer("attend", len(qkv), row_bytes).view(np.float32)
        scoring = attention.scale, attention.window, attention.cap, optional_array(attention.sinks)
        seen = _selection(selection), None if recent is None else cache_argument(recent)
        op = self.ops.attend_sparse(qkv.numpy(), attention.heads, cache_argument(cache), *scoring, *seen, out)
        self.runner.do(op, batch)
        return torch.from_numpy(out)


def _selection(selection: Selection | None) -> "_native.Selection":
    return None if selection is None else (selection.blocks.numpy(), selection.block, selection.tail)
