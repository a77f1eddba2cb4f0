"""The shard's gRPC server, which authorises each call and hands it to the `Worker`."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import grpc

from layerline.errors import STALE_ORDER, LayerlineError
from layerline.priority import lower_thread_priority
from layerline.protocol.links import SurveyRequest
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.protocol.proto.layerline_pb2 import Chunk, Document, Pages, Step, StepResult
from layerline.protocol.shard_requests import (
    ActivateRequest,
    Caller,
    FencedRequest,
    LoadRequest,
    PrefetchRequest,
    PullPagesRequest,
    ReadRowsRequest,
    ReleaseRequest,
)
from layerline.record import Record
from layerline.rpc.channels import OPTIONS, is_called_by, is_called_by_control_plane, listen
from layerline.rpc.documents import CALL_NOT_ALLOWED, EPOCH_KEY, REFUSAL, pack, unpack
from layerline.rpc.health import HealthPort
from layerline.rpc.link_probe import survey
from layerline_shard.device.probe import Probe
from layerline_shard.server.device_links import WORKER_KEY, DeviceLinks
from layerline_shard.server.step_streams import ResultStream
from layerline_shard.server.worker import Worker
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.neighbour_transfer import TensorService

RecordT = TypeVar("RecordT", bound=Record)
_HANDLER_THREADS = 32


@contextmanager
def _authorized(context: grpc.ServicerContext, *, for_shards: bool = False) -> Iterator[None]:
    """Aborts the call unless its caller is allowed, and turns a `LayerlineError` into a gRPC refusal.

    The control plane is always allowed, and other shards are if `for_shards` is set.
    """
    if not (is_called_by_control_plane(context) or (for_shards and is_called_by(context, "shard"))):
        context.abort(*CALL_NOT_ALLOWED)
    try:
        yield
    except LayerlineError as error:
        context.abort(REFUSAL, error.problem.model_dump_json())


def _handle(
    kind: type[RecordT],
    action: Callable[[RecordT], Record | None],
    request: Document,
    context: grpc.ServicerContext,
) -> Document:
    """Serves a unary call whose request and reply are JSON records."""
    with _authorized(context):
        return pack(action(unpack(kind, request)) or Record())


class ShardService(services.ShardServicer):
    """Implements the `Shard` service of layerline.proto, which says what each method does."""

    def __init__(self, worker: Worker, host: str) -> None:
        self._worker, self._host = worker, host

    def Describe(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(Caller, self._worker.describe, request, context)

    def Load(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(
            LoadRequest, partial(self._in_background, self._worker.load, context), request, context
        )

    def Stage(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(
            PrefetchRequest, partial(self._in_background, self._worker.prefetch, context), request, context
        )

    def Release(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(ReleaseRequest, self._worker.release, request, context)

    def Listen(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(FencedRequest, partial(self._worker.listen, host=self._host), request, context)

    def Activate(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(ActivateRequest, self._worker.activate, request, context)

    def Pull(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(
            PullPagesRequest, partial(self._in_background, self._worker.pull, context), request, context
        )

    def ReadPages(self, request: Document, context: grpc.ServicerContext) -> Iterator[Pages]:
        with _authorized(context, for_shards=True):
            yield from self._worker.read_pages(unpack(PullPagesRequest, request))

    def ReadRows(self, request: Document, context: grpc.ServicerContext) -> Chunk:
        with _authorized(context):
            return self._worker.read_rows(unpack(ReadRowsRequest, request))

    def Survey(self, request: Document, context: grpc.ServicerContext) -> Document:
        return _handle(
            SurveyRequest, lambda parsed: survey(parsed.addresses, bandwidth=True), request, context
        )

    def Echo(self, request_iterator: Iterator[Chunk], context: grpc.ServicerContext) -> Iterator[Chunk]:
        with contextlib.suppress(grpc.RpcError):  # the sender has gone
            for _ in request_iterator:
                yield Chunk()

    def Attach(  # type: ignore[override]
        self,
        request_iterator: Iterator[Step],
        context: grpc.ServicerContext,
        send: Callable[[StepResult | None], None],
    ) -> None:
        results = ResultStream(send)
        epoch = str(dict(context.invocation_metadata()).get(EPOCH_KEY, ""))
        with _authorized(context), self._worker.attached(int(epoch) if epoch.isdecimal() else 0, results):
            # Detach as soon as the call ends, without waiting for the running step, because the next
            # coordinator cannot attach until this one has gone.
            context.add_callback(lambda: self._worker.detach(results))
            results.put()
            self._run_steps(request_iterator)

    # With this flag gRPC passes `send`, which any thread may call. Its own health service works the same way.
    Attach.experimental_non_blocking = True  # type: ignore[attr-defined]

    def Forward(
        self, request_iterator: Iterator[Step], context: grpc.ServicerContext
    ) -> Iterator[StepResult]:
        if links := self._worker.device_links:
            context.send_initial_metadata(((WORKER_KEY, links.address),))
        yield StepResult()
        with _authorized(context, for_shards=True):
            if not self._run_steps(request_iterator):
                raise LayerlineError(STALE_ORDER, "the step belongs to another epoch")

    def _in_background(
        self,
        action: Callable[[RecordT, Callable[[], bool]], None],
        context: grpc.ServicerContext,
        parsed: RecordT,
    ) -> None:
        """Runs a long `action` in a low-priority thread, so that it takes little CPU time from steps."""
        with ThreadPoolExecutor(1, initializer=lower_thread_priority) as background:
            background.submit(action, parsed, context.is_active).result()

    def _run_steps(self, steps: Iterator[Step]) -> bool:
        """Runs steps until the stream ends. Returns False as soon as one belongs to another epoch."""
        with contextlib.suppress(grpc.RpcError):  # the sender has gone
            return all(map(self._worker.step, steps))
        return True


class ShardServer:
    """A `Worker` and the gRPC server for it and for its disk cache. It listens as soon as it is created."""

    def __init__(
        self,
        probe: Probe,
        host: str,
        port: int,
        health: HealthPort | None = None,
        cache: DiskCache | None = None,
        device_worker_ports: tuple[int, ...] = (),
        device_links: DeviceLinks | None = None,
    ) -> None:
        self.worker = Worker(
            probe, cache, health.set_ready if health else lambda _: None, device_worker_ports, device_links
        )
        self._server = grpc.server(ThreadPoolExecutor(_HANDLER_THREADS), options=OPTIONS)
        services.add_ShardServicer_to_server(ShardService(self.worker, host), self._server)
        services.add_TensorsServicer_to_server(TensorService(cache), self._server)
        self.port = listen(self._server, host, port)
        self._server.start()

    def close(self) -> None:
        self.worker.close()
        self._server.stop(grace=0.2).wait()
