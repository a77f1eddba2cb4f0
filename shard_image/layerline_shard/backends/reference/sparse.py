"""The ops of sparse attention in plain torch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from layerline.protocol.plan import PAGE_TOKENS
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.interface import Attention, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import Pooling, Ranking, Selection

# At most this many rows are scored at a time, so that the heads' products do not grow with the context.
_SCORED_ROWS = 1 << 14


class ReferenceSparseOps:
    """The part of `ReferenceBackend` that serves sparse attention. It takes one token at a time."""

    device: torch.device

    def rotate(self, x: Tensor, cos_sin: Tensor, *, halves: bool = False, inverse: bool = False) -> None:
        cos, sin = cos_sin[:, None, 0::2], cos_sin[:, None, 1::2] * (-1 if inverse else 1)
        first, second = x.chunk(2, -1) if halves else (x[..., 0::2], x[..., 1::2])
        first[:], second[:] = first * cos - second * sin, first * sin + second * cos

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> None:
        x.copy_(functional.layer_norm(x, x.shape[2:], norm.weight, bias, norm.epsilon))

    def store_rows(self, rows: Tensor, cache: LayerCache, batch: Batch) -> None:
        cache.store(batch, rows[:, None], None)

    def pool(self, recent: LayerCache, batch: Batch, pooling: Pooling) -> Tensor:
        size = pooling.pooled_size(recent.shape.key_size)
        out = torch.zeros(batch.rows, size, device=self.device)
        for token, reader in enumerate(_readers(recent, batch)):
            if reader.visible % pooling.ratio:
                continue
            rows, _ = reader.read(reader.last(pooling.window))
            # The axes are group, place in the group, values or gates, half and column.
            parts = rows.reshape(-1, pooling.ratio, 1 + pooling.gated, 1 + pooling.overlap, size).clone()
            if pooling.bias is not None:
                parts[:, :, 1] += pooling.bias.view(pooling.ratio, -1, size)
            counted = torch.cat([parts[-back, :, :, -back] for back in range(1, len(parts) + 1)])
            values, gates = counted[:, 0], counted[:, -1]
            out[token] = (values * gates.softmax(0)).sum(0) if pooling.gated else values.mean(0)
        return out

    def add_convolution(
        self, x: Tensor, recent: LayerCache, batch: Batch, taps: Tensor, dilation: int
    ) -> None:
        for token, reader in enumerate(_readers(recent, batch)):
            seen = reader.last((len(taps) - 1) * dilation + 1)
            rows, _ = reader.read(seen[(len(seen) - 1) % dilation :: dilation])
            x[token] += functional.silu((rows[:, 0] * taps[-len(rows) :]).sum(0))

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
        lists, budget = out.shape[1:]
        out.fill_(-1)
        for token, reader in enumerate(_readers(keys, batch)):
            rows = reader.selected(within, token, 0)
            numbers = rows[:: ranking.block] // ranking.block
            if len(numbers) > budget:
                factors = 1.0 if weights is None else weights[token, :, None]
                parts = []
                for some in rows.split(_SCORED_ROWS):
                    products = queries[token] @ reader.read(some)[0][:, 0].T
                    products = products.relu() if ranking.rectified else products
                    parts.append((products * factors).unflatten(0, (lists, -1)).sum(1))
                numbers = numbers[_best_blocks(torch.cat(parts, 1), ranking, budget)]
            out[token, :, : numbers.shape[-1]] = numbers

    def attend_sparse(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        attention: Attention,
        selection: Selection | None,
        recent: LayerCache | None = None,
    ) -> Tensor:
        kv = attention.kv
        queries = qkv[:, : attention.heads * kv.key_size].reshape(len(qkv), kv.heads, -1, kv.key_size)
        out = torch.empty(*queries.shape[:3], kv.value_size, device=self.device)
        windows = list(_readers(recent, batch)) if recent else []
        lists = selection.blocks.shape[1] if selection else 1
        for token, reader in enumerate(_readers(cache, batch)):
            for number in range(lists):
                heads = slice(number * kv.heads // lists, (number + 1) * kv.heads // lists)
                seen = [reader.read(reader.selected(selection, token, number))]
                if windows:
                    seen.append(windows[token].read(windows[token].last(attention.window)))
                keys, values = (torch.cat(parts)[:, heads] for parts in zip(*seen, strict=True))
                scores = torch.einsum("hgd,khd->hgk", queries[token, heads], keys) * attention.scale
                if attention.cap:
                    scores = (scores / attention.cap).tanh() * attention.cap
                if attention.sinks is not None:
                    scores = torch.cat([scores, attention.sinks.view(kv.heads, -1, 1)[heads]], -1)
                out[token, heads] = torch.einsum("hgk,khd->hgd", scores.softmax(-1)[..., : len(keys)], values)
        return out.flatten(1)


class _RowReader:
    """Reads the rows of a cache that one token can see."""

    def __init__(self, cache: LayerCache, table: Tensor, position: int) -> None:
        self._cache, self._table = cache, table
        self.visible = (position + 1) // cache.shape.ratio

    def last(self, count: int) -> Tensor:
        return torch.arange(max(0, self.visible - count), self.visible, device=self._table.device)

    def selected(self, selection: Selection | None, token: int, number: int) -> Tensor:
        """Returns the visible rows of one of the token's lists, or all of them without a selection."""
        if selection is None:
            return self.last(self.visible)
        blocks, size = selection.blocks[token, number], selection.block
        tail = self.last(self.visible % size if selection.tail else 0)
        starts = blocks[(blocks >= 0) & (blocks < self.visible)].long() * size
        rows = (starts[:, None] + torch.arange(size, device=starts.device)).flatten()
        return torch.cat([rows[rows < self.visible - len(tail)], tail])

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values of `rows`, as float32 [row, head, dimension]."""
        shape = self._cache.shape
        if not len(rows):
            keys, values = (
                torch.empty(0, shape.heads, size, device=rows.device)
                for size in (shape.key_size, shape.value_size)
            )
            return keys, values
        pages = self._table[((rows + 1) * shape.ratio - 1) // PAGE_TOKENS]
        return self._cache.load_slots(pages, rows % shape.page_rows)


def _readers(cache: LayerCache, batch: Batch) -> Iterator[_RowReader]:
    pages = torch.from_numpy(batch.for_group(cache.group).pages.astype(np.int64)).to(cache.tensor.device)
    for _, length, position, first_page in batch.chunks.tolist():
        for at in range(position, position + length):
            yield _RowReader(cache, pages[first_page:], at)


def _best_blocks(scores: Tensor, ranking: Ranking, budget: int) -> Tensor:
    """Returns the places of each list's best blocks, in ascending order."""
    scores = scores.masked_fill(scores.isnan(), -torch.inf)
    scores = functional.pad(scores, (0, -scores.shape[1] % ranking.block), value=-torch.inf)
    scores = scores.unflatten(1, (-1, ranking.block)).amax(2)
    scores[:, max(0, scores.shape[1] - ranking.pinned) :] = torch.inf
    return scores.argsort(dim=1, descending=True, stable=True)[:, :budget].sort(dim=1).values
