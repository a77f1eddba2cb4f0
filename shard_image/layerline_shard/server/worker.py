"""A shard's state, and how orders and steps change it. Knows nothing of gRPC's server side."""

import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import grpc
import torch

from layerline.errors import SHARD_BUSY, STALE_ORDER, LayerlineError
from layerline.protocol.proto.layerline_pb2 import Chunk, Pages, Step, StepResult
from layerline.protocol.proto.layerline_pb2_grpc import ShardStub
from layerline.protocol.shard_requests import (
    ActivateRequest,
    Caller,
    FencedRequest,
    LoadRequest,
    PrefetchRequest,
    PullPagesRequest,
    RankConfig,
    ReadRowsRequest,
    ReleaseRequest,
    RendezvousAddress,
)
from layerline.protocol.shard_state import ShardState
from layerline.rpc import tls
from layerline.rpc.channels import dial_shard
from layerline.rpc.documents import as_error, pack
from layerline_shard.device.gpu_faults import end_if_device_failed
from layerline_shard.device.probe import Probe
from layerline_shard.distributed.rendezvous import Rendezvous
from layerline_shard.distributed.socket_mesh import SocketMesh
from layerline_shard.interruptible import interruptible
from layerline_shard.runner.model_runner import ModelRunner
from layerline_shard.runner.model_store import ModelStore
from layerline_shard.runner.stage import Stage
from layerline_shard.server.fair_lock import FairLock
from layerline_shard.server.stage_runtime import StageRuntime
from layerline_shard.server.step_streams import NextStageLink, ResultStream
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache

_COPY_BYTES = 256 << 10  # small enough that its several copies reuse the heap, with no page faults
# A coordinator asks how we are at least once a second.
_ABANDONED_SECONDS = 4.0
_NOT_LOADED = "this shard has not loaded those layers"


