"""How much a shard has fetched, and how far its current load and staging have come."""

import threading
from collections import Counter
from typing import Literal

from layerline.models.gguf_header import TensorInfo
from layerline.protocol.shard_state import Progress

Origin = Literal["disk", "neighbour", "source"]


class FetchStats:
    def __init__(self) -> None:
        self.progress = Progress()
        self.staging = Progress()
        self.bytes_from = Counter[Origin]()
        self.refetched_bytes = 0
        self.load_seconds = 0.0
        self._bytes_of = Counter[tuple[str, int]]()
        self._counting = threading.Lock()

    @property
    def fetched_bytes(self) -> int:
        return self.bytes_from["source"]

    def note(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        self._count(revision, tensor, count, origin)
        self.progress = _advanced(self.progress, count)

    def note_prefetched(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        self._count(revision, tensor, count, origin)
        self.staging = _advanced(self.staging, count)

    def _count(self, revision: str, tensor: TensorInfo, count: int, origin: Origin) -> None:
        with self._counting:
            self.bytes_from[origin] += count
            if origin == "source":
                self._bytes_of[revision, tensor.offset] += count
                again = self._bytes_of[revision, tensor.offset] - tensor.size
                self.refetched_bytes += max(0, min(count, again))


def _advanced(progress: Progress, count: int) -> Progress:
    """A damaged tensor passes twice."""
    return Progress(done=min(progress.done + count, progress.total), total=progress.total)
