"""How much a shard has fetched, and how far its current load has come."""

from collections import Counter

from layerline.gguf_header import TensorInfo
from layerline.states import Progress


class FetchLog:
    def __init__(self) -> None:
        self.progress = Progress()
        self.fetched_bytes = 0
        self.refetched_bytes = 0
        self.load_seconds = 0.0
        self._bytes_of = Counter[tuple[str, str]]()

    def note(self, revision: str, tensor: TensorInfo, count: int) -> None:
        self._bytes_of[revision, tensor.name] += count
        self.fetched_bytes += count
        self.refetched_bytes += max(0, min(count, self._bytes_of[revision, tensor.name] - tensor.size))
        self.progress = Progress(done=self.progress.done + count, total=self.progress.total)
