"""The format of a cached file: sectors of a model's bytes, each followed by its checksum.

Files are written and read through in blocks. A tensor's sector is a whole block, and a table's is small.
"""

import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import xxhash

from layerline.models.gguf_header import TensorInfo
from layerline.models.ngram_embedding import SECTOR_BYTES, SECTOR_CHECKSUM_BYTES, DiskTable
from layerline.protocol.model_location import CONVERSION_VALIDATOR, ModelLocation

BLOCK_BYTES = 256 << 10
CHECKSUM_BYTES = SECTOR_CHECKSUM_BYTES
_TABLE_SUFFIX = ".table1"  # It has the version of a table's format.
_READ_AHEAD_BLOCKS = 32
_MAX_DIRTY_BYTES = 2 << 20


class DamagedError(Exception):
    """A cached file does not hold what was written to it."""


def folder_of(location: ModelLocation) -> str:
    """Returns the name of a model's folder in the cache.

    A converted model's name depends on the conversion's digest, so that a damaged copy's tensors are never
    taken for a sound copy's.
    """
    digests = [part.validator for part in location.parts if part.validator.startswith(CONVERSION_VALIDATOR)]
    return xxhash.xxh3_128_hexdigest(" ".join([str(location.size), location.weights, *digests]).encode())


def checksum(data: bytes | memoryview, place: str) -> bytes:
    """Returns a checksum that also covers `place`, so that bytes of another model or offset fail it."""
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(place.encode()))


@dataclass(frozen=True)
class CacheEntry:
    """Identifies a cached tensor by its model's folder, and its offset and size in the model's file."""

    folder: str
    offset: int
    size: int
    is_table: bool = False

    @classmethod
    def of(cls, location: ModelLocation, tensor: TensorInfo) -> "CacheEntry":
        return cls(folder_of(location), tensor.offset, tensor.size, isinstance(tensor, DiskTable))

    @classmethod
    def named(cls, name: str) -> "CacheEntry":
        """Parses an entry's `name`."""
        folder, offset, size = name.removesuffix(_TABLE_SUFFIX).replace("/", "-").split("-")
        return cls(folder, int(offset), int(size), names_table(name))

    @cached_property
    def name(self) -> str:
        return f"{self.folder}/{self.offset}-{self.size}{_TABLE_SUFFIX * self.is_table}"

    @property
    def file_size(self) -> int:
        return self.position_of(self.size)

    @property
    def sector_bytes(self) -> int:
        return SECTOR_BYTES if self.is_table else BLOCK_BYTES

    def position_of(self, count: int) -> int:
        """Returns the length of a file that holds the first `count` bytes, with their checksums."""
        return count + -(-count // self.sector_bytes) * CHECKSUM_BYTES

    def sector_checksum(self, data: bytes | memoryview, number: int) -> bytes:
        return checksum(data, f"{self.name}@{number}")


def names_table(name: str) -> bool:
    return name.endswith(_TABLE_SUFFIX)


def read_blocks(file: int, entry: CacheEntry, start: int, stop: int) -> Iterator[memoryview]:
    """Yields bytes `start` to `stop` of the tensor, through one reused buffer.

    Each block is checked before any of it is yielded. Raises `DamagedError` at the first bad or missing
    block.
    """
    buffer, stride = _buffer_for(entry), entry.position_of(BLOCK_BYTES)
    blocks = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
    for index in blocks:
        if sys.platform == "linux" and (index - blocks.start) % _READ_AHEAD_BLOCKS == 0:
            # Reading ahead keeps the disk busy while the caller repacks.
            ahead = min(2 * _READ_AHEAD_BLOCKS, blocks.stop - index)
            os.posix_fadvise(file, index * stride, ahead * stride, os.POSIX_FADV_WILLNEED)
        if not (block := _read_block(file, entry, index, buffer)):
            raise DamagedError(f"block {index} is damaged")
        first = index * BLOCK_BYTES
        yield block[max(0, start - first) : stop - first]


def sound_blocks(file: int, entry: CacheEntry) -> Iterator[int]:
    """Yields where in the tensor each block starts that a file with gaps holds intact."""
    buffer, stride = _buffer_for(entry), entry.position_of(BLOCK_BYTES)
    for index in range(-(-min(os.fstat(file).st_size, entry.file_size) // stride)):
        if _read_block(file, entry, index, buffer):
            yield index * BLOCK_BYTES


def _buffer_for(entry: CacheEntry) -> memoryview:
    return memoryview(bytearray(entry.position_of(min(BLOCK_BYTES, entry.size))))


def _read_block(file: int, entry: CacheEntry, index: int, buffer: memoryview) -> memoryview | None:
    start, stride = index * BLOCK_BYTES, entry.sector_bytes + CHECKSUM_BYTES
    block, sectors = buffer[: entry.position_of(min(BLOCK_BYTES, entry.size - start))], []
    if os.preadv(file, [block], entry.position_of(start)) < len(block):
        return None
    for number, at in enumerate(range(0, len(block), stride), start // entry.sector_bytes):
        stored = block[at : at + stride]
        sectors.append(stored[:-CHECKSUM_BYTES])
        if stored[-CHECKSUM_BYTES:] != entry.sector_checksum(sectors[-1], number):
            return None
    return memoryview(b"".join(sectors)) if entry.is_table else sectors[0]


def write_block(file: int, entry: CacheEntry, start: int, data: memoryview) -> None:
    """Writes the block that begins at byte `start` of the tensor, with its checksums."""
    position, size, parts = entry.position_of(start), entry.sector_bytes, list[memoryview]()
    for at in range(0, len(data), size):
        sector = data[at : at + size]
        parts += sector, memoryview(entry.sector_checksum(sector, (start + at) // size))
    for part in [memoryview(b"".join(parts))] if entry.is_table else parts:
        end = position + len(part)
        while position < end:
            position += os.pwrite(file, part[position - end :], position)


class Flusher(threading.local):
    """Limits how many of each thread's written bytes are waiting for the disk.

    Dirty pages count against a container's memory limit, and the kernel cannot drop them.
    """

    def __init__(self) -> None:
        self._dirty = 0

    def wrote(self, file: int, start: int, size: int) -> None:
        """Starts writing back a range that was just written, and waits for the disk if much is dirty."""
        if sys.platform == "linux":
            # On dirty pages, this advice starts the write-back without waiting for it.
            os.posix_fadvise(file, start, size, os.POSIX_FADV_DONTNEED)
        self._dirty += size
        if self._dirty >= _MAX_DIRTY_BYTES:
            self._dirty = 0
            os.fsync(file)
