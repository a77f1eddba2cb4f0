"""A shard's state, and how orders and steps change it. Knows nothing of gRPC's server side."""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal

import grpc
import torch

from layerline.errors import SHARD_BUSY, STALE_ORDER, LayerlineError
from layerline.proto.layerline_pb2 import Pages, Step, StepResult
from layerline.proto.layerline_pb2_grpc import ShardStub
from layerline.rpc import OPTIONS, as_error, pack
from layerline.states import (
    ActivateOrder,
    Caller,
    Holding,
    LoadOrder,
    Order,
    Progress,
    PullOrder,
    ReleaseOrder,
    ShardState,
)
from layerline_shard.fair_lock import FairLock
from layerline_shard.fetch_log import FetchLog
from layerline_shard.held_model import HeldModel
from layerline_shard.interruptible import interruptible
from layerline_shard.links import NextStage, Outbox
from layerline_shard.probe import Probe
from layerline_shard.stage import Stage
from layerline_shard.weights import Weights

log = logging.getLogger(__name__)
_COPY_BYTES = 256 << 10  # small enough that its several copies reuse the heap, with no page faults
# A coordinator asks how we are at least once a second.
_ABANDONED_SECONDS = 4.0


class Worker:
    def __init__(self, probe: Probe, on_ready: Callable[[bool], None] = lambda _: None) -> None:
        self._probe = probe
        self._on_ready = on_ready
        self._incarnation = uuid.uuid4().hex
        self.stopping = False

        self._fence = threading.Lock()
        self._coordinator, self._epoch = "", 0
        self._heard_at = -math.inf
        self._ordering = threading.Lock()  # one order at a time
        self._stepping = FairLock()

        self._models: dict[str, HeldModel] = {}
        self._stage: Stage | None = None
        self._next: NextStage | None = None
        self._outbox: Outbox | None = None
        self._attached_by = ""
        self._standing_by = self._loading = False

        self._fetches = FetchLog()

    def describe(self, caller: Caller) -> ShardState:
        if caller.coordinator:
            self._heard_at = time.monotonic()
        return ShardState(
            incarnation=self._incarnation,
            capabilities=self._probe.capabilities,
            memory=self._probe.memory(),
            coordinator=self._coordinator,
            epoch=self._epoch,
            phase=self._phase(),
            stopping=self.stopping,
            holdings=tuple(
                Holding(revision=revision, layers=tuple(sorted(model.layers)))
                for revision, model in list(self._models.items())
                if model.layers
            ),
            progress=self._fetches.progress,
            fetched_bytes=self._fetches.fetched_bytes,
            refetched_bytes=self._fetches.refetched_bytes,
            load_seconds=self._fetches.load_seconds,
        )

    @property
    def needed(self) -> bool:
        """Whether a coordinator would miss this shard."""
        has_layers = any(model.layers for model in list(self._models.values()))
        return has_layers and time.monotonic() - self._heard_at < _ABANDONED_SECONDS

    def load(self, order: LoadOrder, still_wanted: Callable[[], bool] = lambda: True) -> None:
        with self._obeying(order):
            started, backend = time.monotonic(), self._probe.backend
            check = partial(self._check_wanted, order, still_wanted)
            weights = Weights(order.model, backend, check, partial(self._fetches.note, order.revision))
            if order.revision not in self._models:
                self._models[order.revision] = HeldModel(
                    weights.architecture(), backend, weights, self._stepping
                )
            model, layers = self._models[order.revision], order.layers.indices
            if not layers or layers.stop > model.architecture.layers:
                raise LayerlineError("InvalidLayers", f"the model has no layers {order.layers}")
            model.resize_pool(order.pages)
            if missing := model.missing(layers):
                self._fetches.progress = Progress(total=sum(tensor.size for tensor in missing))
            self._loading = bool(missing)
            try:
                model.load(layers, weights)
            finally:
                self._loading = False
            if missing:
                self._fetches.load_seconds = time.monotonic() - started

    def release(self, order: ReleaseOrder) -> None:
        with self._obeying(order):
            kept, model = [layers.indices for layers in order.keep], self._models.get(order.revision)
            stage = self._stage
            if stage and not (stage.model is model and all(any(i in r for r in kept) for i in stage.layers)):
                self._switch(None, None)
            self._models = {order.revision: model} if model else {}
            if model:
                model.keep_only(kept)
                model.resize_pool(order.pages)
            if not kept:
                self._fetches.progress = Progress()

    def activate(self, order: ActivateOrder) -> None:
        with self._obeying(order):
            if order.layers is None:
                self._switch(None, None, standing_by=True)
                return
            model, layers = self._holding(order, order.layers.indices), order.layers.indices
            if bool(order.next_address) == (layers.stop == model.architecture.layers):
                raise LayerlineError("InvalidLayers", "every stage but the last needs a next one")
            stage = Stage(order.name, order.epoch, model, layers, self._probe.backend, order.threads)
            link = None
            if order.next_address:
                link = NextStage(
                    order.next_address,
                    order.detection_seconds,
                    lambda message: self._answer(stage, StepResult(error=message)),
                )
            self._switch(stage, link)

    def pull(self, order: PullOrder, still_wanted: Callable[[], bool]) -> None:
        with self._obeying(order), grpc.insecure_channel(order.source_address, options=OPTIONS) as channel:
            model = self._holding(order, order.layers)
            try:
                copies = ShardStub(channel).ReadPages(pack(order))
                for pages in interruptible(copies, partial(self._check_wanted, order, still_wanted)):
                    model.kv.write(pages)
            except grpc.RpcError as error:
                raise as_error(error, f"the shard at {order.source_address}") from None

    def read_pages(self, order: PullOrder) -> Iterator[Pages]:
        """Steps go on meanwhile. The coordinator knows which pages they write, and has those copied again."""
        model = self._holding(order, order.layers)
        for layer in order.layers:
            count = max(1, _COPY_BYTES // model.kv[layer][0].nbytes)
            for start in range(0, len(order.pages), count):
                yield model.kv.read(layer, order.pages[start : start + count])

    @contextmanager
    def attached(self, epoch: int, outbox: Outbox) -> Iterator[None]:
        with self._fence:
            if not self._stage or self._stage.epoch != epoch:
                raise LayerlineError(STALE_ORDER, f"this shard is no stage of epoch {epoch}")
            self._outbox, self._attached_by = outbox, self._coordinator
        try:
            yield
        finally:
            self.detach(outbox)

    def detach(self, outbox: Outbox) -> None:
        with self._fence:
            if self._outbox is outbox:
                self._outbox, self._attached_by = None, ""
        outbox.put(None)

    def step(self, step: Step) -> bool:
        """False if the step belongs to another epoch, in which case nothing was touched."""
        with self._stepping:
            stage, link = self._stage, self._next
            if stage is None or stage.epoch != step.epoch:
                return False
            try:
                outcome = stage.run(step)
            except Exception as error:
                log.exception("step %d failed", step.id)
                outcome = StepResult(id=step.id, error=f"shard {stage.name} could not run a step: {error}")
            if isinstance(outcome, StepResult):
                self._answer(stage, outcome)
            elif link and link.failure:  # it broke before there was a coordinator attached to tell
                self._answer(stage, StepResult(error=link.failure))
            elif link:
                link.send(outcome)
            return True

    def close(self) -> None:
        self._epoch = -1  # calls off a load
        self._switch(None, None)

    def _answer(self, stage: Stage, result: StepResult) -> None:
        if (outbox := self._outbox) and stage is self._stage:
            outbox.put(result)

    def _switch(self, stage: Stage | None, link: NextStage | None, *, standing_by: bool = False) -> None:
        with self._stepping:
            old_link, self._stage, self._next, self._standing_by = self._next, stage, link, standing_by
            outbox = self._outbox
        if outbox:
            self.detach(outbox)
        if old_link:
            old_link.close()
        self._on_ready(stage is not None or standing_by)

    def _holding(self, order: Order, layers: range | tuple[int, ...]) -> HeldModel:
        model = self._models.get(order.revision)
        if isinstance(layers, range) and model and model.holds(layers):
            return model
        if isinstance(layers, tuple) and model and all(layer in model.layers for layer in layers):
            return model
        raise LayerlineError(STALE_ORDER, "this shard has not loaded those layers")

    @contextmanager
    def _obeying(self, order: Order) -> Iterator[None]:
        with self._fence:
            if self._attached_by not in ("", order.coordinator):
                raise LayerlineError(SHARD_BUSY, "this shard is serving another coordinator")
            rival = order.epoch == self._epoch and order.coordinator != self._coordinator
            if order.epoch < self._epoch or rival:
                raise LayerlineError(STALE_ORDER, f"epoch {order.epoch} is over; this is {self._epoch}")
            self._coordinator, self._epoch, self._heard_at = order.coordinator, order.epoch, time.monotonic()
        with self._ordering:
            if order.epoch != self._epoch:
                raise LayerlineError(STALE_ORDER, f"epoch {order.epoch} ended while this order waited")
            try:
                yield
            except (MemoryError, torch.OutOfMemoryError):
                raise LayerlineError("OutOfMemory", "a shard has no memory left for its layers") from None

    def _check_wanted(self, order: Order, still_wanted: Callable[[], bool]) -> None:
        """Later orders wait behind this one, and a recovery with them."""
        if order.epoch != self._epoch or not still_wanted():
            raise LayerlineError(STALE_ORDER, "the order was called off")

    def _phase(self) -> Literal["Empty", "Loading", "Loaded", "Serving", "Standby"]:
        if self._stage:
            return "Serving"
        if self._loading:
            return "Loading"
        if any(model.layers for model in list(self._models.values())):
            return "Loaded"
        return "Standby" if self._standing_by else "Empty"
