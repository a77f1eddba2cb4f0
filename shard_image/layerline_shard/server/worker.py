"""A shard's state, and how control requests and steps change it. It knows nothing of the gRPC server."""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal

import grpc
import torch

from layerline.errors import STALE_ORDER, LayerlineError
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
from layerline_shard.server.device_links import DeviceLinks
from layerline_shard.server.epoch_fence import EpochFence
from layerline_shard.server.fair_lock import FairLock, IdleDeviceLock
from layerline_shard.server.stage_runtime import StageRuntime
from layerline_shard.server.step_collector import StepCollector, overlaps_steps
from layerline_shard.server.step_streams import NextStageLink, ResultStream
from layerline_shard.weights.disk_cache.tensor_cache import DiskCache
from layerline_shard.weights.table_room import TableRoom

_NOT_LOADED = "this shard has not loaded those layers"


class Worker:
    """Carries out a coordinator's requests and steps, on the models that this process holds.

    A request that changes what serves carries an epoch, and is refused once a later epoch has been seen.
    Those requests run one at a time, while steps go on beside them. `on_ready` is told whether the shard is
    serving or standing by.
    """

    def __init__(
        self,
        probe: Probe,
        cache: DiskCache | None = None,
        on_ready: Callable[[bool], None] = lambda _: None,
        device_worker_ports: tuple[int, ...] = (),
        device_links: DeviceLinks | None = None,
    ) -> None:
        self.device_links = device_links
        self._probe = probe
        self._device_worker_ports = device_worker_ports
        self._on_ready = on_ready
        self._incarnation = uuid.uuid4().hex
        self.stopping = False

        self._fence = EpochFence()
        self._step_lock = FairLock()

        self._table_room = TableRoom(cache, probe.capabilities.machine)
        self._store = ModelStore(
            probe.backend,
            cache,
            IdleDeviceLock(self._step_lock, probe.backend.device),
            probe.capabilities.host,
        )
        # The key is the revision, of which there are two late in an upgrade. The dictionary is replaced and
        # never mutated, so that any thread may read it.
        self._runtimes: dict[str, StageRuntime] = {}
        self._standing_by = False
        # A revision has a rendezvous from the request to listen until the request to activate.
        self._rendezvous: dict[str, Rendezvous] = {}

    def describe(self, caller: Caller) -> ShardState:
        """Returns the shard's state. A coordinator's call also counts as a sign that it needs the shard."""
        if caller.coordinator:
            self._fence.note_call()
        store, fetches = self._store, self._store.fetches
        return ShardState(
            incarnation=self._incarnation,
            certificates=tls.fingerprint(),
            capabilities=self._probe.capabilities,
            memory=self._probe.memory(),
            coordinator=self._fence.coordinator,
            epoch=self._fence.epoch,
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
            disk=self._table_room.latest(),
            companions=self._device_worker_ports,
            team_tls=True,
            source_tls=True,
            cache_groups=True,
            sequence_slots=True,
        )

    @property
    def needed(self) -> bool:
        """Whether the shard holds layers for a coordinator that is still in touch."""
        return bool(self._store.holdings) and self._fence.in_touch

    def load(self, request: LoadRequest, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Loads layers beside those that serve. If the rank has changed, it first drops the revision."""
        with self._fenced(request):
            if (held := self._store.get(request.revision)) and held.architecture.rank != request.rank:
                self._set_runtime(request.revision, None)
                self._store.forget(request.revision)
            self._store.load(request, partial(self._fence.check_wanted, request, still_wanted))

    def prefetch(self, request: PrefetchRequest, still_wanted: Callable[[], bool] = lambda: True) -> None:
        """Fetches tensors into the disk cache. It needs no epoch, and does not wait for other requests."""

        def check() -> None:
            if self._fence.epoch < 0 or not still_wanted():
                raise LayerlineError(STALE_ORDER, "the request was called off")

        self._store.prefetch(request, check)

    def release(self, request: ReleaseRequest) -> None:
        """Frees what the request does not keep, after stopping any stage that uses it."""
        with self._fenced(request):
            kept = {layer for layers in request.keep for layer in layers.indices}
            for revision, runtime in self._runtimes.items():
                spared = (
                    kept.issuperset(runtime.stage.layers)
                    if revision == request.revision
                    else revision in request.beside
                )
                if not spared:
                    self._set_runtime(revision, None)
            self._store.release(request)

    def listen(self, request: FencedRequest, host: str) -> RendezvousAddress:
        """Opens a port for the other ranks of a tensor-parallel group, which `activate` then admits."""
        with self._fenced(request):
            if unused := self._rendezvous.get(request.revision):
                unused.close()
            rendezvous = self._rendezvous[request.revision] = Rendezvous(host)
            return rendezvous.address

    def activate(self, request: ActivateRequest) -> None:
        """Makes loaded layers the revision's stage under the request's epoch, or stands by.

        The stage connects to its other ranks and to the next stage before it replaces the previous one.
        """
        with self._fenced(request):
            if request.layers is None:
                self._set_runtime(request.revision, None, standing_by=True)
                return
            model, layers = self._store.get(request.revision), request.layers.indices
            rank, ranks = (request.team.rank, len(request.team.doors)) if request.team else (0, 1)
            part = model and model.holds(layers) and (model.architecture.rank, model.architecture.ranks)
            if not model or part != (rank, ranks):
                raise LayerlineError(STALE_ORDER, _NOT_LOADED)
            model.check_range(layers)
            if not rank and bool(request.next_address) == (layers.stop == model.architecture.layers):
                raise LayerlineError("InvalidLayers", "every stage but the last needs a next one")
            backend = self._probe.backend
            proposer = None if request.next_address else self._store.proposer(request.revision)
            runtime = StageRuntime(
                Stage(
                    request.name,
                    request.epoch,
                    model,
                    layers,
                    backend,
                    request.threads,
                    proposer,
                    # A coordinator of release 0.1.0 sends these with the model instead.
                    prefill_threads=request.prefill_threads or model.options.prefill_threads,
                    decode_threads=request.decode_threads or model.options.decode_threads,
                )
            )
            if request.team:
                runtime.mesh = self._connect_ranks(request, request.team)
                model.connect_tp_group(runtime.mesh)
            if request.next_address:
                runtime.next = NextStageLink(
                    request.next_address,
                    request.detection_seconds,
                    lambda message: runtime.send_result(StepResult(error=message)),
                    self.device_links,
                )
                runtime.stage.hand_over = runtime.next.device_link.put if runtime.next.device_link else None
            if overlaps_steps(backend) and not request.team:  # Ranks wait for each other within a step.
                runtime.collector = StepCollector(backend.device)
            self._set_runtime(request.revision, runtime)
            if runtime.is_follower:
                threading.Thread(target=runtime.follow, args=(self._step_lock,), daemon=True).start()

    def pull(self, request: PullPagesRequest, still_wanted: Callable[[], bool]) -> None:
        """Copies KV pages and slots of state from another shard, under the same numbers."""
        with self._fenced(request), dial_shard(request.source_address) as channel:
            model = self._with_kv(request.revision, request.layers)
            try:
                copies = ShardStub(channel).ReadPages(pack(model.kv.prepare_pull(request)))
                for pages in interruptible(copies, partial(self._fence.check_wanted, request, still_wanted)):
                    model.kv.write(pages)
            except grpc.RpcError as error:
                raise as_error(error, f"the shard at {request.source_address}") from None

    def read_pages(self, request: PullPagesRequest) -> Iterator[Pages]:
        """Yields pages and slots for another shard's `pull`.

        Steps go on meanwhile. The coordinator knows which of them they write, and has those copied again.
        """
        yield from self._with_kv(request.revision, request.layers).kv.read(request)

    def read_rows(self, request: ReadRowsRequest) -> Chunk:
        """Returns one cache's KV or state for a conversation that is being saved."""
        model = self._with_kv(request.revision, [request.layer])
        return Chunk(data=model.kv.read_rows(request))

    @contextmanager
    def attached(self, epoch: int, results: ResultStream) -> Iterator[None]:
        """Sends the results of `epoch` to `results` until the block ends, and refuses other coordinators."""
        with self._fence.lock:
            if not (runtime := self._runtime_of(epoch)):
                raise LayerlineError(STALE_ORDER, f"this shard is not a stage of epoch {epoch}")
            results.greeting = runtime.greeting()
            runtime.results, runtime.attached_by = results, self._fence.coordinator
        try:
            yield
        finally:
            self.detach(results)

    def detach(self, results: ResultStream) -> None:
        """Closes `results`, and disconnects the tensor-parallel group of the stage that it served."""
        with self._fence.lock:
            for runtime in self._runtimes.values():
                if runtime.results is results:
                    runtime.results, runtime.attached_by = None, ""
                    runtime.leave_tp_group()
        results.close()

    def step(self, step: Step) -> bool:
        """Runs or queues a step, and passes it on, to the next stage or as a result to the coordinator.

        It returns False, having touched nothing, if this shard does not lead a stage of the step's epoch, or
        if the step names a buffer that is gone or never was.
        """
        received = None
        if name := step.activations_buffer:
            received = self.device_links.take(name) if self.device_links else None
            if received is None:
                return False
        with self._step_lock:
            if not (runtime := self._runtime_of(step.epoch)) or runtime.is_follower:
                return False
            end = runtime.start(step, received)
        end()
        return True

    def close(self) -> None:
        self._fence.close()
        for revision in self._runtimes:
            self._set_runtime(revision, None)

    def _runtime_of(self, epoch: int) -> StageRuntime | None:
        return next((runtime for runtime in self._runtimes.values() if runtime.stage.epoch == epoch), None)

    def _set_runtime(self, revision: str, runtime: StageRuntime | None, *, standing_by: bool = False) -> None:
        """Replaces or removes a revision's stage between two steps, and closes the old one's streams."""
        self._leave_tp_group(revision)
        with self._step_lock, self._fence.lock:
            runtimes = dict(self._runtimes)
            old = runtimes.pop(revision, None)
            self._runtimes, self._standing_by = (
                runtimes | ({revision: runtime} if runtime else {}),
                standing_by,
            )
        if old:
            old.close()
        self._on_ready(bool(self._runtimes) or standing_by)

    def _connect_ranks(self, request: ActivateRequest, config: RankConfig) -> SocketMesh:
        if not (rendezvous := self._rendezvous.pop(request.revision, None)):
            raise LayerlineError(STALE_ORDER, "this shard was not told to listen for the other ranks")
        self._leave_tp_group(request.revision)
        return rendezvous.connect(config, request.detection_seconds)

    def _leave_tp_group(self, revision: str) -> None:
        if runtime := self._runtimes.get(revision):
            runtime.leave_tp_group()

    def _with_kv(self, revision: str, layers: Sequence[int]) -> ModelRunner:
        """Returns the revision's runner. Raises `STALE_ORDER` unless it has all of `layers`."""
        model = self._store.get(revision)
        if not (model and all(layer in model.layers for layer in layers)):
            raise LayerlineError(STALE_ORDER, _NOT_LOADED)
        return model

    @contextmanager
    def _fenced(self, request: FencedRequest) -> Iterator[None]:
        """Runs the block as `EpochFence.admitting` does, and deals with full or failed devices."""
        with self._fence.admitting(request, lambda: (own.attached_by for own in self._runtimes.values())):
            try:
                yield
            except (MemoryError, torch.OutOfMemoryError):
                raise LayerlineError("OutOfMemory", "a shard has no memory left for its layers") from None
            except RuntimeError as error:
                end_if_device_failed(error, self._probe.backend.device)
                raise

    def _phase(self) -> Literal["Empty", "Loading", "Loaded", "Serving", "Standby"]:
        if self._runtimes:
            return "Serving"
        if self._store.loading:
            return "Loading"
        if self._store.holdings:
            return "Loaded"
        return "Standby" if self._standing_by else "Empty"
