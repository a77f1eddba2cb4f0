"""Holds the caches of one model's layers on this shard, in a pool for each cache group."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from layerline.models.cache_spec import CacheGroup, CacheId, CacheSpec
from layerline.models.features import KvShape
from layerline.protocol.model_location import ModelOptions
from layerline.protocol.proto.layerline_pb2 import KvRows, Pages, Step
from layerline.protocol.shard_requests import PullPagesRequest, ReadRowsRequest
from layerline_shard.backends.batch import Batch
from layerline_shard.backends.device_copies import Moment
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

    `specs` has the caches that each of the model's layers owns.
    """

    def __init__(
        self, specs: Sequence[Sequence[CacheSpec]], options: ModelOptions, device: torch.device
    ) -> None:
        owned = {
            CacheId(layer, number): spec for layer, own in enumerate(specs) for number, spec in enumerate(own)
        }

        def paged(group: CacheGroup) -> PagedPool:
            allocators = {
                cache: partial(LayerCache, spec.shape, options, device=device, group=group)
                for cache, spec in owned.items()
                if spec.group is group and isinstance(spec.shape, KvShape)
            }
            return PagedPool(allocators, device)

        recurrent = {
            cache: partial(StateCache, spec.shape, options, device=device)
            for cache, spec in owned.items()
            if not isinstance(spec.shape, KvShape)
        }
        self._full, self._windowed = paged(CacheGroup.FULL), paged(CacheGroup.WINDOW)
        self._state = StatePool(recurrent, device)
        pools: tuple[PagedPool | StatePool, ...] = self._full, self._windowed, self._state
        self._pool_of = {cache: pools[spec.group] for cache, spec in owned.items()}
        self._device = device
        self._counts = list(map(len, specs))
        self._window = max((spec.window for spec in owned.values()), default=0)
        self._has_window_pages = False  # Otherwise windowed layers use the full group's numbers.
        self._last_layer = len(specs) - 1
        self.mtp: MtpPool | None = None  # If there is one, it goes wherever the last layer's cache does.

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The last arguments of `set_sizes`."""
        return self._full.size, self._windowed.size if self._has_window_pages else 0, self._state.size

    def __getitem__(self, layer: int) -> tuple[LayerCache | StateCache, ...]:
        """Returns the caches that a loaded layer owns."""
        return tuple(self._pool_of[cache].caches[cache] for cache in self._owned_by(layer))

    def add(self, layer: int) -> None:
        for cache in self._owned_by(layer):
            self._pool_of[cache].add(cache)

    def drop(self, layer: int) -> None:
        for cache in self._owned_by(layer):
            self._pool_of[cache].drop(cache)

    def set_sizes(self, pages: int, window_pages: int = 0, state_slots: int = 0) -> None:
        """Sets the pools' sizes, as in `Sizing`. Each cache takes on its own when `resize_cache` is called.

        Until then, steps may use only the pages and slots that exist in both sizes.
        """
        self._full.set_size(pages)
        self._windowed.set_size(window_pages or pages)
        self._state.set_size(state_slots)
        self._has_window_pages = bool(window_pages)

    def caches_to_resize(self) -> list[CacheId]:
        """Returns the caches that do not have their pool's size yet.

        Those that shrink come first, since a plan may give their memory to another group's pool.
        """
        growth = {
            cache: pool.size - len(held.tensor)
            for pool in (self._full, self._windowed, self._state)
            for cache, held in pool.caches.items()
        }
        return sorted(filter(growth.get, growth), key=growth.__getitem__)

    def resize_cache(self, cache: CacheId) -> None:
        """Brings a cache's memory to its pool's size, keeping what is written."""
        self._pool_of[cache].resize_cache(cache)

    def num_losses(self, layers: range) -> int:
        """Returns a number that grows whenever a page may have lost positions in one of `layers`."""
        return self._full.num_losses(layers) + self._windowed.num_losses(layers)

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
            if step.HasField("rows") and self._pool_of.get(_cache_of(step.rows)) is self._full:
                mtp.free(step.rows.pages)

    def prepare_pull(self, request: PullPagesRequest) -> PullPagesRequest:
        """Returns the request to make of the source, which asks for the MTP head's KV too if that is due.

        The source may have none, so what those pages hold of it here is forgotten.
        """
        Moment(self._device).wait()  # `write` does not wait for queued steps, which may still use the pages.
        if not (self.mtp and self._last_layer in request.layers):
            return request
        self.mtp.free(request.pages)
        return request.model_copy(update={"mtp": True})

    def read(self, request: PullPagesRequest) -> Iterator[Pages]:
        """Yields the requested pages or slots of each cache, for `write` on another shard."""
        Moment(self._device).wait()  # The MTP head's KV is written only after a step's result is ready.
        window_pages = request.window_pages if self._has_window_pages else request.pages
        wanted = {self._full: request.pages, self._windowed: window_pages, self._state: request.state_slots}
        pools = {cache: self._pool_of[cache] for layer in request.layers for cache in self._owned_by(layer)}
        if request.mtp and (mtp := self.mtp):
            wanted[mtp] = request.pages
            pools |= dict.fromkeys(mtp.caches, mtp)
        for cache, pool in pools.items():
            if entries := wanted[pool]:
                count = max(1, _COPY_BYTES // pool.caches[cache].tensor[0].nbytes)
                for start in range(0, len(entries), count):
                    yield pool.read(cache, entries[start : start + count])

    def write(self, copy: Pages) -> None:
        """Stores what `read` yielded on another shard, under the same numbers."""
        pool = self.mtp if self.mtp and copy.layer in self.mtp.layers else self._pool_of[_cache_of(copy)]
        pool.write(copy)

    def read_rows(self, request: ReadRowsRequest) -> bytes:
        """Returns this rank's part of a piece of a saved conversation, from some pages or a slot."""
        cache, positions = _cache_of(request), range(request.position, request.position + request.tokens)
        with self._pool_of[cache].resize_lock:
            return self._pool_of[cache].read_rows(cache, request.pages, positions)

    def write_rows(self, rows: KvRows, rank: int) -> None:
        """Stores the part of a piece of a saved conversation that belongs to `rank`."""
        self._pool_of[_cache_of(rows)].write_rows(rows, rank)

    def _owned_by(self, layer: int) -> list[CacheId]:
        return [CacheId(layer, number) for number in range(self._counts[layer])]


def _cache_of(message: KvRows | Pages | ReadRowsRequest) -> CacheId:
    return CacheId(message.layer, message.cache)
