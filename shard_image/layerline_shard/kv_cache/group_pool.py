"""What the pools of all cache groups have in common: entries, whose numbers are the same in each layer."""

import threading
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from layerline.protocol.proto.layerline_pb2 import KvRows, Pages
from layerline_shard.backends.device_copies import on_side_stream, to_device, to_host
from layerline_shard.backends.kv_layout import LayerCache
from layerline_shard.backends.state_layout import StateCache

CacheT = TypeVar("CacheT", LayerCache, StateCache)
_MOVE_BYTES = 4 << 20  # A layer that grows on a CPU has at most about so much in both places.


class GroupPool(ABC, Generic[CacheT]):
    """The memory of one cache group's loaded layers, and a record of what is written in each entry.

    An entry is a page or a slot, and its record is zero while it is empty. `allocators` has a function for
    each of the group's layers, which makes a cache of so many entries. Each layer has its own memory, so that
    it can be added and dropped alone.
    """

    def __init__(
        self, allocators: Mapping[int, Callable[[int], CacheT]], record: np.dtype[Any], device: torch.device
    ) -> None:
        self.caches: dict[int, CacheT] = {}
        # Whoever reads beside the steps holds it, since a layer that is being resized has lost some entries.
        self.resize_lock = threading.Lock()
        self._allocators: Mapping[int, Callable[[int], CacheT]] = allocators
        self._layers = sorted(allocators)
        self._device = device
        self._records = np.zeros((len(allocators), 0), record)  # by layer and entry

    @property
    def size(self) -> int:
        return int(self._records.shape[1])

    def add(self, layer: int) -> None:
        if layer not in self.caches:
            self.caches[layer] = self._allocators[layer](self.size)

    def drop(self, layer: int) -> None:
        self.caches.pop(layer, None)
        self._records_of(layer)[:] = 0

    def set_size(self, size: int) -> None:
        """Sets the number of entries, which each layer takes on when `resize_layer` is called for it."""
        if size != self.size:
            records = np.zeros((len(self._layers), size), self._records.dtype)
            records[:, : self.size] = self._records[:, :size]
            self._records = records

    def resize_layer(self, layer: int) -> None:
        """Brings one layer's memory to the pool's size, keeping its written entries."""
        length = len(self.caches[layer].tensor)
        if length > self.size and self._device.type == "cpu":
            self.caches[layer].free_pages(range(self.size, length))
        elif length != self.size:
            with self.resize_lock:
                self._reallocate(layer)

    def free(self, entries: Sequence[int]) -> None:
        """Marks `entries` as empty in every layer. On a CPU, their memory returns to the system."""
        known = sorted(entry for entry in entries if entry < self.size)
        self._records[:, known] = 0
        for run in _runs(known):
            for cache in self.caches.values():
                cache.free_pages(run)

    def copy(self, layers: range, targets: Mapping[int, int]) -> None:
        """Copies entries within the pool. `targets` maps each source to its destination."""
        for layer in filter(layers.__contains__, self._layers):
            held, records = self.caches[layer].tensor, self._records_of(layer)
            # Copy one at a time, because memory is short whenever the pool is being compacted.
            for source, target in targets.items():
                held[target], records[target] = held[source], records[source]

    def read(self, layer: int, entries: Sequence[int]) -> Pages:
        """Returns whole entries of one layer, for `write` on another shard."""
        indices = list(entries)
        with self.resize_lock, on_side_stream(self._device):
            data = to_host(self.caches[layer].tensor[indices]).tobytes()
        return Pages(layer=layer, pages=indices, filled=self._records_of(layer)[indices].tobytes(), data=data)

    def write(self, copy: Pages) -> None:
        """Stores entries that `read` returned on another shard, under the same numbers."""
        indices = list(copy.pages)
        held = self.caches[copy.layer].tensor
        data = np.frombuffer(bytearray(copy.data), np.uint8).reshape(len(indices), *held.shape[1:])
        self._records_of(copy.layer)[indices] = np.frombuffer(copy.filled, self._records.dtype)
        with on_side_stream(self._device):
            held[indices] = to_device(data, self._device)

    @abstractmethod
    def read_rows(self, layer: int, entries: Sequence[int], tokens: int) -> bytes:
        """Returns what `entries` hold of `tokens` tokens, in the layout of a saved conversation.

        The rest of an entry is left out, because it may hold what another request wrote.
        """

    @abstractmethod
    def write_rows(self, rows: KvRows, rank: int) -> None:
        """Stores a piece of a saved conversation. Of the data for all ranks, it keeps that of `rank`."""

    def _reallocate(self, layer: int) -> None:
        """Moves a layer's written entries to a cache of the pool's size. A plan has no room for both."""
        count = max(1, _MOVE_BYTES // self.caches[layer].tensor.stride(0))
        written = _runs(np.flatnonzero(self._records_of(layer)).tolist())
        runs = [run[start : start + count] for run in written for start in range(0, len(run), count)]
        kept = [self.caches[layer].tensor[run.start : run.stop] for run in runs]
        try:
            new = self._allocators[layer](self.size)
        except torch.OutOfMemoryError:  # On a GPU, the entries then go through host memory.
            kept = [entries.to("cpu", copy=True) for entries in kept]
            del self.caches[layer]
            new = self._allocators[layer](self.size)
        for run, entries in zip(runs, kept, strict=True):
            new.tensor[run.start : run.stop] = entries
            if old := self.caches.get(layer):
                old.free_pages(run)
        self.caches[layer] = new

    def _records_of(self, layer: int) -> NDArray[Any]:
        return self._records_in(range(layer, layer + 1)).reshape(self.size)

    def _records_in(self, layers: range) -> NDArray[Any]:
        """Returns a view of the records, with a row for each of `layers` that is in this group."""
        return self._records[bisect_left(self._layers, layers.start) : bisect_left(self._layers, layers.stop)]


def _runs(ascending: Sequence[int]) -> list[range]:
    """Groups ascending numbers into ranges of consecutive ones."""
    runs: list[range] = []
    for number in ascending:
        if runs and runs[-1].stop == number:
            runs[-1] = range(runs[-1].start, number + 1)
        else:
            runs.append(range(number, number + 1))
    return runs
