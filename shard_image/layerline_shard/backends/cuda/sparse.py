"""The ops of sparse attention, as launches of Triton kernels. No grid or buffer depends on the context."""

import math
from typing import Any

import torch
from torch import Tensor

from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.cuda import attention as paged
from layerline_shard.backends.cuda import small_ops
from layerline_shard.backends.cuda.attention_tiles import indexer_tiling, tiling_for
from layerline_shard.backends.cuda.device_batch import blank_batch, to_device_batch
from layerline_shard.backends.cuda.kernels import compressor, indexer, sparse_attention
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div, next_power_of_two
from layerline_shard.backends.interface import Attention, LayerRequirements, Norm
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.sparse import Pooling, Ranking, Selection

_VALUES = 1024  # how many values one program stores
_PAIRS, _CENTRED_COLUMNS = 256, 256
_POOLED_ROWS, _POOLED_COLUMNS = 8, 128
# A long step selects for so many tokens at a time that their shortlists fit here, as the planner assumes.
_SHORTLIST_BYTES = 32 << 20
_MAX_SHORTLISTS = 32  # for one list of one token


class TritonSparseOps:
    """The part of `TritonBackend` that serves sparse attention."""

    launch: Launcher

    def rotate(self, x: Tensor, cos_sin: Tensor, *, halves: bool = False, inverse: bool = False) -> None:
        tokens, heads, size = x.shape
        if cos_sin.shape != (tokens, size):
            raise ValueError("the cosines and sines have the wrong shape")
        arguments = x, *x.stride()[:2], heads, size, cos_sin, int(halves), -1.0 if inverse else 1.0
        self.launch(compressor.rotate, (tokens, ceil_div(heads * size, 2 * _PAIRS)), *arguments, PAIRS=_PAIRS)

    def layer_norm(self, x: Tensor, norm: Norm, bias: Tensor) -> None:
        tokens, heads, size = x.shape
        self.launch(compressor.centre, (tokens, heads), x, *x.stride()[:2], size, COLUMNS=_CENTRED_COLUMNS)
        small_ops.normalize(self.launch, x, norm, x)
        small_ops.combine(self.launch, bias, x, small_ops.ADD)

    def store_rows(self, rows: Tensor, cache: LayerCache, batch: Batch) -> None:
        batch, width = to_device_batch(batch, self.launch.device), next_power_of_two(cache.shape.key_size)
        tokens = max(1, _VALUES // width)
        self.launch(
            compressor.store_ended_rows,
            (ceil_div(len(rows), tokens),),
            rows,
            rows.stride(0),
            len(rows),
            cache.tensor,
            batch.paging[cache.group].slots,
            batch.row_positions,
            cache.shape.ratio,
            **_key_format(cache),
            TOKENS=tokens,
            WIDTH=width,
        )

    def pool(self, recent: LayerCache, batch: Batch, pooling: Pooling) -> Tensor:
        batch, size = to_device_batch(batch, self.launch.device), pooling.pooled_size(recent.shape.key_size)
        paging, out = batch.paging[recent.group], self.launch.empty(batch.rows, size)
        if recent.tensor.shape[2] != 4 * PAGE_TOKENS * recent.shape.key_size:
            raise ValueError("only an exact row for each token can be pooled")
        self.launch(
            compressor.pool,
            (batch.rows, ceil_div(size, _POOLED_COLUMNS)),
            recent.tensor.view(torch.float32),
            recent.shape.key_size,
            paging.page_table,
            paging.row_tables,
            batch.row_positions,
            pooling.ratio,
            int(pooling.gated),
            int(pooling.overlap),
            *self.launch.optional(pooling.bias),
            out,
            size,
            ROWS=_POOLED_ROWS,
            COLUMNS=_POOLED_COLUMNS,
        )
        return out

    def add_convolution(
        self, x: Tensor, recent: LayerCache, batch: Batch, taps: Tensor, dilation: int
    ) -> None:
        batch, (count, size) = to_device_batch(batch, self.launch.device), taps.shape
        if recent.tensor.shape[2] != 4 * PAGE_TOKENS * size or x.shape != (batch.rows, size):
            raise ValueError("only an exact row for each token can be convolved")
        paging = batch.paging[recent.group]
        rows = recent.tensor.view(torch.float32), paging.page_table, paging.row_tables, batch.row_positions
        grid = batch.rows, ceil_div(size, _VALUES)
        self.launch(compressor.add_convolution, grid, x, *rows, taps, count, dilation, size, COLUMNS=_VALUES)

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
        launch, batch = self.launch, to_device_batch(batch, self.launch.device)
        (rows, lists, budget), paging = out.shape, batch.paging[keys.group]
        group = queries.shape[1] // lists
        tiling = indexer_tiling(launch.architecture, keys, group, budget)
        capacity = tiling["CAPACITY"]
        fitting = max(1, _SHORTLIST_BYTES // (8 * capacity * lists))
        # A row's score is the same in any split, and the best rows are chosen exactly.
        splits = max(1, min(_MAX_SHORTLISTS, 4 * launch.processors // (rows * lists), fitting // rows))
        shortlists = launch.empty(min(rows, fitting), lists, splits, 2 * capacity, dtype=torch.int32)
        counts = launch.empty(*shortlists.shape[:3], dtype=torch.int32)
        blocks, block_stride, _, *candidates = _selection_arguments(launch, within)
        options = {"CAPACITY": capacity, "num_warps": tiling["num_warps"]}
        for first in range(0, rows, fitting):
            grid = min(fitting, rows - first), lists
            launch(
                indexer.shortlist_blocks,
                (*grid, splits),
                queries[first:],
                *queries.stride()[:2],
                group,
                *launch.optional(None if weights is None else weights[first:]),
                0 if weights is None else weights.stride(0),
                keys.tensor,
                keys.shape.ratio,
                paging.page_table,
                paging.row_tables[first:],
                batch.row_positions[first:],
                blocks[first:],
                block_stride,
                *candidates,
                int(ranking.rectified),
                ranking.block,
                math.gcd(ranking.block, tiling["POSITIONS"]),
                ranking.pinned,
                budget,
                shortlists,
                counts,
                **_key_format(keys),
                **tiling,
            )
            merged = shortlists, counts, splits, budget, out[first:], *out.stride()[:2]
            launch(indexer.merge_shortlists, grid, *merged, **options)

    def attend_sparse(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        attention: Attention,
        selection: Selection | None,
        recent: LayerCache | None = None,
    ) -> Tensor:
        launch, batch = self.launch, to_device_batch(batch, self.launch.device)
        kv, rows = attention.kv, len(qkv)
        if recent and _key_format(recent) != _key_format(cache):
            raise ValueError("the two caches have different rows")
        tiling = tiling_for(launch.architecture, cache, attention, sparse=True)
        tiles = rows * ceil_div(tiling["GROUP"], tiling["QUERIES"])
        softmax, out = paged.softmax_arguments(launch, rows, attention, tiling["QUERIES"])
        launch(
            sparse_attention.attend_sparse,
            (tiles, kv.heads, min(softmax.splits, paged.workers_for(launch, tiles * kv.heads))),
            *paged.aligned_queries(launch, qkv, attention),
            batch.row_positions,
            batch.paging[cache.group].page_table,
            cache.tensor,
            batch.paging[cache.group].row_tables,
            cache.shape.ratio,
            (recent or cache).tensor,
            batch.paging[(recent or cache).group].row_tables,
            attention.window if recent else 0,
            *_selection_arguments(launch, selection),
            *softmax,
            out,
            **_key_format(cache),
            VALUES=paged.kv_formats(cache)["VALUES"],
            **tiling,
        )
        return out


def compile_convolution(launch: Launcher, recent: LayerCache) -> None:
    ops, x = TritonSparseOps(), launch.empty(1, recent.shape.key_size)
    ops.launch, batch = launch.compiling(), blank_batch(1, launch.device)
    ops.store_rows(x, recent, batch)
    ops.add_convolution(x, recent, batch, x, 1)


def compile_sparse_ops(launch: Launcher, requirements: LayerRequirements) -> None:
    """Compiles every variant that any batch could need in a layer whose attention is sparse."""
    ops, attention = TritonSparseOps(), requirements.attention
    ops.launch = launch = launch.compiling()
    caches = [cache for cache in requirements.caches if isinstance(cache, LayerCache)]
    assert isinstance(attention, Attention)
    batch, unread = blank_batch(1, launch.device), launch.empty(1, 4)
    ops.attend_sparse(unread, caches[0], batch, attention, None)
    paged.rotate_and_store(launch, unread, unread, None, batch, attention)  # for the queries alone
    ops.rotate(unread[None], unread)
    ops.layer_norm(unread[None], Norm(unread, 1), unread)
    for cache in caches:
        if cache.shape.latent:
            ops.store_rows(unread, cache, batch)
        if cache.shape.exact:
            ops.pool(cache, batch, Pooling(1))
    # An indexer's keys may be in another layer's cache, so an empty one stands in.
    options = ModelOptions.model_validate({"key_type": caches[0].key_type.name.lower()})
    for heads, size, budget, lists in requirements.indexers or ():
        keys = LayerCache(KvShape.of_rows(size), options, 1, launch.device)
        ops.select(launch.empty(1, heads, size), None, keys, batch, Ranking(), launch.empty(1, lists, budget))


def _key_format(cache: LayerCache) -> dict[str, Any]:
    """Describes a cache in terms that do not depend on its ratio, so that all ratios share a variant."""
    return {
        "KEYS": paged.kv_formats(cache)["KEYS"],
        "ROW_BYTES": cache.tensor.shape[2] // cache.shape.page_rows,
    }


def _selection_arguments(
    launch: Launcher, selection: Selection | None
) -> tuple[Tensor, int, int, int, int, int]:
    """Returns the blocks, their strides for tokens and for KV heads, the budget, the block and the tail."""
    if selection is None:
        return launch.optional(None)[0], 0, 0, 0, 1, 0
    blocks = selection.blocks
    _, lists, budget = blocks.shape
    return (
        blocks,
        blocks.stride(0),
        blocks.stride(1) * (lists > 1),
        budget,
        selection.block,
        int(selection.tail),
    )
