"""The pool of a cache group whose layers keep KV in pages."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import KvRows
from layerline_shard.backends._native import fill_pages
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import on_side_stream, to_device, to_host
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.kv_cache.group_pool import GroupPool


class PagedPool(GroupPool[LayerCache]):
    """Holds KV pages. A page's record is the number of its positions that are written."""

    def __init__(self, allocators: Mapping[int, Callable[[int], LayerCache]], device: torch.device) -> None:
        super().__init__(allocators, np.dtype(np.uint8), device)

    def mark_written(self, layers: range, batch: Batch, window: int = 0) -> None:
        """Counts the positions that `batch` will write. Raises ValueError if it would read an unwritten one.

        With a `window`, a token reads only so many positions, its own among them.
        """
        if len(counts := self._records_in(layers)):
            fill_pages(counts, (batch.chunks, batch.pages), window)

    def read_rows(self, layer: int, entries: Sequence[int], tokens: int) -> bytes:
        with on_side_stream(self._device):
            rows = self.caches[layer].read_rows(torch.tensor(entries, device=self._device))
            return to_host(rows[:tokens]).tobytes()

    def write_rows(self, rows: KvRows, rank: int) -> None:
        cache, pages = self.caches[rows.layer], rows.pages[:]
        heads = np.frombuffer(rows.data, np.uint8).reshape(
            rows.tokens, -1, cache.tensor.shape[2] // PAGE_TOKENS
        )
        first = 0 if cache.shape.latent else rank * cache.shape.heads
        own = to_device(heads[:, first : first + cache.shape.heads].copy(), self._device)
        cache.write_rows(torch.tensor(pages, device=self._device), own)
        self._records_of(rows.layer)[pages] = np.minimum(
            rows.tokens - PAGE_TOKENS * np.arange(len(pages)), PAGE_TOKENS
        )
