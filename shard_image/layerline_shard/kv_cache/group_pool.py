"""What the pools of all cache groups have in common: entries, whose numbers are the same in each cache."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from layerline.models.cache_spec import CacheId
from layerline.protocol.proto.layerline_pb2 import KvRows, Pages
from layerline_shard.backends.device_copies import on_side_stream, to_device, to_host, wait_for
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.state_layout import StateCache

CacheT = TypeVar("CacheT", LayerCache, StateCache)
_MOVE_BYTES = 4 << 20  # A cache that grows on a CPU has at most about so much in both places.


class GroupPool(ABC, Generic[CacheT]):
    """The memory of one cache group's loaded caches, and a record of what is written in each entry.

    An entry is a page or a slot, and its record is zero while it is empty. `allocators` has a function for
    each of the group's caches, which makes one of so many entries. Each cache has its own memory, so that
    it can be added and dropped alone.
    """

    def __init__(
        self,
        allocators: Mapping[CacheId, Callable[[int], CacheT]],
        record: np.dtype[Any],
        device: torch.device,
    ) -> None:
        self.caches: dict[CacheId, CacheT] = {}
        # Whoever reads beside the steps holds it, since a cache that is being resized has lost some entries.
        self.resize_lock = threading.Lock()
        self._allocators: Mapping[CacheId, Callable[[int], CacheT]] = allocators
        self._ids = sorted(allocators)
        self._layers = [cache.layer for cache in self._ids]
        self._device = device
        self._records = np.zeros((len(allocators), 0), record)  # by cache and entry
        self._losses = [0] * len(allocators)  # how often an entry of each cache may have lost what it held

    @property
    def size(self) -> int:
        return int(self._records.shape[1])

    def num_losses(self, layers: range) -> int:
        """Returns a number that grows whenever an entry may have lost what it held for one of `layers`."""
        return sum(self._losses[self._rows_of(layers)])

    def add(self, cache: CacheId) -> None:
        if cache not in self.caches:
            self.caches[cache] = self._allocators[cache](self.size)

    def drop(self, cache: CacheId) -> None:
        self.caches.pop(cache, None)
        self._set_records(cache, slice(None), 0)

    def set_size(self, size: int) -> None:
        """Sets the number of entries, which each cache takes on when `resize_cache` is called for it."""
        if size != self.size:
            records = np.zeros((len(self._ids), size), self._records.dtype)
            records[:, : self.size] = self._records[:, :size]
            if size < self.size:
                self._losses = [count + 1 for count in self._losses]
            self._records = records

    def resize_cache(self, cache: CacheId) -> None:
        """Brings one cache's memory to the pool's size, keeping its written entries."""
        length = len(self.caches[cache].tensor)
        if length > self.size and self._device.type == "cpu":
            self.caches[cache].free_pages(range(self.size, length))
        elif length != self.size:
            with self.resize_lock:
                self._reallocate(cache)

    def free(self, entries: Sequence[int]) -> None:
        """Marks `entries` as empty in every cache. On a CPU, their memory returns to the system."""
        known = sorted(entry for entry in entries if entry < self.size)
        self._records[:, known] = 0
        self._losses = [count + 1 for count in self._losses]
        for run in _runs(known):
            for cache in self.caches.values():
                cache.free_pages(run)

    def copy(self, layers: range, targets: Mapping[int, int]) -> None:
        """Copies entries within the pool. `targets` maps each source to its destination."""
        for cache in (cache for cache in self._ids if cache.layer in layers):
            held, records = self.caches[cache].tensor, self._records_of(cache)
            self._losses[bisect_left(self._ids, cache)] += 1
            # Copy one at a time, because memory is short whenever the pool is being compacted.
            for source, target in targets.items():
                held[target], records[target] = held[source], records[source]

    def read(self, cache: CacheId, entries: Sequence[int]) -> Pages:
        """Returns whole entries of one cache, for `write` on another shard."""
        indices = list(entries)
        with self.resize_lock, self._beside_steps():
            data = to_host(self.caches[cache].tensor[indices]).tobytes()
        filled = self._records_of(cache)[indices].tobytes()
        return Pages(layer=cache.layer, cache=cache.number, pages=indices, filled=filled, data=data)

    def write(self, copy: Pages) -> None:
        """Stores entries that `read` returned on another shard, under the same numbers."""
        cache, indices = CacheId(copy.layer, copy.cache), list(copy.pages)
        held = self.caches[cache].tensor
        data = np.frombuffer(bytearray(copy.data), np.uint8).reshape(len(indices), *held.shape[1:])
        self._set_records(cache, indices, np.frombuffer(copy.filled, self._records.dtype))
        with self._beside_steps():
            held[indices] = to_device(data, self._device)

    @abstractmethod
    def read_rows(self, cache: CacheId, entries: Sequence[int], positions: range) -> bytes:
        """Returns what `entries` hold of those positions, in the layout of a saved conversation.

        The rest of an entry is left out, because it may hold what another request wrote.
        """

    @abstractmethod
    def write_rows(self, rows: KvRows, rank: int) -> None:
        """Stores a piece of a saved conversation. Of the data for all ranks, it keeps that of `rank`."""

    def _reallocate(self, cache: CacheId) -> None:
        """Moves a cache's written entries to memory of the pool's size. A plan has no room for both."""
        count = max(1, _MOVE_BYTES // self.caches[cache].tensor.stride(0))
        written = _runs(np.flatnonzero(self._records_of(cache)).tolist())
        runs = [run[start : start + count] for run in written for start in range(0, len(run), count)]
        kept = [self.caches[cache].tensor[run.start : run.stop] for run in runs]
        try:
            new = self._allocators[cache](self.size)
        except torch.OutOfMemoryError:  # On a GPU, the entries then go through host memory.
            kept = [entries.to("cpu", copy=True) for entries in kept]
            del self.caches[cache]
            new = self._allocators[cache](self.size)
        for run, entries in zip(runs, kept, strict=True):
            new.tensor[run.start : run.stop] = entries
            if old := self.caches.get(cache):
                old.free_pages(run)
        self.caches[cache] = new
        wait_for(self._device)  # A reader beside the steps would not wait for these copies.

    def _beside_steps(self) -> AbstractContextManager[None]:
        """Runs a block's copies at once, where waiting for the queued steps would cost each of them a step.

        The coordinator relies only on what steps have written whose results it has, and those have run.
        """
        return on_side_stream(self._device, after_steps=False)

    def _records_of(self, cache: CacheId) -> NDArray[Any]:
        return np.asarray(self._records[bisect_left(self._ids, cache)])

    def _set_records(self, cache: CacheId, entries: list[int] | slice, records: Any) -> None:
        self._records_of(cache)[entries] = records
        self._losses[bisect_left(self._ids, cache)] += 1

    def _records_in(self, layers: range) -> NDArray[Any]:
        """Returns a view of the records, with a row for each cache that `layers` have in this group."""
        return self._records[self._rows_of(layers)]

    def _rows_of(self, layers: range) -> slice:
        return slice(bisect_left(self._layers, layers.start), bisect_left(self._layers, layers.stop))


def _runs(ascending: Sequence[int]) -> list[range]:
    """Groups ascending numbers into ranges of consecutive ones."""
    runs: list[range] = []
    for number in ascending:
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
