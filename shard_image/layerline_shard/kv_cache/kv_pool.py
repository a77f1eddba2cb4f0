"""Holds the caches of one model's layers on this shard, in a pool for each cache group."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from layerline.models.cache_spec import CacheGroup, CacheSpec
from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.proto.layerline_pb2 import KvRows, Pages, Step
from layerline.protocol.shard_requests import PullPagesRequest
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.state_layout import StateCache
from layerline_shard.kv_cache.mtp_pool import MtpPool
from layerline_shard.kv_cache.paged_pool import PagedPool
from layerline_shard.kv_cache.state_pool import StatePool

# Pages are sent in messages of this size, whose several copies reuse the heap and take no page faults. A page
# or a slot that is larger goes alone.
_COPY_BYTES = 256 << 10


class KvPool:
    """The KV pages and the recurrent state of each loaded layer. The coordinator decides what they hold.

    `specs` has an entry for each of the model's layers, which is None if the layer owns no cache.
    """

    def __init__(
        self, specs: Sequence[CacheSpec | None], options: ModelOptions, device: torch.device
    ) -> None:
        owned = {layer: spec for layer, spec in enumerate(specs) if spec}

        def paged(group: CacheGroup) -> PagedPool:
            allocators = {
                layer: partial(LayerCache, spec.shape, options, device=device, group=group)
                for layer, spec in owned.items()
                if spec.group is group and isinstance(spec.shape, KvShape)
            }
            return PagedPool(allocators, device)

        recurrent = {
            layer: partial(StateCache, spec.shape, options, device=device)
            for layer, spec in owned.items()
            if not isinstance(spec.shape, KvShape)
        }
        self._full, self._windowed = paged(CacheGroup.FULL), paged(CacheGroup.WINDOW)
        self._state = StatePool(recurrent, device)
        pools: tuple[PagedPool | StatePool, ...] = self._full, self._windowed, self._state
        self._pool_of = {layer: pools[spec.group] for layer, spec in owned.items()}
        self._window = max((spec.window for spec in owned.values()), default=0)
        self._has_window_pages = False  # Otherwise windowed layers use the full group's numbers.
        self._last_layer = len(specs) - 1
        self.mtp: MtpPool | None = None  # If there is one, it goes wherever the last layer's cache does.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The last arguments of `set_sizes`."""
        return self._full.size, self._windowed.size if self._has_window_pages else 0, self._state.size

    def __getitem__(self, layer: int) -> LayerCache | StateCache | None:
        """Returns the cache that a loaded layer owns, if it owns one."""
        return pool.caches[layer] if (pool := self._pool_of.get(layer)) else None

    def add(self, layer: int) -> None:
        if pool := self._pool_of.get(layer):
            pool.add(layer)

    def drop(self, layer: int) -> None:
        if pool := self._pool_of.get(layer):
            pool.drop(layer)

    def set_sizes(self, pages: int, window_pages: int = 0, state_slots: int = 0) -> None:
        """Sets the pools' sizes, as in `Sizing`. Each layer takes on its own when `resize_layer` is called.

        Until then, steps may use only the pages and slots that exist in both sizes.
        """
        self._full.set_size(pages)
        self._windowed.set_size(window_pages or pages)
        self._state.set_size(state_slots)
        self._has_window_pages = bool(window_pages)

    def layers_to_resize(self) -> list[int]:
        """Returns the layers that do not have their pool's size yet.

        Those that shrink come first, since a plan may give their memory to another group's pool.
        """
        growth = {
            layer: pool.size - len(cache.tensor)
            for pool in (self._full, self._windowed, self._state)
            for layer, cache in pool.caches.items()
        }
        return sorted(filter(growth.get, growth), key=growth.__getitem__)

    def resize_layer(self, layer: int) -> None:
        """Brings the memory of a layer that owns a cache to its pool's size, keeping what is written."""
        self._pool_of[layer].resize_layer(layer)

    def mark_written(self, layers: range, batch: Batch) -> None:
        """Records what `batch` will write. Raises ValueError if it would read what was never written."""
        if self._window and self._has_window_pages != (batch.window_pages is not None):
            raise ValueError("a step and this shard disagree on whether windows have their own pages")
        if batch.max_window is not None and batch.max_window < self._window:
            raise ValueError("a chunk's window pages do not cover its window")
        self._full.mark_written(layers, batch)
        window = self._window if self._has_window_pages else 0
        self._windowed.mark_written(layers, batch.for_group(CacheGroup.WINDOW), window)
        self._state.mark_written(layers, batch)

    def free_and_move(self, layers: range, step: Step) -> None:
        """Empties the pages and slots that `step` frees, and then makes its copies within `layers`."""
        own = self._has_window_pages
        for pool, freed, moved in (
            (self._full, step.free_pages, step.moved_pages),
            (
                self._windowed,
                step.free_window_pages if own else step.free_pages,
                step.moved_window_pages if own else step.moved_pages,
            ),
            (self._state, step.free_state_slots, step.moved_state_slots),
        ):
            if freed:
                pool.free(freed)
            if moved:
                pool.copy(layers, moved)
        if (mtp := self.mtp) and self._last_layer in layers:
            if step.free_pages:
                mtp.free(step.free_pages)
            if step.moved_pages:
                mtp.copy(mtp.layers, step.moved_pages)
            # An import has no KV for the head, and what these pages hold of that may be another client's.
            if step.HasField("rows") and self._uses_full_pages(step.rows.layer):
                mtp.free(step.rows.pages)

    def prepare_pull(self, request: PullPagesRequest) -> PullPagesRequest:
        """Returns the request to make of the source, which asks for the MTP head's KV too if that is due.

        The source may have none, so what those pages hold of it here is forgotten.
        """
        if not (self.mtp and self._last_layer in request.layers):
            return request
        self.mtp.free(request.pages)
        return request.model_copy(update={"mtp": True})

    def read(self, request: PullPagesRequest) -> Iterator[Pages]:
        """Yields the requested pages or slots of each layer, for `write` on another shard."""
        window_pages = request.window_pages if self._has_window_pages else request.pages
        wanted = {self._full: request.pages, self._windowed: window_pages, self._state: request.state_slots}
        pools = {layer: self._pool_of.get(layer) for layer in request.layers}
        if request.mtp and (mtp := self.mtp):
            wanted[mtp] = request.pages
            pools |= dict.fromkeys(mtp.layers, mtp)
        for layer, pool in pools.items():
            if pool and (entries := wanted[pool]):
                count = max(1, _COPY_BYTES // pool.caches[layer].tensor[0].nbytes)
                for start in range(0, len(entries), count):
                    yield pool.read(layer, entries[start : start + count])

    def write(self, copy: Pages) -> None:
        """Stores what `read` yielded on another shard, under the same numbers."""
        (self.mtp if self.mtp and copy.layer in self.mtp.layers else self._pool_of[copy.layer]).write(copy)

    def read_rows(self, layer: int, entries: Sequence[int], tokens: int) -> bytes:
        """Returns this rank's part of a piece of a saved conversation, from those pages or that slot."""
        with self._pool_of[layer].resize_lock:
            return self._pool_of[layer].read_rows(layer, entries, tokens)

    def write_rows(self, rows: KvRows, rank: int) -> None:
        """Stores the part of a piece of a saved conversation that belongs to `rank`."""
        self._pool_of[rows.layer].write_rows(rows, rank)

    def _uses_full_pages(self, layer: int) -> bool:
        return self._pool_of.get(layer) is self._full
