"""Fetches tensors into the disk cache over many connections, while a load reads back those that are whole."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.priority import lower_thread_priority
from layerline.sources.http_client.connection_pool import ConnectionPool, RequestSizer
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.disk_cache.partial_file import PartialFile
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.fetch_stats import OnBytes
from layerline_shard.weights.remote_tensors import RemoteTensors
from layerline_shard.weights.spans import Span, take_request, total_size, without

_TOUCH_SECONDS = 1.0
_MAX_CLAIMED_AHEAD = 64


class _State(Enum):
    QUEUED = auto()
    CLAIMED = auto()
    LEFT_TO_ANOTHER = auto()  # Another load or process is writing it, or has just done so.


@dataclass
class _Claim:
    """A tensor's locked file, and how many of its bytes are in no finished request."""

    file: PartialFile
    num_missing: int


@dataclass
class _Request:
    """The spans that one connection fetches, what is left of them, and the claims on their tensors."""

    spans: list[Span]
    missing: list[Span]
    claims: dict[TensorInfo, _Claim]


class CacheFiller:
    """Stores tensors in the order in which they were added. The caller must have made room for them.

    It claims each tensor only just before it asks for it, so processes that share the cache share the work.
    """

    def __init__(self, cache: DiskCache, remote: RemoteTensors, on_bytes: OnBytes, connections: int) -> None:
        self._cache, self._remote, self._on_bytes = cache, remote, on_bytes
        self._lock = threading.Lock()
        self._states: dict[TensorInfo, _State] = {}  # of the tensors that are not stored yet
        self._queued = deque[TensorInfo]()
        self._claims: dict[TensorInfo, _Claim] = {}
        self._unrequested = deque[Span]()  # of the claimed tensors
        # These bytes were counted on their way to the disk, and must not be again when they are read back.
        self._counted = Counter[TensorInfo]()
        self._touched_at = time.monotonic()
        self._sizer = RequestSizer()
        self._pool = ConnectionPool(self._take, self._transfer, connections, lower_thread_priority)

    @property
    def unfinished(self) -> list[TensorInfo]:
        with self._lock:
            return list(self._states)

    def add(self, tensors: Iterable[TensorInfo], *, first: bool = False) -> None:
        """Starts to fetch those of `tensors` that are neither stored nor on their way."""
        absent = [tensor for tensor in tensors if not self._cache.has(self._entry(tensor))]
        with self._lock:
            new = [t for t in absent if self._states.get(t) in (None, _State.LEFT_TO_ANOTHER)]
            self._states.update(dict.fromkeys(new, _State.QUEUED))
            if first:
                self._queued.extendleft(reversed(new))
            else:
                self._queued.extend(new)
        if new:
            self._pool.wake()

    def wait_for(self, tensor: TensorInfo, check: Callable[[], None]) -> None:
        """Returns once the tensor is stored, by this filler or by another."""

        def waiting() -> None:
            check()
            self._touch_claims()

        def is_left() -> bool:
            return self._states.get(tensor) is _State.LEFT_TO_ANOTHER

        if not is_left():
            self.add([tensor], first=True)
        while True:
            self._pool.wait(lambda: tensor not in self._states or is_left(), waiting)
            if not is_left() or self._cache.wait_for_writer(
                self._entry(tensor), waiting, lambda count: self._count_found(tensor, count)
            ):
                break
            # The writer has gone, and probably left its other tensors too.
            self.add(
                [t for t in self.unfinished if self._states.get(t) is _State.LEFT_TO_ANOTHER], first=True
            )
        self._count_found(tensor, tensor.size)

    def count_read(self, tensor: TensorInfo, count: int) -> None:
        """Counts bytes that were read from the disk, unless they were counted on their way there."""
        with self._lock:
            counted = min(count, self._counted[tensor])
            self._counted[tensor] -= counted
        if counted < count:
            self._on_bytes(tensor, count - counted, "disk")

    def close(self) -> None:
        """Stops fetching, and leaves the unfinished files for the next load to go on with."""
        self._pool.stop()
        with self._lock:
            claims, self._claims = self._claims, {}
        for claim in claims.values():
            claim.file.release()

    def _entry(self, tensor: TensorInfo) -> CacheEntry:
        return CacheEntry.of(self._remote.location, tensor)

    def _count_found(self, tensor: TensorInfo, count: int) -> None:
        """Notes that `count` bytes of the tensor are on the disk, whoever fetched them."""
        with self._lock:
            new = max(0, count - self._counted[tensor])
            self._counted[tensor] += new
        if new:
            self._on_bytes(tensor, new, "disk")

    def _touch_claims(self) -> None:
        """Keeps others from taking over the tensors that wait for their turn in a request."""
        if time.monotonic() - self._touched_at > _TOUCH_SECONDS:
            self._touched_at = time.monotonic()
            for claim in list(self._claims.values()):
                claim.file.touch()

    def _take(self) -> _Request | None:
        with self._lock:
            size = self._sizer.next_size(
                total_size(self._unrequested) + sum(tensor.size for tensor in self._queued)
            )
        queue = self._unrequested
        while self._queued and total_size(queue) < size and len(queue) < _MAX_CLAIMED_AHEAD:
            self._claim(self._queued.popleft())
        with self._lock:
            if not queue or self._pool.stopped:
                return None
            spans = take_request(queue, size, self._remote.alignment)
            return _Request(spans, list(spans), {span.tensor: self._claims[span.tensor] for span in spans})

    def _claim(self, tensor: TensorInfo) -> None:
        """Locks the tensor's file, and queues what that lacks."""
        promised = sum(claim.num_missing for claim in list(self._claims.values()))
        if not (file := self._cache.claim(self._entry(tensor), self._check, promised)):
            self._states[tensor] = _State.LEFT_TO_ANOTHER
            return
        claim, found, num_found = _Claim(file, tensor.size), list[Span](), 0
        with self._lock:
            self._claims[tensor], self._states[tensor] = claim, _State.CLAIMED
        try:
            with self._cache.writing(tensor.size):
                for block in file.found(self._check):
                    # Runs of blocks are joined, since a table has hundreds of thousands.
                    start = found.pop().start if found and found[-1].stop == block.start else block.start
                    found.append(Span(tensor, start, block.stop))
                    self._count_found(tensor, num_found := num_found + len(block))
            self._check()
        except BaseException:
            file.release()
            raise
        self._unrequested += without([Span.whole(tensor)], found)
        self._account(tensor, claim, num_found)

    def _check(self) -> None:
        if self._pool.stopped:
            raise LayerlineError(STALE_ORDER, "the load is over")
        self._touch_claims()

    def _transfer(self, request: _Request) -> Iterator[None]:
        def write(tensor: TensorInfo, start: int, data: memoryview) -> None:
            with self._cache.writing(tensor.size):
                request.claims[tensor].file.write(start, data)
            with self._lock:
                self._counted[tensor] += len(data)
            self._touch_claims()

        try:
            yield from self._remote.fetch(request.missing, write)
        except LayerlineError as error:
            if error.reason == "ModelChanged":
                with self._cache.writing(0):
                    for claim in list(self._claims.values()):
                        claim.file.discard()  # Some of its bytes may be the other file's.
            raise
        # No tensor is finished sooner, since only a request's end shows that the file has not changed.
        for span in request.spans:
            self._account(span.tensor, request.claims[span.tensor], span.size)

    def _account(self, tensor: TensorInfo, claim: _Claim, count: int) -> None:
        """Notes that `count` more bytes of the tensor are stored, and finishes it if they were the last."""
        with self._lock, self._cache.writing(0):
            claim.num_missing -= count
            if not claim.num_missing and tensor in self._claims:
                del self._claims[tensor]
                if claim.file.finish():
                    del self._states[tensor]
                else:
                    self._states[tensor] = _State.LEFT_TO_ANOTHER
