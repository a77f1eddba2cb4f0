"""Allocates the memory that a CPU shard keeps its weights in."""

import contextlib
import os
import resource
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from layerline.errors import LayerlineError
from layerline.quantity import format_bytes
from layerline_shard.backends._native import Mapping
from layerline_shard.backends.numa import interleave

_SLAB_BYTES = 256 << 20  # this reserves only addresses, and a page takes memory when it is written
_HUGE_PAGE_BYTES = 2 << 20


class Arena:
    """Lays mappings end to end, so that small matrices share huge pages. Each can still be freed alone."""

    def __init__(self) -> None:
        self._rest: Mapping | None = None

    def take(self, size: int) -> Mapping:
        if self._rest:
            with contextlib.suppress(ValueError):  # the current slab has too little left
                return self._rest.split_off(size)
        self._rest = _huge_mapping((size // _SLAB_BYTES + 1) * _SLAB_BYTES + _HUGE_PAGE_BYTES)
        return self._rest.split_off(size)


@dataclass(frozen=True)
class WeightAllocator:
    """Allocates memory for matrices as the options `mmap`, `mlock` and `numa` ask."""

    folder: Path | None = None  # if set, files there back the memory, so the kernel may page it out
    lock: bool = False
    interleave: bool = False  # spreads pages over the NUMA nodes, which Linux does not do for a file
    arena: Arena | None = None

    def allocate(self, size: int) -> NDArray[np.uint8]:
        """Returns `size` zero bytes, whose memory returns to the system when the array is freed."""
        if self.folder:
            mapping = _map_file(self.folder, size)
        else:
            mapping = self.arena.take(size) if self.arena else _huge_mapping(size)
            if self.interleave:
                interleave(mapping)
        if self.lock:
            _lock(mapping)
        return mapping.array()


IN_MEMORY = WeightAllocator()


def _huge_mapping(size: int) -> Mapping:
    mapping = Mapping(size)
    mapping.prefer_huge_pages()
    return mapping


def _map_file(folder: Path, size: int) -> Mapping:
    """Maps a new file in `folder`. The file has no name, so even a killed shard leaves nothing behind."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            # Reserve the space now, because a disk that fills up under a mapping kills the process.
            os.posix_fallocate(file.fileno(), 0, size)
            return Mapping(size, file.fileno())
    except OSError as error:
        raise LayerlineError(
            "MmapFailed",
            f"mmap needs room for the weights in {folder}, where a file of {format_bytes(size)} could not "
            f"be made: {error.strerror}",
        ) from None


def _lock(mapping: Mapping) -> None:
    try:
        mapping.lock()
    except OSError as error:
        limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        if limit == resource.RLIM_INFINITY:
            raise MemoryError from error
        raise LayerlineError(
            "MlockRefused",
            f"the weights could not be locked in memory ({error.strerror}): the shard may lock only "
            f"{format_bytes(limit)}. Raise its RLIMIT_MEMLOCK (ulimit -l, or the container runtime's "
            "LimitMEMLOCK), or turn mlock off",
        ) from None
