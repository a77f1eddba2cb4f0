"""The disk cache of tensors and headers, which shards may share. docs/architecture.md has its layout.

Only the checksums are trusted. A crash, a lost write or a lock that fails can thus cost a fetch, but cannot
change the output.
"""

import contextlib
import errno
import json
import logging
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from layerline.errors import LayerlineError
from layerline.models.ggml_types import TensorType
from layerline.models.gguf_header import Header, TensorInfo
from layerline.protocol.model_location import ModelLocation
from layerline.quantity import parse_bytes
from layerline.sources.disk.cache_folder import cache_root
from layerline_shard.weights.disk_cache.block_checksums import (
    CHECKSUM_BYTES,
    CacheEntry,
    DamagedError,
    Flusher,
    checksum,
    folder_of,
    names_table,
    read_blocks,
)
from layerline_shard.weights.disk_cache.eviction import DISK_FULL, HEADER, Evictor, written_bytes
from layerline_shard.weights.disk_cache.file_locks import OpenFile, locked, opened
from layerline_shard.weights.disk_cache.leases import Files, Leases
from layerline_shard.weights.disk_cache.partial_file import PartialFile, partial_path

log = logging.getLogger(__name__)
CACHE_UNAVAILABLE = "CacheUnavailable"
CACHE_FAILURES = (DISK_FULL, CACHE_UNAVAILABLE)
_LAYOUT_VERSION = "v1"
Check = Callable[[], None]


def open_cache(
    folder: Path | None = None, size: str | None = None, keep_free_percent: int = 0, *, enabled: bool = True
) -> "DiskCache | None":
    """Returns the cache that the shard's flags describe, or None if it is disabled.

    It does not touch the disk, so that a bad disk shows as a condition and not as a crash loop.
    """
    limit = None if size is None else parse_bytes(size)
    return DiskCache(folder or cache_root(), limit, keep_free_percent) if enabled else None


