"""Runs of tensors' bytes, and how they are cut and joined into requests."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from layerline.models.gguf_header import TensorInfo
from layerline_shard.weights.disk_cache.block_checksums import BLOCK_BYTES

# With a disk cache, each tensor of a request in flight has a file open.
_MAX_SPANS_PER_REQUEST = 64


class Span(NamedTuple):
    """Bytes `start` to `stop` of a tensor as the file stores it."""

    tensor: TensorInfo
    start: int
    stop: int

    @classmethod
    def whole(cls, tensor: TensorInfo) -> "Span":
        return cls(tensor, 0, tensor.size)

    @property
    def size(self) -> int:
        return self.stop - self.start

    @property
    def offset(self) -> int:
        """Where it starts in the model's file."""
        return self.tensor.offset + self.start

    @property
    def end(self) -> int:
        """Where it ends in the model's file."""
        return self.tensor.offset + self.stop


def total_size(spans: Iterable[Span]) -> int:
    return sum(span.stop - span.start for span in spans)


def without(spans: Iterable[Span], removed: Iterable[Span]) -> list[Span]:
    """Returns the parts of `spans` that are in none of `removed`, in their order."""
    cuts: dict[int, list[tuple[int, int]]] = {}
    for cut in sorted(filter(lambda cut: cut.size, removed), key=lambda cut: cut.start):
        cuts.setdefault(cut.tensor.offset, []).append((cut.start, cut.stop))
    left = []
    for tensor, start, stop in spans:
        for cut_start, cut_stop in cuts.get(tensor.offset, ()):
            if cut_start >= stop:
                break
            if start < cut_start:
                left.append(Span(tensor, start, cut_start))
            start = max(start, cut_stop)
        if start < stop:
            left.append(Span(tensor, start, stop))
    return left


def take_request(queue: deque[Span], size: int, alignment: int) -> list[Span]:
    """Removes up to `size` bytes from the front of `queue`, as far as only padding parts them in the file.

    A span is cut only at a whole number of the disk cache's blocks, so `size` must be at least one block.
    """
    taken: list[Span] = []
    while queue and len(taken) < _MAX_SPANS_PER_REQUEST:
        if taken and not 0 <= queue[0].offset - taken[-1].end < alignment:
            break
        if queue[0].size > size:
            if count := size - size % BLOCK_BYTES:
                tensor, start, stop = queue[0]
                taken.append(Span(tensor, start, start + count))
                queue[0] = Span(tensor, start + count, stop)
            break
        size -= queue[0].size
        taken.append(queue.popleft())
    return taken
