"""Counts the bytes that a shard has fetched, and the progress of its current load and prefetch."""

import threading
from collections import Counter
from typing import Literal

from layerline.models.gguf_header import TensorInfo
from layerline.protocol.shard_state import Progress

Origin = Literal["disk", "neighbour", "source"]


class FetchStats:
    """The fetch counters that a shard reports. `refetched_bytes` came from the source more than once."""

    def __init__(self) -> None:
        self.progress = Progress()
        self.prefetch_progress = Progress()
        self.bytes_from = Counter[Origin]()
        self.refetched_bytes = 0
        self.load_seconds = 0.0
        self._bytes_of = Counter[tuple[str, int]]()
        self._counting = threading.Lock()

    @property
    def fetched_bytes(self) -> int:
        return self.bytes_from["source"]

    def record(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        """Counts `count` bytes of `tensor` that a load has read."""
        self._count(revision, tensor, count, origin)
        self.progress = _advanced(self.progress, count)

    def record_prefetched(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        """Counts `count` bytes of `tensor` that a prefetch has read."""
        self._count(revision, tensor, count, origin)
        self.prefetch_progress = _advanced(self.prefetch_progress, count)

    def _count(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        with self._counting:
            self.bytes_from[origin] += count
            if origin == "source":
                self._bytes_of[revision, tensor.offset] += count
                again = self._bytes_of[revision, tensor.offset] - tensor.size
                self.refetched_bytes += max(0, min(count, again))


def _advanced(progress: Progress, count: int) -> Progress:
    """Adds `count` bytes, stopping at the total because a damaged tensor is counted twice."""
    return Progress(done=min(progress.done + count, progress.total), total=progress.total)