class Worker:
    def __init__(
        self,
        probe: Probe,
        cache: DiskCache | None = None,
        on_ready: Callable[[bool], None] = lambda _: None,
        companions: tuple[int, ...] = (),
    ) -> None:
        self._probe = probe
        self._companions = companions
        self._on_ready = on_ready
        self._incarnation = uuid.uuid4().hex
        self.stopping = False

        self._fence = threading.Lock()
        self._coordinator, self._epoch = "", 0
        self._heard_at = -math.inf
        self._request_lock = threading.Lock()  # one order at a time
        self._step_lock = FairLock()

        self._store = ModelStore(probe.backend, cache, self._step_lock)
        # By revision: there are two late in an upgrade. Replaced, never changed, so any thread may read it.
        self._runtimes: dict[str, StageRuntime] = {}
        self._standing_by = False
        self._rendezvous: dict[
            str, Rendezvous
        ] = {}  # by revision, between the orders to listen and to activate

    def describe(self, caller: Caller) -> ShardState:
        if caller.coordinator:
            self._heard_at = time.monotonic()
        store, fetches = self._store, self._store.fetches
        return ShardState(
            incarnation=self._incarnation,
            certificates=tls.fingerprint(),
            capabilities=self._probe.capabilities,
            memory=self._probe.memory(),
            coordinator=self._coordinator,
            epoch=self._epoch,
            phase=self._phase(),
            stopping=self.stopping,
            holdings=store.holdings,
            progress=store.progress,
            fetched_bytes=fetches.fetched_bytes,
            refetched_bytes=fetches.refetched_bytes,
            neighbour_bytes=fetches.bytes_from["neighbour"],
            disk_bytes=fetches.bytes_from["disk"],
            load_seconds=fetches.load_seconds,
            disk_problem=store.disk_problem,
            companions=self._companions,
            team_tls=True,
            source_tls=True,
        )

    @property
    def needed(self) -> bool:
        """Whether a coordinator would miss this shard."""
        return bool(self._store.holdings) and time.monotonic() - self._heard_at < _ABANDONED_SECONDS

    def load(self, order: LoadRequest, still_wanted: Callable[[], bool] = lambda: True) -> None:
        with self._fenced(order):
            if (held := self._store.get(order.revision)) and held.architecture.rank != order.rank:
                self._set_runtime(order.revision, None)
                self._store.forget(order.revision)
            self._store.load(order, partial(self._check_wanted, order, still_wanted))

    def prefetch(self, order: PrefetchRequest, still_wanted: Callable[[], bool] = lambda: True) -> None:
        def check() -> None:
            if self._epoch < 0 or not still_wanted():
                raise LayerlineError(STALE_ORDER, "the order was called off")

        self._store.prefetch(order, check)

    def release(self, order: ReleaseRequest) -> None:
        with self._fenced(order):
            kept = {layer for layers in order.keep for layer in layers.indices}
            for revision, runtime in self._runtimes.items():
                spared = (
                    kept.issuperset(runtime.stage.layers)
                    if revision == order.revision
                    else revision in order.beside
                )
                if not spared:
                    self._set_runtime(revision, None)
            self._store.release(order)

    def listen(self, order: FencedRequest, host: str) -> RendezvousAddress:
        with self._fenced(order):
            if unused := self._rendezvous.get(order.revision):
                unused.close()
            rendezvous = self._rendezvous[order.revision] = Rendezvous(host)
            return rendezvous.door

    def activate(self, order: ActivateRequest) -> None:
        with self._fenced(order):
            if order.layers is None:
                self._set_runtime(order.revision, None, standing_by=True)
                return
            model, layers = self._store.get(order.revision), order.layers.indices
            rank, ranks = (order.team.rank, len(order.team.doors)) if order.team else (0, 1)
            part = model and model.holds(layers) and (model.architecture.rank, model.architecture.ranks)
            if not model or part != (rank, ranks):
                raise LayerlineError(STALE_ORDER, _NOT_LOADED)
            if not rank and bool(order.next_address) == (layers.stop == model.architecture.layers):
                raise LayerlineError("InvalidLayers", "every stage but the last needs a next one")
            backend = self._probe.backend
            proposer = None if order.next_address else self._store.proposer(order.revision)
            runtime = StageRuntime(
                Stage(
                    order.name,
                    order.epoch,
                    model,
                    layers,
                    backend,
                    order.threads,
                    proposer,
                    # A coordinator of release 0.1.0 sends these with the model instead.
                    prefill_threads=order.prefill_threads or model.options.prefill_threads,
                    decode_threads=order.decode_threads or model.options.decode_threads,
                )
            )
            if order.team:
                runtime.mesh = self._connect_ranks(order, order.team)
                model.connect_tp_group(runtime.mesh)
            if order.next_address:
                runtime.next = NextStageLink(
                    order.next_address,
                    order.detection_seconds,
                    lambda message: runtime.send_result(StepResult(error=message)),
                )
            self._set_runtime(order.revision, runtime)
            if runtime.is_follower:
                threading.Thread(target=runtime.follow, args=(self._step_lock,), daemon=True).start()

    def pull(self, order: PullPagesRequest, still_wanted: Callable[[], bool]) -> None:
        with self._fenced(order), dial_shard(order.source_address) as channel:
            model = self._with_kv(order.revision, order.layers)
            try:
                copies = ShardStub(channel).ReadPages(pack(order))
                for pages in interruptible(copies, partial(self._check_wanted, order, still_wanted)):
                    model.kv.write(pages)
            except grpc.RpcError as error:
                raise as_error(error, f"the shard at {order.source_address}") from None

    def read_pages(self, order: PullPagesRequest) -> Iterator[Pages]:
        """Steps go on meanwhile. The coordinator knows which pages they write, and has those copied again."""
        model = self._with_kv(order.revision, order.layers)
        for layer in order.layers:
            count = max(1, _COPY_BYTES // model.kv[layer][0].nbytes)
            for start in range(0, len(order.pages), count):
                yield model.kv.read(layer, order.pages[start : start + count])

    def read_rows(self, order: ReadRowsRequest) -> Chunk:
        model = self._with_kv(order.revision, [order.layer])
        return Chunk(data=model.kv.read_rows(order.layer, order.pages, order.tokens))

    @contextmanager
    def attached(self, epoch: int, results: ResultStream) -> Iterator[None]:
        with self._fence:
            if not (runtime := self._runtime_of(epoch)):
                raise LayerlineError(STALE_ORDER, f"this shard is no stage of epoch {epoch}")
            runtime.results, runtime.attached_by = results, self._coordinator
        try:
            yield
        finally:
            self.detach(results)

    def detach(self, results: ResultStream) -> None:
        with self._fence:
            for runtime in self._runtimes.values():
                if runtime.results is results:
                    runtime.results, runtime.attached_by = None, ""
                    runtime.leave_tp_group()
        results.close()

    def step(self, step: Step) -> bool:
        """False if the step belongs to another epoch, in which case nothing was touched."""
        with self._step_lock:
            if not (runtime := self._runtime_of(step.epoch)) or runtime.is_follower:
                return False
            outcome, link = runtime.run(step), runtime.next
            if link and isinstance(outcome, Step):
                if not link.failure:
                    link.send(outcome)
                    return True
                outcome = StepResult(error=link.failure)  # it broke before there was a coordinator to tell
            results = runtime.results
        if results and isinstance(outcome, StepResult):
            results.put(outcome)
        return True

    def close(self) -> None:
        self._epoch = -1  # calls off a load
        for revision in self._runtimes:
            self._set_runtime(revision, None)

    def _runtime_of(self, epoch: int) -> StageRuntime | None:
        return next((runtime for runtime in self._runtimes.values() if runtime.stage.epoch == epoch), None)

    def _set_runtime(self, revision: str, runtime: StageRuntime | None, *, standing_by: bool = False) -> None:
        self._leave_tp_group(revision)
        with self._step_lock, self._fence:
            runtimes = dict(self._runtimes)
            old = runtimes.pop(revision, None)
            self._runtimes, self._standing_by = (
                runtimes | ({revision: runtime} if runtime else {}),
                standing_by,
            )
        if old:
            old.close()
        self._on_ready(bool(self._runtimes) or standing_by)

    def _connect_ranks(self, order: ActivateRequest, seating: RankConfig) -> SocketMesh:
        if not (rendezvous := self._rendezvous.pop(order.revision, None)):
            raise LayerlineError(STALE_ORDER, "this shard was not told to listen for its team")
        self._leave_tp_group(order.revision)
        return rendezvous.connect(seating, order.detection_seconds)

    def _leave_tp_group(self, revision: str) -> None:
        if runtime := self._runtimes.get(revision):
            runtime.leave_tp_group()

    def _with_kv(self, revision: str, layers: Sequence[int]) -> ModelRunner:
        model = self._store.get(revision)
        if not (model and all(layer in model.layers for layer in layers)):
            raise LayerlineError(STALE_ORDER, _NOT_LOADED)
        return model

    @contextmanager
    def _fenced(self, order: FencedRequest) -> Iterator[None]:
        with self._fence:
            if any(runtime.attached_by not in ("", order.coordinator) for runtime in self._runtimes.values()):
                raise LayerlineError(SHARD_BUSY, "this shard is serving another coordinator")
            rival = order.epoch == self._epoch and order.coordinator != self._coordinator
            if order.epoch < self._epoch or rival:
                raise LayerlineError(STALE_ORDER, f"epoch {order.epoch} is over; this is {self._epoch}")
            self._coordinator, self._epoch, self._heard_at = order.coordinator, order.epoch, time.monotonic()
        with self._request_lock:
            if order.epoch != self._epoch:
                raise LayerlineError(STALE_ORDER, f"epoch {order.epoch} ended while this order waited")
            try:
                yield
            except (MemoryError, torch.OutOfMemoryError):
                raise LayerlineError("OutOfMemory", "a shard has no memory left for its layers") from None
            except RuntimeError as error:
                end_if_device_failed(error, self._probe.backend.device)
                raise

    def _check_wanted(self, order: FencedRequest, still_wanted: Callable[[], bool]) -> None:
        """Later orders wait behind this one, and a recovery with them."""
        if order.epoch != self._epoch or not still_wanted():
            raise LayerlineError(STALE_ORDER, "the order was called off")

    def _phase(self) -> Literal["Empty", "Loading", "Loaded", "Serving", "Standby"]:
        if self._runtimes:
            return "Serving"
        if self._store.loading:
            return "Loading"
        if self._store.holdings:
            return "Loaded"
        return "Standby" if self._standing_by else "Empty"
