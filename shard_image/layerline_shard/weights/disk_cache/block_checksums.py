"""The format of a cached file: blocks of a model's bytes, each followed by its checksum."""

import os
import sys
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
_MAX_DIRTY_BYTES = 16 << 20


class DamagedError(Exception):
    """A file does not hold what was written to it."""


def folder_of(location: ModelLocation) -> str:
    """A conversion's depends on its digest, so that a damaged copy's tensors never pass for sound ones."""
    digests = [part.validator for part in location.parts if part.validator.startswith(CONVERSION_VALIDATOR)]
    return xxhash.xxh3_128_hexdigest(" ".join([str(location.size), location.weights, *digests]).encode())


def checksum(data: bytes | memoryview, place: str) -> bytes:
    """It covers the place too, so that good bytes of another model or offset do not pass."""
    return xxhash.xxh3_64_digest(data, seed=xxhash.xxh3_64_intdigest(place.encode()))


@dataclass(frozen=True)
class CacheEntry:
    """One tensor of one model, as the model's file has it."""

    folder: str
    offset: int
    size: int

    @classmethod
    def of(cls, location: ModelLocation, tensor: TensorInfo) -> "CacheEntry":
        return cls(folder_of(location), tensor.offset, tensor.size)

    @classmethod
    def named(cls, name: str) -> "CacheEntry":
        folder, offset, size = name.replace("/", "-").split("-")
        return cls(folder, int(offset), int(size))

    @cached_property
    def name(self) -> str:
        return f"{self.folder}/{self.offset}-{self.size}"

    @property
    def file_size(self) -> int:
        return position_of(self.size)


def position_of(count: int) -> int:
    """The length of a file that holds `count` bytes of a tensor."""
    return count + -(-count // BLOCK_BYTES) * CHECKSUM_BYTES


def read_blocks(file: int, entry: CacheEntry, start: int, stop: int) -> Iterator[memoryview]:
    """Bytes `start` to `stop` of the tensor, through one buffer. No byte is given out unchecked."""
    buffer = memoryview(bytearray(min(BLOCK_BYTES, entry.size) + CHECKSUM_BYTES))
    blocks = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
    for index in blocks:
        if sys.platform == "linux" and (index - blocks.start) % _READ_AHEAD_BLOCKS == 0:
            # The disk then works while the caller repacks.
            ahead = min(2 * _READ_AHEAD_BLOCKS, blocks.stop - index)
            os.posix_fadvise(file, index * _STRIDE, ahead * _STRIDE, os.POSIX_FADV_WILLNEED)
        first = index * BLOCK_BYTES
        size = min(BLOCK_BYTES, entry.size - first)
        block = buffer[: size + CHECKSUM_BYTES]
        whole = os.preadv(file, [block], index * _STRIDE) == len(block)
        if not whole or block[size:] != checksum(block[:size], f"{entry.name}@{index}"):
            raise DamagedError(f"block {index} is damaged")
        yield block[max(0, start - first) : min(size, stop - first)]


def write_block(file: int, entry: CacheEntry, start: int, data: memoryview) -> None:
    index = start // BLOCK_BYTES
    position = index * _STRIDE
    for part in (data, memoryview(checksum(data, f"{entry.name}@{index}"))):
        end = position + len(part)
        while position < end:
            position += os.pwrite(file, part[position - end :], position)


class Flusher:
    """Dirty pages count against a container's memory and cannot be dropped, so few may wait for the disk."""

    def __init__(self) -> None:
        self._dirty = 0

    def wrote(self, file: int, start: int, size: int) -> None:
        if sys.platform == "linux":
            # On dirty pages this starts the writing without waiting for it.
            os.posix_fadvise(file, position_of(start), position_of(size), os.POSIX_FADV_DONTNEED)
        self._dirty += size
        if self._dirty >= _MAX_DIRTY_BYTES:
            self._dirty = 0
            os.fsync(file)
