"""Reads a few rows at a time of a table that stays on disk."""

import errno
import logging
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from layerline.errors import LayerlineError
from layerline.models.ngram_embedding import SECTOR_BYTES, DiskTable
from layerline.protocol.model_location import ModelLocation
from layerline.sources.disk.local_file import OpenFile as LocalFile
from layerline_shard.weights.disk_cache.block_checksums import (
    BLOCK_BYTES,
    CHECKSUM_BYTES,
    CacheEntry,
    write_block,
)
from layerline_shard.weights.disk_cache.file_locks import OpenFile

log = logging.getLogger(__name__)
_MADV_POPULATE_READ = 22  # Linux has it since 5.14.
# A long step is read in parts of so many rows, which bounds its buffers and its page tables.
_ROWS_AT_ONCE = 1024
Fetch = Callable[[int, int], bytes]  # It returns a table's bytes from a start to a stop, from the source.


class TableRows(Protocol):
    """A table on the disk."""

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Returns these rows as the model's file has them."""


def read_mapped(file: int, ranges: Iterable[tuple[int, int]]) -> Iterator[bytes]:
    """Yields each start and size of a file. Bytes that the file lacks, or the disk cannot read, are left out.

    All the reads are under way before the first is waited for. The mapping lasts only for the call, because
    page tables take memory that the kernel cannot reclaim, about 200 MB for a table of 100 GB.
    """
    ranges = list(ranges)
    if not os.fstat(file).st_size:
        yield from [b""] * len(ranges)
        return
    with mmap.mmap(file, 0, prot=mmap.PROT_READ) as mapped:
        mapped.madvise(mmap.MADV_RANDOM)
        pages = [(start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE) for start, size in ranges]
        for first, size in pages:
            with suppress(ValueError, OSError):
                mapped.madvise(mmap.MADV_WILLNEED, first, size)
        for (start, size), own in zip(ranges, pages, strict=True):
            yield mapped[start : start + size] if _is_readable(mapped, *own) else b""


def _is_readable(mapped: mmap.mmap, first: int, size: int) -> bool:
    """Waits for some pages. Touching one that cannot be read would end the process."""
    if first >= len(mapped):
        return False
    try:
        if sys.platform == "linux":
            mapped.madvise(_MADV_POPULATE_READ, first, size)
    except OSError as error:
        return error.errno == errno.EINVAL  # An older kernel cannot tell.
    return True


class TableInPlace:
    """A table in the model's own `file`, from byte `start` on.

    That has no checksums. So once its stamp is no longer the given one, rows come from `fetch`, whose source
    hashes the file again and refuses one that has changed.
    """

    def __init__(self, file: LocalFile, stamp: str, start: int, table: DiskTable, fetch: Fetch) -> None:
        self._file, self._stamp, self._start, self._table, self._fetch = file, stamp, start, table, fetch
        self._has_warned = False

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        size, found = self._table.row_bytes, bytearray()
        wanted, places = np.unique(rows, return_inverse=True)
        starts = (wanted * size).tolist()
        for done in range(0, len(starts), _ROWS_AT_ONCE):
            ranges = [(self._start + start, size) for start in starts[done : done + _ROWS_AT_ONCE]]
            found += b"".join(read_mapped(self._file.file.fileno(), ranges))
        if len(found) < len(starts) * size or not self._file.is_untouched_since(self._stamp):
            if not self._has_warned:
                log.warning("%s has been touched, which slows every step until a restart", self._file.path)
                self._has_warned = True
            found = bytearray().join(self._fetch(start, start + size) for start in starts)
        return np.frombuffer(found, np.uint8).reshape(-1, size)[places]


def table_in_place(location: ModelLocation, table: DiskTable, fetch: Fetch) -> TableInPlace | None:
    """Opens a table where it lies, if the location names a GGUF on this machine that is as it says."""
    start = table.offset
    for part in location.parts:
        if start < part.size and part.local:
            with suppress(LayerlineError):
                file = LocalFile(Path(part.local.path))
                if file.read_stamp() == part.local.stamp and b"".join(file.read(0, 4)) == b"GGUF":
                    return TableInPlace(file, part.local.stamp, start, table, fetch)
        if (start := start - part.size) < 0:
            break
    return None


class CachedTable:
    """A table in a file of the disk cache's format.

    Every sector is checked each time that it is read. A damaged block is mended with `fetch`. The file
    stays readable even if it is deleted.
    """

    def __init__(self, file: OpenFile, entry: CacheEntry, table: DiskTable, fetch: Fetch) -> None:
        self._file, self._entry, self._table, self._fetch = file, entry, table, fetch

    def read(self, rows: NDArray[np.int64]) -> NDArray[np.uint8]:
        size = self._table.row_bytes
        wanted, places = np.unique(rows, return_inverse=True)
        found = bytearray()
        for done in range(0, len(wanted), _ROWS_AT_ONCE):
            starts = (wanted[done : done + _ROWS_AT_ONCE] * size).tolist()
            spanned = [range(at // SECTOR_BYTES, (at + size - 1) // SECTOR_BYTES + 1) for at in starts]
            sectors = self._sectors(sorted(set().union(*spanned)))
            for start, own in zip(starts, spanned, strict=True):
                found += b"".join(map(sectors.__getitem__, own))[start % SECTOR_BYTES :][:size]
        return np.frombuffer(found, np.uint8).reshape(-1, size)[places]

    def _sectors(self, numbers: list[int]) -> dict[int, bytes]:
        entry, stride = self._entry, SECTOR_BYTES + CHECKSUM_BYTES
        ranges = [(number * stride, min(stride, entry.file_size - number * stride)) for number in numbers]
        sectors, damaged = {}, dict[int, list[int]]()
        for number, stored in zip(numbers, read_mapped(self._file.descriptor, ranges), strict=True):
            sectors[number] = stored[:-CHECKSUM_BYTES]
            if stored[-CHECKSUM_BYTES:] != entry.sector_checksum(sectors[number], number):
                damaged.setdefault(number * SECTOR_BYTES // BLOCK_BYTES * BLOCK_BYTES, []).append(number)
        if damaged:
            log.warning("fetching %d damaged blocks of %s again", len(damaged), self._table.name)
        for start, own in damaged.items():
            block = self._mended(start)
            for number in own:
                at = number * SECTOR_BYTES - start
                sectors[number] = block[at : at + SECTOR_BYTES]
        return sectors

    def _mended(self, start: int) -> bytes:
        block = self._fetch(start, min(start + BLOCK_BYTES, self._table.size))
        with suppress(OSError):  # It is then fetched each time.
            write_block(self._file.descriptor, self._entry, start, memoryview(block))
        return block
