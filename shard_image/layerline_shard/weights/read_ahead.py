"""Fetches tensors into memory over many connections, ahead of the one thread that repacks them in order.

Large requests on many connections need large buffers. A load has that memory to spare, since the weights that
it has not repacked yet take none: a buffer's pages are freed as the matrices' pages fill.
"""

import contextlib
import math
import mmap
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from layerline.models.gguf_header import TensorInfo
from layerline.priority import lower_thread_priority
from layerline.sources.http_client.connection_pool import CONNECTIONS, ConnectionPool, RequestSizer
from layerline_shard.weights.remote_tensors import RemoteTensors
from layerline_shard.weights.spans import Span, take_request, total_size, without

_PIECE_BYTES = 1 << 20
# A large matrix takes its huge pages before it fills them, so buffers leave up to so much of its room alone.
_MARGIN_BYTES = 24 << 20


@dataclass(frozen=True)
class Allowance:
    """How much memory the buffers may take: `fixed` bytes, and what is planned for weights still to come."""

    fixed: int
    share: float = 0.0  # how much of each tensor this process will hold in its own memory
    is_lazy: bool = True  # whether a matrix takes its memory only as its rows arrive


class Buffer:
    """The memory for one request, of which a page is taken only from its writing until it is freed."""

    def __init__(self, spans: list[Span]) -> None:
        self.missing = list(spans)
        # No byte is used before this is set, since only a request's end shows that the file has not changed.
        self.is_whole = False
        self._offset = spans[0].offset
        try:
            self._memory = mmap.mmap(-1, spans[-1].end - self._offset, mmap.MAP_PRIVATE)
        except OSError:
            raise MemoryError from None
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # The kernel may have no huge pages at all.
                self._memory.madvise(mmap.MADV_NOHUGEPAGE)

    def view(self, span: Span) -> memoryview:
        return memoryview(self._memory)[span.offset - self._offset : span.end - self._offset]

    def write(self, tensor: TensorInfo, start: int, data: memoryview) -> None:
        target = self.view(Span(tensor, start, start + len(data)))
        np.frombuffer(target, np.uint8)[:] = np.frombuffer(data, np.uint8)  # numpy copies without the GIL

    def free(self, span: Span) -> None:
        """Gives the whole pages in `span` back to the system."""
        start, stop = span.offset - self._offset, span.end - self._offset
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop:
            self._memory.madvise(mmap.MADV_DONTNEED, start, stop - start)


