"""Launches the attention kernels: describes a layer's cache to them, and chooses their tiles."""

from typing import Any, NamedTuple

from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline_shard.backends.cuda.device_batch import (
    SHORT_STEP_ROWS,
    DeviceBatch,
    blank_batch,
    tile_rows,
)
from layerline_shard.backends.cuda.kernels import attention as kernels
from layerline_shard.backends.cuda.launcher import Launcher, ceil_div, next_power_of_two
from layerline_shard.backends.interface import Attention, Norm
from layerline_shard.backends.kv_layout import LayerCache

_MAX_SPLITS = 32
_ROTATED_VALUES = 1024  # how many values one program rotates
_MERGED_RESULTS, _MERGED_WIDTH = 2, 64
MIN_TILE_SIDE = 16  # the smallest side of a product on tensor cores
# A run of positions has at most this many bytes of keys and values. Two runs are in shared memory at a time.
_RUN_BYTES = 32 << 10


class KvFormat(NamedTuple):
    """The type and place of the keys, or of the values, in a head's share of a page."""

    kind: str
    size: int
    first_byte: int
    by_column: bool


def rotate_and_store(
    launch: Launcher,
    qkv: Tensor,
    cos_sin: Tensor | None,
    cache: LayerCache | None,
    batch: DeviceBatch,
    attention: Attention,
) -> None:
    kv = attention.kv
    width = next_power_of_two(max(kv.key_size, kv.value_size))
    heads = max(1, _ROTATED_VALUES // width)
    if cache is None:
        # Only the queries' programs run, and they take no more from the formats than a head's size.
        unstored = KvFormat("F32", kv.key_size, 0, by_column=False)
        roles, formats = 1, {"KEYS": unstored, "VALUES": unstored, "HEAD_BYTES": 0}
    else:
        roles, formats = 2 if kv.latent else 3, kv_formats(cache)
    launch(
        kernels.rotate_and_store,
        (ceil_div(len(qkv) * attention.heads, heads), roles),
        qkv,
        qkv.stride(0),
        len(qkv),
        attention.heads,
        kv.heads,
        launch.optional(cos_sin)[0],
        0 if cos_sin is None else cos_sin.shape[1],
        attention.rotate_from,
        int(attention.rotate_halves),
        *_head_norm(launch, attention.query_norm),
        *_head_norm(launch, attention.key_norm),
        launch.no_bytes if cache is None else cache.tensor,
        batch.paging[CacheGroup.FULL if cache is None else cache.group].slots,
        **formats,
        HEADS=heads,
        WIDTH=width,
        enable_fp_fusion=False,  # otherwise some codes would round differently from a CPU's
    )


def attend(
    launch: Launcher, qkv: Tensor, cache: LayerCache, batch: DeviceBatch, attention: Attention
) -> Tensor:
    kv, rows, short = attention.kv, len(qkv), batch.rows <= SHORT_STEP_ROWS
    tiling, group = tiling_for(cache, short), attention.heads // kv.heads
    paging = batch.paging[cache.group]
    parts = ceil_div(tile_rows(batch.rows) * group, tiling["QUERIES"])
    splits = splits_for(launch, rows, rows * kv.heads * ceil_div(group, tiling["QUERIES"]))
    partial = launch.empty(rows * attention.heads, splits, kv.value_size)
    log_sums = launch.empty(rows * attention.heads, splits)
    launch(
        kernels.attend,
        (len(paging.tiles) * parts, kv.heads, splits),
        qkv,
        qkv.stride(0),
        attention.heads,
        kv.heads,
        cache.tensor,
        paging.tiles,
        paging.page_table,
        parts,
        float(attention.scale),
        attention.window,
        float(attention.cap),
        *launch.optional(attention.sinks),
        partial,
        log_sums,
        **kv_formats(cache),
        **tiling,
    )
    return (partial if splits == 1 else merged(launch, partial, log_sums)).view(rows, -1)


def compile_attention(launch: Launcher, cache: LayerCache | None, attention: Attention) -> None:
    """Compiles every variant that any batch could need with a cache of this shape and type.

    A layer without a cache attends with the variants of the layer whose cache it reads.
    """
    launch = launch.compiling()
    for rows in (1, SHORT_STEP_ROWS + 1):
        batch, unread = blank_batch(rows, launch.device), launch.empty(rows, 2)
        rotate_and_store(launch, unread, unread, cache, batch, attention)
        if cache is not None:
            attend(launch, unread, cache, batch, attention)
    merged(launch, launch.empty(1, 2, 1), launch.empty(1, 2))


def splits_for(launch: Launcher, rows: int, busy: int) -> int:
    """Returns into how many parts to split the positions, for a step that has `busy` programs without that.

    A step with few rows would leave multiprocessors idle. The number of splits cannot depend on the context
    lengths, because a graph does not know those.
    """
    return max(1, min(_MAX_SPLITS, 4 * launch.processors // busy)) if rows <= SHORT_STEP_ROWS else 1


def merged(launch: Launcher, partial: Tensor, log_sums: Tensor) -> Tensor:
    """Merges the splits' partial results, weighted by their softmax totals."""
    results, splits, size = partial.shape
    out, grid = (
        launch.empty(results, size),
        (ceil_div(results, _MERGED_RESULTS), ceil_div(size, _MERGED_WIDTH)),
    )
    sizes = {"RESULTS": _MERGED_RESULTS, "SPLITS": _MAX_SPLITS, "WIDTH": _MERGED_WIDTH}
    launch(kernels.merge_splits, grid, partial, log_sums, splits, results, size, out, **sizes)
    return out


def _head_norm(launch: Launcher, norm: Norm | None) -> tuple[Tensor, int, float]:
    return (norm.weight, len(norm.weight), float(norm.epsilon)) if norm else (*launch.optional(None), 1.0)


def kv_formats(cache: LayerCache) -> dict[str, Any]:
    kv, key_bytes = cache.shape, cache.key_bytes
    keys = KvFormat(cache.key_type.name, kv.key_size, 0, by_column=not kv.latent)
    values = keys if kv.latent else KvFormat(cache.value_type.name, kv.value_size, key_bytes, by_column=False)
    return {"KEYS": keys, "VALUES": values, "HEAD_BYTES": cache.tensor.shape[2]}


def tiling_for(cache: LayerCache, short: bool) -> dict[str, int]:
    """Returns the attention kernel's tile sizes and compiler options.

    Wide heads and wide types get smaller tiles, to stay within the registers and the shared memory.
    """
    kv = cache.shape
    key_width, value_width = 1 << kv.key_size.bit_length() - 1, next_power_of_two(kv.value_size)
    key_rest = next_power_of_two(kv.key_size - key_width) if kv.key_size > key_width else 0
    as_floats = {cache.key_type.name, cache.value_type.name} & {"F32", "BF16"}
    position_bytes = (key_width + key_rest + value_width) * (4 if as_floats else 2)
    fitting = 1 << (_RUN_BYTES // position_bytes or 1).bit_length() - 1
    side = max(MIN_TILE_SIDE, min(64, fitting))
    return {
        "KEY_WIDTH": key_width,
        "KEY_REST": key_rest,
        "VALUE_SIZE": kv.value_size,
        "VALUE_WIDTH": value_width,
        "QUERIES": MIN_TILE_SIDE if short else side,
        "POSITIONS": side,
        "num_warps": 8 if value_width > 256 else 4,
        "num_stages": 2 if fitting >= MIN_TILE_SIDE else 1,
    }
