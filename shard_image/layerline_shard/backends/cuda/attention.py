"""Launches the attention kernels: describes a layer's cache to them, and shares out their work."""

from typing import Any, NamedTuple

from torch import Tensor

from layerline.models.cache_spec import CacheGroup
from layerline_shard.backends.cuda import small_ops
from layerline_shard.backends.cuda.attention_tiles import tiling_for
from layerline_shard.backends.cuda.device_batch import DeviceBatch, blank_batch
from layerline_shard.backends.cuda.kernels import attention as kernels
from layerline_shard.backends.cuda.kernels import rope
from layerline_shard.backends.cuda.launcher import COUNTERS, Launcher, ceil_div, next_power_of_two
from layerline_shard.backends.interface import Attention, Norm
from layerline_shard.backends.kv_layout import LayerCache

_ROTATED_VALUES = 1024  # how many values one program rotates
_PARTIAL_BYTES = 64 << 20  # the most that a launch keeps of its splits' results, as the planner assumes
_PROGRAMS_FOR_A_TOKEN = 128  # about as many as a large card has multiprocessors


class KvFormat(NamedTuple):
    """The type and place of the keys, or of the values, in a head's share of a page."""

    kind: str
    size: int
    first_byte: int
    by_column: bool


class Softmax(NamedTuple):
    """The arguments that dense and sparse attention share."""

    scale: float
    cap: float
    sinks: Tensor
    has_sinks: int
    splits: int
    scratch_rows: int  # how many of the step's first rows have room in `partial`
    partial: Tensor
    counters: Tensor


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
        rope.rotate_and_store,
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
        **launch.architecture.register_limit(),
    )


def attend(
    launch: Launcher, qkv: Tensor, cache: LayerCache, batch: DeviceBatch, attention: Attention
) -> Tensor:
    kv, paging, tiling = (
        attention.kv,
        batch.paging[cache.group],
        tiling_for(launch.architecture, cache, attention),
    )
    tiles = len(paging.chunks) + len(qkv) * tiling["GROUP"] // tiling["QUERIES"]
    softmax, out = softmax_arguments(launch, len(qkv), attention, tiling["QUERIES"])
    launch(
        kernels.attend,
        (tiles, kv.heads, min(softmax.splits, workers_for(launch, tiles * kv.heads))),
        *aligned_queries(launch, qkv, attention),
        cache.tensor,
        paging.chunks,
        len(paging.chunks),
        paging.page_table,
        attention.window,
        *softmax,
        out,
        **kv_formats(cache),
        **tiling,
    )
    return out


def compile_attention(launch: Launcher, cache: LayerCache | None, attention: Attention) -> None:
    """Compiles the kernels for a cache of this shape and type.

    A layer without a cache attends with the variant of the layer whose cache it reads.
    """
    launch = launch.compiling()
    batch, unread = blank_batch(1, launch.device), launch.empty(1, 4)
    rotate_and_store(launch, unread, unread, cache, batch, attention)
    if cache is not None:
        attend(launch, unread, cache, batch, attention)


def softmax_arguments(
    launch: Launcher, rows: int, attention: Attention, queries: int
) -> tuple[Softmax, Tensor]:
    """Returns the softmax's arguments for tiles of so many `queries`, and room for the result."""
    kv, heads = attention.kv, attention.heads
    # The number of splits decides the bits, so it may depend on the layer but not on the step.
    splits = 16 if 16 * kv.heads * ceil_div(heads // kv.heads, queries) >= _PROGRAMS_FOR_A_TOKEN else 32
    record = kv.value_size + 4  # the values, the top score and the total, padded to stay aligned
    scratch_rows = min(rows, _PARTIAL_BYTES // (4 * heads * splits * record), COUNTERS // heads)
    partial = launch.empty(scratch_rows, heads, splits, record)
    scores = float(attention.scale), float(attention.cap), *launch.optional(attention.sinks)
    softmax = Softmax(*scores, splits, scratch_rows, partial, launch.counters)
    return softmax, launch.empty(rows, heads * kv.value_size)


def workers_for(launch: Launcher, programs: int) -> int:
    """Returns how many programs may share the work of each of `programs`, which changes no bit.

    A graph does not know the contexts' lengths. So even a full grid gets a few, lest one long context be left
    to few multiprocessors. Those that find no work end at once.
    """
    return max(1, launch.processors // 32, 8 * launch.processors // programs)


def aligned_queries(launch: Launcher, qkv: Tensor, attention: Attention) -> tuple[Tensor, int]:
    """Returns rows that start with the queries and load four values at a time, and their stride in fours."""
    if qkv.storage_offset() % 4 or qkv.stride(0) % 4:
        width = attention.heads * attention.kv.key_size
        unaligned, qkv = qkv, launch.empty(len(qkv), 4 * ceil_div(width, 4))
        small_ops.combine(launch, unaligned[:, None, :width], qkv[:, None, :width], small_ops.COPY)
    return qkv, qkv.stride(0) // 4


def _head_norm(launch: Launcher, norm: Norm | None) -> tuple[Tensor, int, float]:
    return (norm.weight, len(norm.weight), float(norm.epsilon)) if norm else (*launch.optional(None), 1.0)


def kv_formats(cache: LayerCache) -> dict[str, Any]:
    kv, key_bytes = cache.shape, cache.key_bytes
    keys = KvFormat(cache.key_type.name, kv.key_size, 0, by_column=not kv.latent)
    values = keys if kv.latent else KvFormat(cache.value_type.name, kv.value_size, key_bytes, by_column=False)
    return {"KEYS": keys, "VALUES": values, "HEAD_BYTES": cache.tensor.shape[2]}
