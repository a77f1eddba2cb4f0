"""The pool of a cache group whose caches keep KV in pages."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from layerline.models.cache_spec import CacheId
from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import KvRows
from layerline_shard.backends._native import fill_pages
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import row_index, to_device, to_host
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.kv_cache.group_pool import GroupPool


class PagedPool(GroupPool[LayerCache]):
    """Holds KV pages. A page's record is the number of its positions that are written."""

    def __init__(
        self, allocators: Mapping[CacheId, Callable[[int], LayerCache]], device: torch.device
    ) -> None:
        super().__init__(allocators, np.dtype(np.uint8), device)

    def mark_written(self, layers: range, batch: Batch, window: int = 0) -> None:
        """Counts the positions that `batch` will write. Raises ValueError if it would read an unwritten one.

        With a `window`, a token reads only so many positions, its own among them.
        """
        if len(counts := self._records_in(layers)):
            fill_pages(counts, _unchecked(batch, window), window)

    def read_rows(self, cache: CacheId, entries: Sequence[int], positions: range) -> bytes:
        held = self.caches[cache]
        if not (count := held.shape.rows_of(positions)):
            return b""
        with self._beside_steps():
            pages = held.pages_with_rows(row_index(list(entries), self._device), positions.start)
            return to_host(held.read_rows(pages)[:count]).tobytes()

    def write_rows(self, rows: KvRows, rank: int) -> None:
        cache, pages = CacheId(rows.layer, rows.cache), rows.pages[:]
        held, shape = self.caches[cache], self.caches[cache].shape
        if count := shape.rows_of(range(rows.position, rows.position + rows.tokens)):
            heads = np.frombuffer(rows.data, np.uint8).reshape(
                count, -1, held.tensor.shape[2] // shape.page_rows
            )
            first = 0 if shape.latent else rank * shape.heads
            own = to_device(heads[:, first : first + shape.heads].copy(), self._device)
            held.write_rows(held.pages_with_rows(row_index(pages, self._device), rows.position), own)
        filled = np.minimum(rows.tokens - PAGE_TOKENS * np.arange(len(pages)), PAGE_TOKENS)
        if (filled < self._records_of(cache)[pages]).any():
            self._set_records(cache, pages, filled)
        else:  # Running sequences need no new check, which an import would cause once for each layer.
            self._records_of(cache)[pages] = filled


def _unchecked(batch: Batch, window: int) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Returns the batch's chunks and pages as if each sequence started after the pages that need no check."""
    if (skipped := batch.checked_pages) is None:
        return batch.chunks, batch.pages
    chunks = batch.chunks.copy()
    positions, firsts = chunks[:, 2], chunks[:, 3]
    if window:
        skipped = np.maximum(skipped, (positions - (window - 1)) // PAGE_TOKENS)
    positions -= skipped * PAGE_TOKENS
    if batch.rows == len(chunks) and positions.max() < PAGE_TOKENS:
        firsts[:] = chunks[:, 0]
        return chunks, batch.row_pages
    counts = (positions + chunks[:, 1] + (PAGE_TOKENS - 1)) // PAGE_TOKENS
    ends = counts.cumsum()
    entries = np.repeat(firsts + skipped + counts - ends, counts) + np.arange(ends[-1])
    firsts[:] = ends - counts
    return chunks, batch.pages.take(entries)
