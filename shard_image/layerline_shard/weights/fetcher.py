"""Streams tensors through small buffers from the disk cache, or else a neighbour, or else the source."""

import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.errors import LayerlineError, Problem
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.layout import Architecture
from layerline.models.registry import read_architecture
from layerline.models.tensor_types import loaded_bytes
from layerline.protocol.model_location import ModelLocation
from layerline.sources.disk.cache_folder import cache_folder
from layerline.sources.model_reader import read_model_header, read_pieces
from layerline_shard.backends.interface import Backend
from layerline_shard.backends.quantization.dequantize import dequantize
from layerline_shard.backends.weight_allocator import Arena, WeightAllocator
from layerline_shard.interruptible import interruptible
from layerline_shard.weights.byte_streams import whole_rows
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import CACHE_FAILURES, DiskCache
from layerline_shard.weights.fetch_stats import Origin
from layerline_shard.weights.interleaved_rows import InterleavedRows
from layerline_shard.weights.neighbour_transfer import NeighbourReader

log = logging.getLogger(__name__)
_BUFFER_BYTES = 1 << 20
_MAX_KEPT_FOR_GPU_BYTES = 1 << 30  # of a whole tensor, about half of which stays on the host


class WeightFetcher:
    """Fetches one model's tensors for one load or one prefetch, in one thread.

    A requested tensor may be a slice of a stored one. `check` is called often, and may raise to cancel the
    work. `on_bytes` is told about each piece that arrives.
    """

    def __init__(
        self,
        location: ModelLocation,
        backend: Backend[Any],
        check: Callable[[], None] = lambda: None,
        on_bytes: Callable[[TensorInfo, int, Origin], None] = lambda *_: None,
        cache: DiskCache | None = None,
        neighbours: Sequence[str] = (),
    ) -> None:
        self._location = location
        self._backend = backend
        self._check = check
        self._on_bytes = on_bytes
        self._cache = cache
        self._neighbours = NeighbourReader(neighbours, check)
        self._arena = Arena()
        self._interleaved = InterleavedRows()
        self._buffer = np.empty(_BUFFER_BYTES, np.uint8).data  # reused, to avoid page faults
        self._header_is_stored = False
        self.cache_problem: Problem | None = None  # the first reason that a tensor could not be cached
        # These bytes were reported to `on_bytes` on their way to the disk, and must not be counted again when
        # they are read back.
        self._already_reported = Counter[TensorInfo]()

    def architecture(self) -> Architecture:
        return read_architecture(self._header)

    def rows(self, info: TensorInfo) -> Iterator[NDArray[np.uint8]]:
        """Yields the tensor's raw rows, a few at a time. Each array is valid only until the next."""
        return whole_rows(self._pieces(info), info.row_bytes)

    def joined_rows(
        self, parts: Iterable[TensorInfo], among: TensorInfo | None = None
    ) -> Iterator[NDArray[np.uint8]]:
        """Yields the rows of several tensors, which may alternate with other rows in the tensor `among`."""
        if among and self._may_keep_rows_of(among):
            return self._interleaved.rows(self.rows(among), among, parts)
        return chain.from_iterable(map(self.rows, parts))

    def load_matrix(self, info: TensorInfo, rows: Iterable[NDArray[np.uint8]]) -> Any:
        """Loads `rows` into the backend, in the kind of memory that the model's options ask for."""
        return self._backend.load_matrix(info, rows, self._allocator(info))

    def vector(self, info: TensorInfo) -> Tensor:
        """Returns a tensor of one row as float32, on the backend's device."""
        (row,) = map(np.copy, self.rows(info))
        return dequantize(torch.from_numpy(row), info.type)[0].to(self._backend.device)

    def reserve(self, tensors: Iterable[TensorInfo]) -> None:
        """Makes room in the disk cache for a load.

        If there is no room, `cache_problem` says why, and the load caches what fits.
        """
        if self._cache:
            with self._tolerate_cache_failure():
                self._hold(self._cache, map(self._stored_tensor, tensors))

    def prefetch(self, tensors: Iterable[TensorInfo], model: ModelLocation | None = None) -> None:
        """Puts sound copies of `tensors` and of the header in the disk cache, if there is a cache.

        For a draft model's tensors, `model` is the target model.
        """
        if not (cache := self._cache):
            return
        stored = dict.fromkeys(map(self._stored_tensor, tensors))
        with cache.prefetching(model or self._location, map(self._entry, stored), self._check):
            self._store_header(cache)
            for tensor in stored:
                if sum(map(len, self._from_disk(cache, tensor, 0, tensor.size))) < tensor.size:
                    self._store(cache, tensor)

    @cached_property
    def _header(self) -> Header:
        def read() -> Iterator[Header]:
            yield read_model_header(self._location, vocabulary=False)

        if self._cache and (header := self._cache.header(self._location)):
            self._header_is_stored = True
            return header
        (header,) = interruptible(read(), self._check)
        return header

    @cached_property
    def _by_offset(self) -> list[TensorInfo]:
        return sorted(self._header.tensors.values(), key=lambda tensor: (tensor.offset, tensor.size))

    def _may_keep_rows_of(self, tensor: TensorInfo) -> bool:
        """Tells whether to keep the rest of a tensor in memory while one matrix is read out of it.

        Without a disk cache, that spares a request for each expert. It costs a CPU nothing, if it is about
        to hold those rows as weights anyway.
        """
        options = self._location.options
        if self._cache or options.mmap or options.tensor_parallel > 1:
            return False
        return self._backend.device.type == "cpu" or tensor.size <= _MAX_KEPT_FOR_GPU_BYTES

    def _stored_tensor(self, info: TensorInfo) -> TensorInfo:
        """Returns the tensor in the file that `info` is, or is a slice of."""
        before = self._by_offset[bisect_right(self._by_offset, info.offset, key=lambda t: t.offset) - 1]
        return before if 0 <= info.offset - before.offset <= before.size - info.size else info

    def _allocator(self, info: TensorInfo) -> WeightAllocator:
        options = self._location.options
        if not options.mmap or self._backend.device.type != "cpu":
            return WeightAllocator(
                lock=options.mlock, interleave=options.numa == "interleave", arena=self._arena
            )
        if not self._cache:
            return WeightAllocator(cache_folder("mapped"), options.mlock)
        return WeightAllocator(self._cache.room_for_mapping(loaded_bytes(info), self._check), options.mlock)

    def _entry(self, stored: TensorInfo) -> CacheEntry:
        return CacheEntry.of(self._location, stored)

    def _pieces(self, info: TensorInfo) -> Iterator[memoryview]:
        """Yields the tensor's bytes from the cache, storing it first if need be, or else from the network."""
        stored = self._stored_tensor(info)
        start = info.offset - stored.offset
        stop = start + info.size
        if cache := self._cache:
            for piece in self._from_disk(cache, stored, start, stop):
                start += len(piece)
                yield piece
            with self._tolerate_cache_failure():
                self._hold(cache, [stored])
                if start < stop:
                    self._store(cache, stored)
                    for piece in self._from_disk(cache, stored, start, stop):
                        start += len(piece)
                        yield piece
        yield from self._fetch(stored, start, stop)

    def _from_disk(self, cache: DiskCache, stored: TensorInfo, start: int, stop: int) -> Iterator[memoryview]:
        for piece in cache.read(self._entry(stored), start, stop):
            self._check()
            reported = min(len(piece), self._already_reported[stored])
            self._already_reported[stored] -= reported
            if reported < len(piece):
                self._on_bytes(stored, len(piece) - reported, "disk")
            yield piece

    @contextmanager
    def _tolerate_cache_failure(self) -> Iterator[None]:
        """Records a cache failure in `cache_problem` and suppresses it, so that a bad disk fails no load."""
        try:
            yield
        except LayerlineError as error:
            if error.reason not in CACHE_FAILURES:
                raise
            if not self.cache_problem:
                log.warning("some tensors will not be cached: %s", error)
                self.cache_problem = error.problem

    def _hold(self, cache: DiskCache, stored: Iterable[TensorInfo]) -> None:
        if entries := list(map(self._entry, stored)):
            cache.hold(entries, self._check)
            self._store_header(cache)

    def _store(self, cache: DiskCache, stored: TensorInfo) -> None:
        """Fetches a whole tensor into the cache, and reports each of its bytes once."""
        reported = 0

        def on_found(count: int) -> None:
            nonlocal reported
            if count > reported:
                self._on_bytes(stored, count - reported, "disk")
                reported = count

        def fetch(start: int) -> Iterator[memoryview]:
            nonlocal reported
            for piece in self._fetch(stored, start, stored.size):
                reported += len(piece)
                yield piece

        cache.store(self._entry(stored), fetch, self._check, on_found)
        on_found(stored.size)
        self._already_reported[stored] = stored.size

    def _store_header(self, cache: DiskCache) -> None:
        if not self._header_is_stored:
            cache.store_header(self._location, self._header, self._check)
            self._header_is_stored = True

    def _fetch(self, stored: TensorInfo, start: int, stop: int) -> Iterator[memoryview]:
        """Yields a range of the tensor from the neighbours as far as they have it, and then the source."""
        if start < stop:
            for piece in self._neighbours.read(self._entry(stored), start, stop):
                self._on_bytes(stored, len(piece), "neighbour")
                start += len(piece)
                yield piece
        if start < stop:
            pieces = read_pieces(self._location, stored.offset + start, stop - start, self._buffer)
            for piece in interruptible(pieces, self._check):
                self._on_bytes(stored, len(piece), "source")
                yield piece
