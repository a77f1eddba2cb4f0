"""Counts the bytes that a shard has fetched, and the progress of its current load and prefetch."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Literal

from layerline.models.gguf_header import TensorInfo
from layerline.protocol.progress import Progress, RateMeter

Origin = Literal["disk", "neighbour", "source"]
# It is told of each piece of a tensor that arrives, from any thread.
OnBytes = Callable[[TensorInfo, int, Origin], None]


class Tally:
    """The bytes of one load or prefetch. `done` of them were read by an earlier attempt."""

    def __init__(self, total: int = 0, done: int = 0) -> None:
        self._total, self._done = total, done
        self._lock = threading.Lock()
        self._meter = RateMeter()
        self._meter.measure(done, total)

    def add(self, count: int) -> None:
        with self._lock:
            self._done = min(self._done + count, self._total)  # A damaged tensor is counted twice.

    @property
    def progress(self) -> Progress:
        with self._lock:
            return self._meter.measure(self._done, self._total)


class FetchStats:
    """The fetch counters that a shard reports. `refetched_bytes` came from the source more than once."""

    def __init__(self) -> None:
        self.load = Tally()
        self.prefetch = Tally()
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
        self.load.add(count)

    def record_prefetched(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        """Counts `count` bytes of `tensor` that a prefetch has read."""
        self._count(revision, tensor, count, origin)
        self.prefetch.add(count)

    def _count(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        with self._counting:
            self.bytes_from[origin] += count
            if origin == "source":
                self._bytes_of[revision, tensor.offset] += count
                again = self._bytes_of[revision, tensor.offset] - tensor.size
                self.refetched_bytes += max(0, min(count, again))