class ReadAhead:
    """Serves reads from buffers, which it fills first for the read in progress and then as planned.

    Each byte is served from a buffer once. One that is read again, or was never planned, is fetched then.
    `held` has what an earlier attempt at the same load left unread.
    """

    def __init__(self, remote: RemoteTensors, allowance: Allowance, held: dict[Span, Buffer]) -> None:
        self._remote, self._allowance = remote, allowance
        self._lock = threading.Lock()
        self._held = held  # in flight or whole, and not yet read
        self._wanted = deque[Span]()  # what a read is to have, and is not yet asked for
        self._planned = deque[Span]()  # the same for later reads
        self._awaited: Span | None = None
        # These are keyed by the tensors' offsets.
        self._reading: set[int] = set()
        self._unbegun_bytes: dict[int, int] = {}
        self._bytes_in_later_groups: dict[int, int] = {}
        self._margin = 0
        self._sizer = RequestSizer()
        self._pool = ConnectionPool(self._take, self._transfer, initializer=lower_thread_priority)

    def plan(self, groups: Sequence[Sequence[Span]]) -> None:
        """Says what will be read: one group after another, but each group's tensors in any order."""
        later = sum(map(total_size, groups))
        with self._lock:
            for group in groups:
                later -= total_size(group)
                for span in group:
                    key = span.tensor.offset
                    self._unbegun_bytes[key] = self._unbegun_bytes.get(key, 0) + span.size
                    self._bytes_in_later_groups[key] = later
                    self._margin = max(self._margin, min(_MARGIN_BYTES, span.size // 4))
                self._planned += without(group, self._held)

    def read(self, spans: Sequence[Span], check: Callable[[], None]) -> Iterator[memoryview]:
        """Yields the bytes of `spans` in order, in pieces of which each is valid only until the next."""
        self._want(spans)
        try:
            for tensor, start, stop in spans:
                while start < stop:
                    buffer, piece = self._next_piece(Span(tensor, start, stop), check)
                    yield buffer.view(piece)
                    buffer.free(piece)
                    start = piece.stop
        finally:
            self._reading = set()

    def close(self) -> None:
        """Stops fetching, and frees all but the whole buffers, which stay in the dictionary `held`."""
        self._pool.stop()
        with self._lock:
            self._wanted.clear()
            self._planned.clear()
            for span in [span for span, buffer in self._held.items() if not buffer.is_whole]:
                self._held.pop(span).free(span)
            self._held = {}

    def _want(self, spans: Sequence[Span]) -> None:
        """Puts what is not yet asked for of `spans` before everything else."""
        with self._lock:
            self._reading = {span.tensor.offset for span in spans}
            for key in self._reading:
                self._unbegun_bytes.pop(key, None)
            if unrequested := without(spans, self._held):
                self._wanted = deque(unrequested + without(self._wanted, unrequested))
                self._planned = deque(without(self._planned, unrequested))
        self._wake()

    def _next_piece(self, span: Span, check: Callable[[], None]) -> tuple[Buffer, Span]:
        """Waits for the start of `span`, and takes a piece from there out of what is held."""
        if not self._holder(span):
            self._awaited = span
            self._want_first(span)
        self._pool.wait(lambda: (found := self._holder(span)) and found[1].is_whole, check)
        found = self._holder(span)
        assert found
        held, buffer = found
        piece = span._replace(stop=min(span.stop, held.stop, span.start + _PIECE_BYTES))
        with self._lock:
            self._awaited = None
            del self._held[held]
            self._held.update(dict.fromkeys(without([held], [piece]), buffer))
        if piece.stop == held.stop:
            self._wake()
        return buffer, piece

    def _want_first(self, span: Span) -> None:
        """Makes `span` the next request. It is already, unless another read has come in between."""
        with self._lock:
            if not (self._wanted and self._wanted[0].offset == span.offset):
                unrequested = without([span], self._held)
                self._wanted = deque(unrequested + without(self._wanted, unrequested))
        self._wake()

    def _wake(self) -> None:
        if self._wanted or self._planned:
            self._pool.wake()

    def _holder(self, span: Span) -> tuple[Span, Buffer] | None:
        """Returns the held span that has the first byte of `span`, and its buffer."""
        key, start = span.tensor.offset, span.start
        with self._lock:
            for held, buffer in self._held.items():
                if held.tensor.offset == key and held.start <= start < held.stop:
                    return held, buffer
        return None

    def _take(self) -> Buffer | None:
        with self._lock:
            unrequested = total_size(self._wanted) + total_size(self._planned)
            held = total_size(self._held)
            room = self._allowance.fixed + max(0, held + unrequested - self._margin)
            current = total_size(span for span in self._held if span.tensor.offset in self._reading)
            for queue, used in ((self._wanted, held), (self._planned, held - current)):
                if not queue:
                    continue
                limit = self._limit_for_read(current) if queue is self._wanted else self._limit_ahead()
                size = int(min(self._sizer.next_size(unrequested), max(_PIECE_BYTES, limit / CONNECTIONS)))
                fits = min(size, unrequested) <= min(limit - used, room - held)
                if fits or (self._awaited and self._awaited.offset == queue[0].offset):
                    buffer = Buffer(spans := take_request(queue, size, self._remote.alignment))
                    self._held.update(dict.fromkeys(spans, buffer))
                    return buffer
        return None

    def _limit_for_read(self, current: int) -> float:
        """Returns how much may be held in all, during a read of which `current` bytes are held."""
        allowance, tensor = self._allowance, self._wanted[0].tensor
        spare = sum(self._unbegun_bytes.values())
        # A rank's part of a stack is spread through it, while its rows of one matrix may all come first.
        fills_evenly = allowance.is_lazy and (allowance.share == 1 or len(tensor.shape) > 2)
        if fills_evenly and tensor.offset in self._bytes_in_later_groups:
            spare += current + total_size(self._wanted)
        return allowance.fixed + allowance.share * spare

    def _limit_ahead(self) -> float:
        """Returns how much may be held for later reads, if the next planned span is among it."""
        allowance = self._allowance
        if allowance.share == 1 and allowance.is_lazy:
            return math.inf  # Every byte that is held will take as much memory as a weight.
        # The span may be the last of its group to be read. Half is left for the reads that come before it.
        later = self._bytes_in_later_groups[self._planned[0].tensor.offset]
        return (allowance.fixed + allowance.share * later) / 2

    def _transfer(self, buffer: Buffer) -> Iterator[None]:
        yield from self._remote.fetch(buffer.missing, buffer.write)
        buffer.is_whole = True
