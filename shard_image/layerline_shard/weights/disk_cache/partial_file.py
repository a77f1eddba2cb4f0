"""A tensor on its way into the cache, whose blocks several threads write in any order."""

import contextlib
import fcntl
import os
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from layerline_shard.weights.disk_cache.block_checksums import (
    BLOCK_BYTES,
    CacheEntry,
    Flusher,
    sound_blocks,
    write_block,
)
from layerline_shard.weights.disk_cache.eviction import UNFINISHED
from layerline_shard.weights.disk_cache.file_locks import is_named, try_lock


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + UNFINISHED)


class BlockWriter:
    """Writes a tensor's bytes in the cache's format to an open file, which it then owns."""

    def __init__(self, file: int, entry: CacheEntry, flusher: Flusher) -> None:
        self._file, self._entry, self._flusher = file, entry, flusher
        weakref.finalize(self, os.close, file)
        self._begun: dict[int, bytearray] = {}  # the blocks of which only the start has come, by their start

    def write(self, start: int, data: memoryview) -> None:
        """Takes the bytes from `start` on, which is the start of a block or the end of an earlier write."""
        while data:
            first = start - start % BLOCK_BYTES
            size = min(BLOCK_BYTES, self._entry.size - first)
            count = min(len(data), first + size - start)
            block, data, start = data[:count], data[count:], start + count
            if count < size:
                self._begun.setdefault(first, bytearray()).extend(block)
                if start < first + size:
                    return
                block = memoryview(self._begun.pop(first))
            write_block(self._file, self._entry, first, block)
            self._flusher.wrote(self._file, self._entry.position_of(first), self._entry.position_of(size))


class PartialFile(BlockWriter):
    """The unfinished file of the tensor that is to be at `path`. A block's checksum shows that it is written.

    The file stays open while any thread has this object. One that writes after the release does no harm,
    since it puts the right bytes in the right place.
    """

    def __init__(self, path: Path, entry: CacheEntry, flusher: Flusher) -> None:
        self._path, self._partial = path, partial_path(path)
        super().__init__(
            os.open(self._partial, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666), entry, flusher
        )

    def lock(self) -> bool:
        """Takes the file for this writer. Returns False if another has it, or has finished the tensor."""
        if not (try_lock(self._file) and is_named(self._file, self._partial)):
            return False
        if finished := self._path.exists():
            self.discard()
        return not finished

    def found(self, check: Callable[[], None]) -> Iterator[range]:
        """Yields the ranges of the tensor that an earlier fetch has left sound."""
        for start in sound_blocks(self._file, self._entry):
            check()
            yield range(start, min(start + BLOCK_BYTES, self._entry.size))

    def touch(self) -> None:
        """Shows those who wait for the tensor that its writer is alive."""
        with contextlib.suppress(OSError):
            os.utime(self._file)

    def finish(self) -> bool:
        """Gives the whole file its name. Returns False if another process has taken the tensor over."""
        if is_own := is_named(self._file, self._partial):
            self._partial.replace(self._path)
        self.release()
        return is_own

    def discard(self) -> None:
        if is_named(self._file, self._partial):
            self._partial.unlink(missing_ok=True)
        self.release()

    def release(self) -> None:
        """Leaves what is written for the next writer."""
        with contextlib.suppress(OSError):
            fcntl.flock(self._file, fcntl.LOCK_UN)
