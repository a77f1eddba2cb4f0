"""Runs hashed n-gram embeddings. Their rows are looked up before a pass, which gets them with its batch."""

import math

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from layerline.models import ngram_embedding
from layerline.models.ngram_embedding import NgramHash
from layerline.models.projection import flattened
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Norm
from layerline_shard.backends.quantization.dequantize import dequantize
from layerline_shard.model.layer_loader import LayerLoader
from layerline_shard.model.mixer import Caches
from layerline_shard.model.scratch import contiguous


class Hasher:
    """Finds the rows that a batch's tokens name, counted from the first row that any head has."""

    def __init__(self, settings: NgramHash, vocabulary: int) -> None:
        self._settings = settings
        self._ids = np.array(settings.token_map or range(vocabulary), np.uint64)
        self._multipliers = np.array(settings.multipliers, np.uint64)
        self._oldest = [head.length - 1 for head in settings.heads]
        self._sizes = np.array([head.rows for head in settings.heads], np.uint64)
        self._firsts = np.array([head.first_row - settings.rows.start for head in settings.heads])

    def rows_for(self, batch: Batch) -> NDArray[np.int64]:
        """Returns [token, head]. Raises ValueError if the step lacks tokens, or has one that is unknown."""
        padding, ngrams = self._settings.padding, self._ngrams(batch)
        if ngrams.max() >= len(self._ids):
            raise ValueError("a token is outside the vocabulary")
        if self._settings.padding_resets:
            earlier = ngrams[:, 1:]
            earlier[np.logical_or.accumulate(earlier == padding, axis=1)] = padding
        hashes = np.bitwise_xor.accumulate(self._ids[ngrams] * self._multipliers, axis=1)
        rows: NDArray[np.int64] = (hashes[:, self._oldest] % self._sizes).astype(np.int64) + self._firsts
        return rows

    def _ngrams(self, batch: Batch) -> NDArray[np.int64]:
        """Returns each token and those before it, the newest first."""
        history, parts = self._settings.history, []
        for index, (row, length, position, _) in enumerate(batch.chunks.tolist()):
            before = batch.preceding_tokens[index] if batch.preceding_tokens else []
            if batch.tokens is None or not min(history, position) <= len(before) <= position:
                raise ValueError("a step lacks the token ids that these layers need")
            padded = [*[self._settings.padding] * history, *before][-history:]
            tokens = np.concatenate([padded, batch.tokens[row : row + length]])
            parts.append(sliding_window_view(tokens, history + 1)[:, ::-1])
        return np.concatenate(parts)


class NgramEmbedding:
    """The table and the weights of one layer's n-gram embeddings."""

    def __init__(self, block: ngram_embedding.NgramEmbedding, load: LayerLoader) -> None:
        self._ops, self._tp_group, self._block = load.ops, load.tp_group, block
        self._hasher = Hasher(block.hash, load.vocabulary)
        self._width = len(block.hash.heads) * block.stored.columns
        self._scale = float(load.values(block.scale)) if block.scale else 1.0
        self._projections = [load.linear(projection) for projection in block.projections]
        first, *others = (load.norm(flattened(weights)) for weights in block.gate_weights)
        weights = math.prod((norm.weight for norm in others), start=first.weight)
        self._gate = Norm(weights * load.hidden**-0.5, first.epsilon)
        self._convolution = None
        if own := block.convolution:
            taps = load.values(own.taps).view(own.taps.shape).T.contiguous()
            self._convolution = load.norm(flattened(own.norm)), taps, own.dilation
        self._table = load.disk_table(block.table)
        self.name = f"n-grams {block.projections[0].matrix.name}"  # of its rows in `Batch.host_rows`
        self.num_caches = len(block.caches)

    def look_up(self, batch: Batch) -> NDArray[np.float32]:
        """Reads the rows that the batch's tokens name, and returns them side by side for each token."""
        stored = self._table.read(self._hasher.rows_for(batch).ravel())
        rows: NDArray[np.float32] = dequantize(torch.from_numpy(stored), self._block.stored.type).numpy()
        return (rows * np.float32(self._scale)).reshape(batch.rows, self._width)

    def run(self, residual: Tensor, caches: Caches, batch: Batch) -> None:
        """Updates the residual streams in place. `batch` must have what `look_up` has returned."""
        ops, count = self._ops, self._block.streams
        rows = ops.host_rows(batch, self.name, self._width)
        if self._tp_group and self._width < self._block.embedded_width:
            rows = self._tp_group.all_gather(rows, self._width)
        streams = residual.unflatten(1, (count, -1))
        projected = ops.project(rows, None, self._projections).unflatten(1, (count + 1, -1))
        gates = ops.gate_streams(streams, projected[:, :count], self._gate)
        ops.update_streams(streams, projected[:, count], gates, None)
        if self._convolution:
            norm, taps, dilation = self._convolution
            gated = contiguous(ops, "gated n-grams", projected[:, count:].expand(-1, count, -1))
            ops.multiply(gated, gates[..., None])
            ops.normalize(gated, norm, gated)
            ops.store_rows(gated.flatten(1), caches[0], batch)
            ops.add_convolution(residual, caches[0], batch, taps, dilation)