class DiskCache:
    """Stores, checks and evicts tensors and GGUF headers in one folder.

    Methods that write raise a `LayerlineError` with one of `CACHE_FAILURES` if the disk is full or unusable.
    Their `check` is called while they wait, and raises to cancel.
    """

    def __init__(self, folder: Path, limit: int | None = None, keep_free_percent: int = 0) -> None:
        self._folder = folder
        self._root = folder / _LAYOUT_VERSION / "tensors"
        self._models = self._root / "models"
        self._evictor = Evictor(self._models, limit, keep_free_percent)
        self._leases = Leases(self._root / "leases")
        self._flusher = Flusher()
        self._open_tables = weakref.WeakSet[OpenFile]()

    def close(self) -> None:
        self._leases.close()

    def hold(self, entries: Iterable[CacheEntry], check: Check) -> None:
        """Makes room for `entries`, and protects them from eviction until `keep_only` leaves them out."""
        files = _files(entries)
        if not self._leases.holds(files):
            with self._room_for(files, check):
                self._leases.add(files, staged=False)

    def hold_tables(self, entries: Collection[CacheEntry], check: Check) -> None:
        """Is `hold` for tables. If need be, they displace all but the other tables that are loaded.

        It makes room even for one that it holds already, since others may have filled the disk since.
        """
        files = _files(entries)
        try:
            with self._room_for(files, check):
                self._leases.add(files, staged=False)
        except LayerlineError as error:
            if error.reason != DISK_FULL:
                raise
            self._leases.hold_only(names_table)
            with self._room_for(files, check, displacing=True):
                self._leases.add(files, staged=False)

    def open_table(self, entry: CacheEntry) -> OpenFile:
        """Opens a finished table's file, for reading and for mending."""
        with self.writing(entry.file_size):
            file = os.open(self._models / entry.name, os.O_RDWR | os.O_NOFOLLOW)
        with contextlib.suppress(OSError):
            os.utime(file)
        self._open_tables.add(table := OpenFile(file))
        return table

    def room_for_tables(self) -> tuple[Path, int, int]:
        """Returns a folder on the cache's disk, the bytes of tables that it could hold, and those in use."""
        self._models.mkdir(parents=True, exist_ok=True)
        infos = (os.fstat(table.descriptor) for table in [*self._open_tables])
        in_use = {info.st_ino: info for info in infos}.values()
        room = self._evictor.room_for_tables(sum(info.st_size for info in in_use if not info.st_nlink))
        return self._models, room, sum(info.st_size for info in in_use)

    def keep_only(self, loaded: Iterable[tuple[ModelLocation, Iterable[TensorInfo]]]) -> None:
        """Stops protecting every tensor that is not `loaded`. Those stay on disk until room is needed."""
        # A loaded tensor may be a slice, and then it protects the stored tensor that it starts in.
        by_folder: dict[str, list[TensorInfo]] = {}
        for location, tensors in loaded:
            by_folder.setdefault(folder_of(location), []).extend(tensors)

        def is_loaded(name: str) -> bool:
            entry = CacheEntry.named(name)
            own = by_folder.get(entry.folder, ())
            if entry.is_table:  # Another degree of tensor parallelism has other files of the same rows.
                return any((tensor.offset, tensor.size) == (entry.offset, entry.size) for tensor in own)
            return any(0 <= tensor.offset - entry.offset < entry.size for tensor in own)

        self._leases.hold_only(is_loaded)

    @contextmanager
    def prefetching(
        self, location: ModelLocation, entries: Iterable[CacheEntry], check: Check
    ) -> Iterator[None]:
        """Makes room for `entries` and protects them for a while, in place of any other prefetched model."""
        files, complete = _files(entries), False
        self._leases.keep_prefetched_only(tuple(folder_of(one) for one in (location, location.draft) if one))
        with self._room_for(files, check):
            self._leases.add(files, staged=True)
        try:
            yield
            complete = True
        finally:
            self._leases.end_prefetch(files, complete=complete)

    def room_for_mapping(self, size: int, check: Check) -> Path:
        """Frees `size` bytes of disk, and returns the folder for the file behind a memory-mapped matrix.

        That file shares the disk, but does not count against the cache's size limit.
        """
        self._free_disk(size, check)
        return self._root / "mapped"

    def read(self, entry: CacheEntry, start: int, stop: int) -> Iterator[memoryview]:
        """Yields bytes `start` to `stop` of a tensor.

        It ends early if the entry is absent or damaged, and removes a damaged one. A table stays, because
        its reader mends single blocks.
        """
        path = self._models / entry.name
        try:
            with opened(path, os.O_RDONLY) as file:
                with contextlib.suppress(OSError):
                    os.utime(file)
                yield from read_blocks(file, entry, start, stop)
        except (FileNotFoundError, NotADirectoryError):
            return
        except (DamagedError, OSError) as error:
            if entry.is_table:
                return
            log.warning("%s will be fetched again: %s", path, error)
            with contextlib.suppress(OSError):
                path.unlink()

    def has(self, entry: CacheEntry) -> bool:
        """Tells whether a tensor's file is finished, without checking it."""
        return os.path.exists(self._models / entry.name)  # noqa: PTH110 (A folder may be unreadable.)

    def claim(self, entry: CacheEntry, check: Check, promised: int = 0) -> PartialFile | None:
        """Returns the locked file to write a tensor to, or None if another writer has it or has finished it.

        The caller has yet to write `promised` bytes to the files that it claimed before.
        """
        path = self._models / entry.name
        with self.writing(entry.file_size):
            # Others may have filled the disk since room was made.
            self._free_disk(promised + entry.file_size - _written(partial_path(path)), check)
            path.parent.mkdir(exist_ok=True)
            file = PartialFile(path, entry, self._flusher)
            return file if file.lock() else None

    def wait_for_writer(self, entry: CacheEntry, check: Check, on_found: Callable[[int], None]) -> bool:
        """Waits until a tensor's writer has ended or stalled, and returns whether the tensor is finished.

        `on_found` is told how many bytes are written.
        """
        path = self._models / entry.name
        partial = partial_path(path)

        def wait() -> None:
            check()
            on_found(min(entry.size, _written(partial)))

        with self.writing(entry.file_size):
            if not path.exists() and path.parent.exists():
                with locked(partial, wait):
                    if path.exists():
                        partial.unlink(missing_ok=True)
            return path.exists()

    def header(self, location: ModelLocation) -> Header | None:
        """Returns the model's cached GGUF header, or None if it is absent or damaged."""
        name = f"{folder_of(location)}/{HEADER}"
        try:
            sealed = (self._models / name).read_bytes()
        except OSError:
            return None
        data = sealed[:-CHECKSUM_BYTES]
        if sealed[-CHECKSUM_BYTES:] != checksum(data, name):
            return None
        metadata, table = json.loads(data)
        tensors = (TensorInfo(n, tuple(shape), TensorType(t), at) for n, shape, t, at in table)
        return Header(metadata, {tensor.name: tensor for tensor in tensors})

    def store_header(self, location: ModelLocation, header: Header, check: Check) -> None:
        """Caches the model's header. Hold or prefetch one of its tensors first, which protects it too."""
        name = f"{folder_of(location)}/{HEADER}"
        table = [(t.name, t.shape, t.type, t.offset) for t in header.tensors.values()]
        data = json.dumps([header.metadata, table]).encode()
        path = self._models / name
        with self._room_for({name: len(data) + CHECKSUM_BYTES}, check):
            path.parent.mkdir(exist_ok=True)
            partial = partial_path(path)
            partial.write_bytes(data + checksum(data, name))
            partial.replace(path)

    def _free_disk(self, size: int, check: Check) -> None:
        with self.writing(size):
            self._models.mkdir(parents=True, exist_ok=True)
            if self._evictor.disk_room() < size:
                with locked(self._root / "lock", check):
                    self._evictor.free_disk(size, self._leases.all_files())

    @contextmanager
    def _room_for(self, files: Files, check: Check, *, displacing: bool = False) -> Iterator[None]:
        """Makes room for `files`, and holds the cache's lock so that nobody takes it inside the block.

        It spares the files that leases protect, or if `displacing`, only the tables that are loaded.
        """
        with self.writing(sum(files.values())):
            self._models.mkdir(parents=True, exist_ok=True)
            with locked(self._root / "lock", check):
                self._evictor.make_room(files, self._leases.all_files(only_loaded_tables=displacing))
                yield

    @contextmanager
    def writing(self, needed: int) -> Iterator[None]:
        """Turns an `OSError` into one of `CACHE_FAILURES`, with a message for the user."""
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise self._evictor.disk_full_error(needed, 0) from None
            raise LayerlineError(
                CACHE_UNAVAILABLE,
                f"a shard, as user {os.getuid()}, cannot write its cache in {self._folder}: {error.strerror}",
            ) from None


def _written(partial: Path) -> int:
    try:
        return written_bytes(partial.stat())
    except (FileNotFoundError, NotADirectoryError):
        return 0


def _files(entries: Iterable[CacheEntry]) -> Files:
    return {entry.name: entry.file_size for entry in entries}
