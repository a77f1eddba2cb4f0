"""Transfers tensors from one shard's disk cache to another shard."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import grpc
from pydantic import Field

from layerline.errors import LayerlineError
from layerline.priority import lower_thread_priority
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.protocol.proto.layerline_pb2 import Chunk, Document
from layerline.record import Record
from layerline.rpc.channels import dial_shard, is_called_by
from layerline.rpc.documents import CALL_NOT_ALLOWED, REFUSAL, pack, unpack
from layerline_shard.interruptible import interruptible
from layerline_shard.weights.disk_cache.block_checksums import CacheEntry
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache

log = logging.getLogger(__name__)
# A neighbour is abandoned once it has fallen this far behind the slowest acceptable rate.
_MAX_LAG_SECONDS = 1.5
_SLOWEST_BYTES_PER_SECOND = 8 << 20
_MAX_READERS = 8
_SERVING_THREADS = 4
# One load leaves a neighbour's other slots to other loads, since a reader that finds none goes to the source.
_MAX_READERS_PER_LOAD = 2


class TensorRequest(Record):
    """Asks for bytes `start` to `stop` of a cached tensor. The reply ends early if the shard lacks some."""

    folder: str = Field("0" * 32, pattern="^[0-9a-f]{32}$")
    offset: int = Field(0, ge=0)
    size: int = Field(0, ge=0, lt=1 << 48)
    start: int = Field(0, ge=0)
    stop: int = Field(0, ge=0)
    is_table: bool = False


class TensorService(services.TensorsServicer):
    """Serves this shard's disk cache to its neighbours.

    It serves only a few at once, from low-priority threads, so that it takes neither the gRPC handlers nor
    the cores that steps need.
    """

    def __init__(self, cache: DiskCache | None) -> None:
        self._cache = cache
        self._reader_slots = threading.Semaphore(_MAX_READERS)
        self._threads = ThreadPoolExecutor(_SERVING_THREADS, initializer=lower_thread_priority)

    def Read(self, request: Document, context: grpc.ServicerContext) -> Iterator[Chunk]:
        if not is_called_by(context, "shard"):
            context.abort(*CALL_NOT_ALLOWED)
        try:
            wanted = unpack(TensorRequest, request)
        except LayerlineError as error:
            context.abort(REFUSAL, error.problem.model_dump_json())
        if not (self._cache and wanted.start < wanted.stop <= wanted.size):
            return
        if not self._reader_slots.acquire(blocking=False):
            return
        try:
            blocks = self._cache.read(
                CacheEntry(wanted.folder, wanted.offset, wanted.size, wanted.is_table),
                wanted.start,
                wanted.stop,
            )
            chunks = (Chunk(data=bytes(block)) for block in blocks)
            while (chunk := self._threads.submit(lambda: next(chunks, None)).result()) is not None:
                yield chunk
        finally:
            self._reader_slots.release()


@dataclass
class _Neighbour:
    """A shard to read from, and how much longer it may keep the reader waiting."""

    address: str
    stub: services.TensorsStub
    slack_seconds: float = _MAX_LAG_SECONDS
    slots: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(_MAX_READERS_PER_LOAD))
    is_abandoned: bool = False


class _TooSlowError(Exception):
    """A neighbour has used up its slack."""


class NeighbourReader:
    """Reads tensors from other shards' disk caches, for one load.

    Any number of threads may read at once. A neighbour that fails or is too slow is not asked again.
    """

    def __init__(self, addresses: Sequence[str], check: Callable[[], None]) -> None:
        self._check = check
        self._addresses = addresses
        self._channels: dict[str, grpc.Channel] = {}
        self._probing = threading.Lock()
        self._responsive: list[_Neighbour] | None = None

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def read(self, entry: CacheEntry, start: int, stop: int) -> Iterator[memoryview]:
        """Yields as much of the range as the neighbours have, from `start` on."""
        with self._probing:
            if self._responsive is None:
                self._responsive = self._find_responsive()
        for neighbour in self._responsive:
            if start >= stop:
                return
            with neighbour.slots:
                if neighbour.is_abandoned:
                    continue
                try:
                    for piece in self._read_from(neighbour, entry, start, stop):
                        start += len(piece)
                        yield piece
                except (grpc.RpcError, _TooSlowError):
                    self._check()  # The channel may have been closed with the load.
                    neighbour.is_abandoned = True
                    log.warning(
                        "the shard at %s is slow or gone, so its tensors come from elsewhere",
                        neighbour.address,
                    )

    def _find_responsive(self) -> list[_Neighbour]:
        """Probes all the neighbours at once, so that any number of frozen ones cost a single timeout."""
        self._channels = {address: dial_shard(address) for address in dict.fromkeys(self._addresses)}
        neighbours = [
            _Neighbour(address, services.TensorsStub(channel)) for address, channel in self._channels.items()
        ]
        calls = [n.stub.Read(pack(TensorRequest()), timeout=_MAX_LAG_SECONDS) for n in neighbours]

        def responsive() -> Iterator[_Neighbour]:
            for neighbour, call in zip(neighbours, calls, strict=True):
                if call.code() == grpc.StatusCode.OK:
                    yield neighbour

        return list(interruptible(responsive(), self._check)) if calls else []

    def _read_from(
        self, neighbour: _Neighbour, entry: CacheEntry, start: int, stop: int
    ) -> Iterator[memoryview]:
        wanted = TensorRequest(
            folder=entry.folder,
            offset=entry.offset,
            size=entry.size,
            start=start,
            stop=stop,
            is_table=entry.is_table,
        )
        call, asked_at = neighbour.stub.Read(pack(wanted)), time.monotonic()

        def check() -> None:
            self._check()
            if time.monotonic() - asked_at > neighbour.slack_seconds:
                raise _TooSlowError

        try:
            for chunk in interruptible(call, check):
                piece = memoryview(chunk.data)[: stop - start]
                earned = len(piece) / _SLOWEST_BYTES_PER_SECOND - (time.monotonic() - asked_at)
                neighbour.slack_seconds = min(_MAX_LAG_SECONDS, neighbour.slack_seconds + earned)
                start += len(piece)
                yield piece
                asked_at = time.monotonic()
        finally:
            call.cancel()
