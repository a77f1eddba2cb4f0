"""Fetches spans of tensors over the network: from neighbours as far as they have them, then the source."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.models.gguf_header import TensorInfo
from layerline.priority import lower_thread_priority
from layerline.protocol.model_location import ModelLocation
from layerline.sources.http_client.connection_pool import ConnectionPool, RequestSizer
from layerline.sources.model_reader import ModelReader
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.fetch_stats import OnBytes, Origin
from layerline_shard.weights.neighbour_transfer import NeighbourReader
from layerline_shard.weights.spans import Span, take_request, total_size

# It is given a tensor, a position in it, and the bytes from there on, which are valid only during the call.
Write = Callable[[TensorInfo, int, memoryview], None]


class RemoteTensors:
    """One model's tensors as one load reaches them. Any number of threads may fetch at once.

    Tensors that are less than `alignment` apart in the file come in one request.
    """

    def __init__(
        self, location: ModelLocation, alignment: int, neighbours: Sequence[str], on_bytes: OnBytes
    ) -> None:
        self.location, self.alignment = location, alignment
        self._reader = ModelReader(location)
        self._neighbours = NeighbourReader(neighbours, self.check)
        self._on_bytes = on_bytes
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._neighbours.close()

    def check(self) -> None:
        """Raises once the load is over, to end a transfer that has outlived it."""
        if self._closed:
            raise LayerlineError(STALE_ORDER, "the load is over")

    def fetch(self, missing: list[Span], write: Write) -> Iterator[None]:
        """Passes the bytes of `missing` to `write`, each span's in order, and yields as they arrive.

        It shortens the spans in place, so after a failure a second call fetches only what the first did not.
        """

        def deliver(index: int, data: memoryview, origin: Origin) -> None:
            self.check()
            tensor, start, stop = missing[index]
            write(tensor, start, data)
            missing[index] = Span(tensor, start + len(data), stop)
            self._on_bytes(tensor, len(data), origin)

        for index, (tensor, start, stop) in enumerate(missing):
            for piece in self._neighbours.read(CacheEntry.of(self.location, tensor), start, stop):
                deliver(index, piece, "neighbour")
                yield
        for run in self._runs(missing):
            self.check()
            position = missing[run[0]].offset
            for chunk in self._reader.read(position, missing[run[-1]].end - position):
                end = position + len(chunk)
                while run and (span := missing[run[0]]).offset < end:
                    deliver(run[0], memoryview(chunk)[span.offset - position : span.end - position], "source")
                    if span.end <= end:
                        run.popleft()
                position = end
                yield

    def stream(
        self, spans: Iterable[Span], write: Write, on_done: Callable[[Span], None], check: Callable[[], None]
    ) -> None:
        """Fetches `spans` over many connections, and tells `on_done` of each part whose request has ended."""
        queue, finished = deque(spans), list[Span]()
        total, sizer = total_size(queue), RequestSizer()

        def take() -> tuple[list[Span], list[Span]] | None:
            request = take_request(queue, sizer.next_size(total_size(queue)), self.alignment)
            return (request, list(request)) if request else None

        def transfer(job: tuple[list[Span], list[Span]]) -> Iterator[None]:
            request, missing = job
            yield from self.fetch(missing, write)
            for span in request:
                on_done(span)
            finished.extend(request)

        pool = ConnectionPool(take, transfer, initializer=lower_thread_priority)
        try:
            pool.wake()
            pool.wait(lambda: total_size(finished) == total, check)
        finally:
            pool.stop()

    def _runs(self, spans: list[Span]) -> list[deque[int]]:
        """Groups the indices of the spans that are not empty into runs that one request can bring."""
        runs: list[deque[int]] = []
        for index, span in enumerate(spans):
            if span.size:
                if not (runs and 0 <= span.offset - spans[runs[-1][-1]].end < self.alignment):
                    runs.append(deque())
                runs[-1].append(index)
        return runs
