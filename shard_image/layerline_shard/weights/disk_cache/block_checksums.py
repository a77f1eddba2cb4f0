"""The format of a cached file: blocks of a model's bytes, each followed by its checksum."""

import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import xxhash

from layerline.models.gguf_header import TensorInfo
from layerline.protocol.model_location import CONVERSION_VALIDATOR, ModelLocation

BLOCK_BYTES = 256 << 10
CHECKSUM_BYTES = 8
_STRIDE = BLOCK_BYTES + CHECKSUM_BYTES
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

    @classmethod
    def of(cls, location: ModelLocation, tensor: TensorInfo) -> "CacheEntry":
        return cls(folder_of(location), tensor.offset, tensor.size)

    @classmethod
    def named(cls, name: str) -> "CacheEntry":
        """Parses an entry's `name`."""
        folder, offset, size = name.replace("/", "-").split("-")
        return cls(folder, int(offset), int(size))

    @cached_property
    def name(self) -> str:
        return f"{self.folder}/{self.offset}-{self.size}"

    @property
    def file_size(self) -> int:
        return position_of(self.size)


def position_of(count: int) -> int:
    """Returns the length of a file that holds `count` bytes of a tensor, with their checksums."""
    return count + -(-count // BLOCK_BYTES) * CHECKSUM_BYTES


def read_blocks(file: int, entry: CacheEntry, start: int, stop: int) -> Iterator[memoryview]:
    """Yields bytes `start` to `stop` of the tensor, through one reused buffer.

    Each block is checked before any of it is yielded. Raises `DamagedError` at the first bad or missing
    block.
    """
    buffer = memoryview(bytearray(min(BLOCK_BYTES, entry.size) + CHECKSUM_BYTES))
    blocks = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
    for index in blocks:
        if sys.platform == "linux" and (index - blocks.start) % _READ_AHEAD_BLOCKS == 0:
            # Reading ahead keeps the disk busy while the caller repacks.
            ahead = min(2 * _READ_AHEAD_BLOCKS, blocks.stop - index)
            os.posix_fadvise(file, index * _STRIDE, ahead * _STRIDE, os.POSIX_FADV_WILLNEED)
        if not (block := _read_block(file, entry, index, buffer)):
            raise DamagedError(f"block {index} is damaged")
        first = index * BLOCK_BYTES
        yield block[max(0, start - first) : stop - first]


def sound_blocks(file: int, entry: CacheEntry) -> Iterator[int]:
    """Yields where in the tensor each block starts that a file with gaps holds intact."""
    buffer = memoryview(bytearray(min(BLOCK_BYTES, entry.size) + CHECKSUM_BYTES))
    for index in range(-(-min(os.fstat(file).st_size, entry.file_size) // _STRIDE)):
        if _read_block(file, entry, index, buffer):
            yield index * BLOCK_BYTES


def _read_block(file: int, entry: CacheEntry, index: int, buffer: memoryview) -> memoryview | None:
    size = min(BLOCK_BYTES, entry.size - index * BLOCK_BYTES)
    block = buffer[: size + CHECKSUM_BYTES]
    whole = os.preadv(file, [block], index * _STRIDE) == len(block)
    return block[:size] if whole and block[size:] == checksum(block[:size], f"{entry.name}@{index}") else None


def write_block(file: int, entry: CacheEntry, start: int, data: memoryview) -> None:
    """Writes the block that begins at byte `start` of the tensor, followed by its checksum."""
    index = start // BLOCK_BYTES
    position = index * _STRIDE
    for part in (data, memoryview(checksum(data, f"{entry.name}@{index}"))):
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
        """Starts writing back a block that was just written, and waits for the disk if too much is dirty."""
        if sys.platform == "linux":
            # On dirty pages, this advice starts the write-back without waiting for it.
            os.posix_fadvise(file, position_of(start), position_of(size), os.POSIX_FADV_DONTNEED)
        self._dirty += size
        if self._dirty >= _MAX_DIRTY_BYTES:
            self._dirty = 0
            os.fsync(file)
