"""Holds the KV of a multi-token prediction (MTP) head, under the page numbers of the full cache group.

The head's KV in a page depends on the same tokens as the model's, so it is shared, cached and moved with the
page, and the coordinator need not know of it. It counts only if it was written together with the model's.
A page that was filled in any other way, such as by an import, is left out of the head's attention.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.models.cache_spec import CacheId
from layerline.models.layout import Architecture
from layerline.models.mtp_head import (
    SCRATCH_PAGES,
    SCRATCH_PAGES_EACH,
    hidden_state_shape,
    hidden_state_width,
    mtp_kv_shapes,
)
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.plan import PAGE_TOKENS, pages_for
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import as_rows, row_index
from layerline_shard.backends.interface import Rows
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.kv_cache.paged_pool import PagedPool


class MtpPool(PagedPool):
    """Keeps two things for each page, as if they were two layers after the model's last.

    The first has the head's caches, even its windows. The second has the model's hidden state at the page's
    last verified position, which the head needs for the next, and which a prefix-cache hit would have lost.
    """

    def __init__(self, model: Architecture, options: ModelOptions, device: torch.device, pages: int) -> None:
        assert model.mtp
        self.layers = range(model.layers, model.layers + 2)
        self._width = hidden_state_width(model)
        shapes = {CacheId(model.layers, number): kv for number, kv in enumerate(mtp_kv_shapes(model.mtp))}
        shapes[CacheId(model.layers + 1)] = hidden_state_shape(model)
        allocators = {cache: partial(LayerCache, kv, options, device=device) for cache, kv in shapes.items()}
        super().__init__(allocators, device)
        self.set_size(pages + SCRATCH_PAGES)
        for cache in self._ids:
            self.add(cache)
        self._states = self._view_of_states()

    @property
    def kv(self) -> tuple[LayerCache, ...]:
        """The caches of the head's layer."""
        return tuple(self.caches[cache] for cache in self._ids[:-1])

    @property
    def pages(self) -> int:
        """The number of pages that sequences may have. The scratch pages come after them."""
        return self.size - SCRATCH_PAGES

    def resize(self, pages: int) -> None:
        """Follows the full group's pool to a new size, keeping what the remaining pages hold."""
        self.free(range(min(pages, self.pages), self.size))
        self.set_size(pages + SCRATCH_PAGES)
        del self._states  # A GPU may have no room for both sizes at once.
        for cache in self._ids:
            self.resize_cache(cache)
        self._states = self._view_of_states()

    def scratch_pages(self, number: int) -> range:
        """Returns the pages for one of a step's proposals. Each slot must be written before it is read."""
        return range(self.pages, self.size)[number * SCRATCH_PAGES_EACH :][:SCRATCH_PAGES_EACH]

    def whole(self, pages: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns those of `pages` that have the head's KV for all their positions."""
        return np.asarray(pages[self._records[:-1, pages].min(axis=0) == PAGE_TOKENS])

    def advance(self, batch: Batch, hidden: Rows, ends: Sequence[int]) -> Rows:
        """Counts the head's KV as written up to each chunk's verified end, which the caller must then do.

        `hidden` has the model's state for each row. It returns the state at the position before each row,
        which is zeros if that is not known. The states stay on the pool's device.
        """
        earlier: Any = hidden.roll(1, 0) if isinstance(hidden, Tensor) else np.roll(hidden, 1, axis=0)
        earlier[self._index(batch.chunks[:, 0].tolist())] = 0
        previous = batch.pages.take(batch.chunks[:, 3] + np.maximum(batch.chunks[:, 2] - 1, 0) // PAGE_TOKENS)
        before = zip(previous.tolist(), self._records.take(previous, axis=1).T.tolist(), strict=True)
        known: dict[int, int] = {}  # Both map rows to pages.
        kept: dict[int, int] = {}
        counts: dict[int, int] = {}
        for (row, length, position, first_page), end, (page, (*kv_counts, state_count)) in zip(
            batch.chunks.tolist(), ends, before, strict=True
        ):
            if position:
                if state_count == (count := (position - 1) % PAGE_TOKENS + 1):
                    known[row] = page
                if min(kv_counts) < count < PAGE_TOKENS:
                    for cache in self.kv:  # Its first slots may hold another client's KV, or none at all.
                        cache.tensor[page] = 0
            for index in range(position // PAGE_TOKENS, pages_for(position + length)):
                page, start = batch.pages.item(first_page + index), index * PAGE_TOKENS
                counts[page] = min(max(0, end - start), PAGE_TOKENS)
                if counts[page]:
                    kept[row + start + counts[page] - 1 - position] = page
        if known:
            earlier[self._index(known)] = self._states[self._index(known.values())]
        self._states[self._index(kept.values())] = hidden[self._index(kept)]
        self._records[:, list(counts)] = list(counts.values())
        return cast("Rows", earlier)

    def _index(self, numbers: Iterable[int]) -> Any:
        return row_index(list(numbers), self._device) if isinstance(self._states, Tensor) else list(numbers)

    def _view_of_states(self) -> Any:
        """Returns each page's hidden state. On a CPU that is an array, which is far quicker to index."""
        return as_rows(self.caches[self._ids[-1]].tensor[:, 0].view(torch.float32)[:, : self._width])
