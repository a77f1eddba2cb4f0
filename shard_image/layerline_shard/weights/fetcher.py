"""Gives a load its tensors' rows, from the disk cache, or else a neighbour, or else the source."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property, partial
from itertools import chain, groupby
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerline.errors import LayerlineError, Problem
from layerline.models.gguf_header import Header, TensorInfo
from layerline.models.layout import Architecture
from layerline.models.ngram_embedding import DiskTable
from layerline.models.registry import read_architecture
from layerline.models.tensor_types import loaded_bytes
from layerline.planner.memory_model import GPU_READ_AHEAD_BYTES, READ_AHEAD_BYTES
from layerline.protocol.model_location import ModelLocation
from layerline.sources.disk.cache_folder import cache_folder
from layerline.sources.http_client.connection_pool import CONNECTIONS
from layerline.sources.model_reader import ModelReader, read_model_header
from layerline_shard.backends.interface import Backend, FileRows
from layerline_shard.backends.quantization.dequantize import dequantize
from layerline_shard.backends.weight_allocator import Arena, WeightAllocator
from layerline_shard.interruptible import interruptible
from layerline_shard.weights.byte_streams import whole_rows
from layerline_shard.weights.cache_filler import CacheFiller
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import CACHE_FAILURES, DiskCache
from layerline_shard.weights.fetch_stats import OnBytes
from layerline_shard.weights.interleaved_rows import InterleavedRows
from layerline_shard.weights.read_ahead import Allowance, ReadAhead
from layerline_shard.weights.remote_tensors import RemoteTensors, Write
from layerline_shard.weights.spans import Span, total_size, without
from layerline_shard.weights.table_room import TemporaryTable
from layerline_shard.weights.table_rows import CachedTable, TableRows, table_in_place
from layerline_shard.weights.unfinished_load import UnfinishedLoad

log = logging.getLogger(__name__)
_MAX_KEPT_FOR_GPU_BYTES = 512 << 20  # of a whole tensor, about half of which stays on the host
# A prefetch runs beside a model that may take all the planned memory, and each connection needs some.
_PREFETCH_CONNECTIONS = CONNECTIONS // 2


class WeightFetcher:
    """Fetches one model's tensors for one load or one prefetch, which uses it from one thread and closes it.

    A requested tensor may be a slice of a stored one. `check` is called often, and may raise to cancel the
    work. `unfinished` carries what a load has got over to its next attempt. A table outlives the load, and
    is mended from `latest_location`, since a source's address changes with its pod.
    """

    def __init__(
        self,
        location: ModelLocation,
        backend: Backend[Any],
        check: Callable[[], None] = lambda: None,
        on_bytes: OnBytes = lambda *_: None,
        cache: DiskCache | None = None,
        neighbours: Sequence[str] = (),
        unfinished: UnfinishedLoad | None = None,
        latest_location: Callable[[], ModelLocation] | None = None,
    ) -> None:
        self._location = location
        self._backend = backend
        self._check = check
        self._on_bytes = on_bytes
        self._cache = cache
        self._neighbours = neighbours
        self._unfinished = unfinished
        self._latest_location = latest_location or (lambda: location)
        self._arena = Arena()
        self._interleaved = InterleavedRows()
        self._closing = ExitStack()
        self._header_is_stored = False
        self.cache_problem: Problem | None = None  # the first reason that a tensor could not be cached
        self._reserved: list[TensorInfo] = []  # Their fetch starts with the next read.
        self._uncached: set[TensorInfo] = set()  # The cache has no room for these.
        self._cache_has_failed = False
        if unfinished:
            unfinished.start_attempt()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Ends every transfer, without waiting for it."""
        self._closing.close()

    def architecture(self) -> Architecture:
        return read_architecture(self._header)

    def rows(self, info: TensorInfo) -> Iterator[NDArray[np.uint8]]:
        """Yields the tensor's raw rows, a few at a time. Each array is valid only until the next."""
        return whole_rows(self._pieces([info]), info.row_bytes)

    def joined_rows(
        self, parts: Iterable[TensorInfo], among: TensorInfo | None = None
    ) -> Iterator[NDArray[np.uint8]]:
        """Yields the rows of several tensors, which may alternate with other rows in the tensor `among`."""
        if among and self._may_keep_rows_of(among):
            return self._interleaved.rows(self.rows(among), among, parts)
        alike = groupby(parts, lambda part: part.row_bytes)
        return chain.from_iterable(whole_rows(self._pieces(list(run)), width) for width, run in alike)

    def load_matrix(self, info: TensorInfo, rows: FileRows) -> Any:
        """Loads `rows` into the backend, in the kind of memory that the model's options ask for."""
        return self.load_matrix_into(self._backend, info, rows)

    def load_matrix_into(self, backend: Backend[Any], info: TensorInfo, rows: FileRows) -> Any:
        """Does what `load_matrix` does, but for another backend, such as the CPU's beside a GPU."""

        def load() -> Any:
            return backend.load_matrix(info, rows, self._allocator(info, backend.device))

        return self._unfinished.load_once(("matrix", info), load) if self._unfinished else load()

    def vector(self, info: TensorInfo) -> Tensor:
        """Returns a tensor of one row as float32, on the backend's device."""

        def load() -> Tensor:
            (row,) = map(np.copy, self.rows(info))
            return dequantize(torch.from_numpy(row), info.type)[0].to(self._backend.device)

        # The caller gets a copy, since it may change the values in place.
        return self._unfinished.load_once(("vector", info), load).clone() if self._unfinished else load()

    def reserve(self, tensors: Iterable[TensorInfo]) -> None:
        """Says which tensors the load will hold in memory, layer after layer, so that they are fetched ahead.

        It makes room for them in the disk cache. If there is none, `cache_problem` says why, and the load
        caches what fits.
        """
        stored = list(dict.fromkeys(map(self._stored_tensor, tensors)))
        for _, layer in groupby(stored, _layer_of):
            self._reserved += sorted(layer, key=lambda tensor: tensor.offset)
        self._hold(stored)

    def reserve_tables(self, tables: Sequence[DiskTable]) -> None:
        """Makes room for the tables that the load will keep on disk, or raises. Call it before `reserve`."""
        if self._cache and tables:
            self._cache.hold_tables(list(map(self._entry, tables)), self._check)

    def disk_table(self, table: DiskTable) -> TableRows:
        """Opens a table in place, or else fetches it to the disk cache, or without one to a nameless file."""
        entry, fetch = self._entry(table), partial(_read_range, self._latest_location, table.offset)
        if in_place := table_in_place(self._location, table, fetch):
            self._on_bytes(table, table.size, "disk")
            return in_place
        if cache := self._cache:
            self.reserve_tables([table])
            filler = CacheFiller(cache, self._remote, self._on_bytes, CONNECTIONS)
            with closing(filler):
                filler.wait_for(table, self._check)
            return CachedTable(cache.open_table(entry), entry, table, fetch)
        kept = self._unfinished or UnfinishedLoad()
        temporary = kept.load_once(("table", table), lambda: TemporaryTable(entry))
        missing = without([Span.whole(table)], temporary.written)
        self._on_bytes(table, table.size - total_size(missing), "disk")
        self.stream(missing, temporary.writer(), temporary.written.append)
        return CachedTable(temporary, entry, table, fetch)

    def bytes_in_hand(self, tensors: Iterable[TensorInfo]) -> int:
        """Returns how many bytes of `tensors` an earlier attempt has left in memory."""
        if not (earlier := self._unfinished):
            return 0
        spans = [Span.whole(tensor) for tensor in tensors]
        return total_size(spans) - total_size(without(spans, [*earlier.loaded_spans, *earlier.buffers]))

    def prefetch(self, tensors: Iterable[TensorInfo], model: ModelLocation | None = None) -> None:
        """Puts sound copies of `tensors` and of the header in the disk cache, if there is a cache.

        For a draft model's tensors, `model` is the target model.
        """
        if not (cache := self._cache):
            return
        stored = sorted(set(map(self._stored_tensor, tensors)), key=lambda tensor: tensor.offset)
        with (
            cache.prefetching(model or self._location, map(self._entry, stored), self._check),
            closing(CacheFiller(cache, self._remote, self._on_bytes, _PREFETCH_CONNECTIONS)) as filler,
        ):
            self._store_header(cache)
            present = {tensor for tensor in stored if cache.has(self._entry(tensor))}
            present -= {tensor for tensor in present if isinstance(tensor, DiskTable)}  # Reads check those.
            filler.add(stored)
            for tensor in stored:
                pieces = self._from_disk(filler, Span.whole(tensor)) if tensor in present else ()
                if sum(map(len, pieces)) < tensor.size:
                    filler.wait_for(tensor, self._check)

    def stream(
        self, missing: Iterable[Span], write: Write, on_done: Callable[[Span], None] = lambda _: None
    ) -> None:
        """Passes spans of stored tensors to `write` as they arrive, bypassing the disk cache and all buffers.

        Many threads call `write` and `on_done` at once, even just after this has raised. A span's bytes are
        known to be the model's only once `on_done` is told of it.
        """
        self._remote.stream(missing, write, on_done, self._check)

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

    @cached_property
    def _remote(self) -> RemoteTensors:
        alignment = self._header.metadata.get("general.alignment", 32)
        remote = RemoteTensors(self._location, alignment, self._neighbours, self._on_bytes)
        return self._closing.enter_context(closing(remote))

    @cached_property
    def _filler(self) -> CacheFiller:
        assert self._cache
        filler = CacheFiller(self._cache, self._remote, self._on_bytes, CONNECTIONS)
        return self._closing.enter_context(closing(filler))

    @cached_property
    def _read_ahead(self) -> ReadAhead:
        options = self._location.options
        allowance = Allowance(READ_AHEAD_BYTES, 1 / options.tensor_parallel, is_lazy=not options.mlock)
        if self._backend.device.type != "cpu":
            allowance = Allowance(GPU_READ_AHEAD_BYTES)
        elif options.mmap:
            allowance = Allowance(READ_AHEAD_BYTES)  # The kernel can page out such weights, but no buffer.
        read_ahead = ReadAhead(self._remote, allowance, self._unfinished.buffers if self._unfinished else {})
        return self._closing.enter_context(closing(read_ahead))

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
        """Returns the tensor in the file that `info` is, or is a slice of. A table is stored by itself."""
        if isinstance(info, DiskTable):
            return info
        before = self._by_offset[bisect_right(self._by_offset, info.offset, key=lambda t: t.offset) - 1]
        return before if 0 <= info.offset - before.offset <= before.size - info.size else info

    def _span_of(self, info: TensorInfo) -> Span:
        stored = self._stored_tensor(info)
        return Span(stored, info.offset - stored.offset, info.offset - stored.offset + info.size)

    def _allocator(self, info: TensorInfo, device: torch.device) -> WeightAllocator:
        options = self._location.options
        if not options.mmap or device.type != "cpu":
            return WeightAllocator(
                lock=options.mlock, interleave=options.numa == "interleave", arena=self._arena
            )
        if not self._cache:
            return WeightAllocator(cache_folder("mapped"), options.mlock)
        return WeightAllocator(self._cache.room_for_mapping(loaded_bytes(info), self._check), options.mlock)

    def _entry(self, stored: TensorInfo) -> CacheEntry:
        return CacheEntry.of(self._location, stored)

    def _pieces(self, infos: Sequence[TensorInfo]) -> Iterator[memoryview]:
        """Yields the tensors' bytes from the cache, storing them first if need be, or else from memory."""
        self._start_reserved()
        spans = list(map(self._span_of, infos))
        if self._unfinished:
            self._unfinished.note_read(spans)
        for is_cached, run in groupby(
            spans, lambda span: bool(self._cache) and span.tensor not in self._uncached
        ):
            if is_cached:
                yield from chain.from_iterable(map(self._through_cache, run))
            else:
                yield from self._read_ahead.read(list(run), self._check)

    def _start_reserved(self) -> None:
        reserved, self._reserved = self._reserved, []
        if cache := self._cache:
            # If there was no room for all, each tensor takes what is left.
            cached = [tensor for tensor in reserved if not self._cache_has_failed and self._hold([tensor])]
            self._filler.add(cached)
            rest = set(reserved).difference(cached)
            reserved = [t for t in reserved if t in rest and not cache.has(self._entry(t))]
            self._uncached.update(reserved)
        self._plan_in_memory(reserved)

    def _plan_in_memory(self, tensors: Sequence[TensorInfo]) -> None:
        if tensors:
            loaded = self._unfinished.loaded_spans if self._unfinished else []
            layers = groupby(tensors, _layer_of)
            self._read_ahead.plan([without(map(Span.whole, layer), loaded) for _, layer in layers])

    def _through_cache(self, span: Span) -> Iterator[memoryview]:
        stored, start, stop = span
        for piece in self._from_disk(self._filler, span):
            start += len(piece)
            yield piece
        if self._hold([stored]) and start < stop and self._store(stored):
            for piece in self._from_disk(self._filler, Span(stored, start, stop)):
                start += len(piece)
                yield piece
        if start < stop:
            yield from self._read_ahead.read([Span(stored, start, stop)], self._check)

    def _from_disk(self, filler: CacheFiller, span: Span) -> Iterator[memoryview]:
        assert self._cache
        for piece in self._cache.read(self._entry(span.tensor), span.start, span.stop):
            self._check()
            filler.count_read(span.tensor, len(piece))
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

    def _hold(self, stored: Sequence[TensorInfo]) -> bool:
        """Makes room for tensors in the cache and protects them there. Returns whether that worked."""
        if (cache := self._cache) and stored:
            with self._tolerate_cache_failure():
                cache.hold(map(self._entry, stored), self._check)
                self._store_header(cache)
                return True
        return False

    def _store(self, stored: TensorInfo) -> bool:
        """Waits until a tensor is in the cache. Once the disk has failed, the load does without it."""
        if self._cache_has_failed:
            return False
        with self._tolerate_cache_failure():
            self._filler.wait_for(stored, self._check)
            return True
        self._filler.close()
        self._cache_has_failed = True
        self._reserved = self._filler.unfinished
        self._start_reserved()
        return False

    def _store_header(self, cache: DiskCache) -> None:
        if not self._header_is_stored:
            cache.store_header(self._location, self._header, self._check)
            self._header_is_stored = True


def _read_range(location: Callable[[], ModelLocation], offset: int, start: int, stop: int) -> bytes:
    return b"".join(ModelReader(location()).read(offset + start, stop - start))


def _layer_of(tensor: TensorInfo) -> str:
    """Returns a name that the tensors of one layer share. Any other tensor has its own."""
    kind, _, rest = tensor.name.partition(".")
    return rest.partition(".")[0] if kind == "blk" else tensor.name
