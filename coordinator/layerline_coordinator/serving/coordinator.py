"""One replica's coordinator, which takes directives from the control loop and sequences from the API."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from layerline.errors import HANDED_OVER, MODEL_REPLACED, LayerlineError
from layerline.models.profile import ModelProfile
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.coordinator_state import CoordinatorState, Successor
from layerline.protocol.directive import Directive
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Assignment
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline_coordinator.engine.request_handle import OutputQueue, RequestHandle
from layerline_coordinator.pipeline.shard_link import GrpcShardLink
from layerline_coordinator.serving.hand_over_relay import HandOverRelay
from layerline_coordinator.serving.model import Model, open_model
from layerline_coordinator.serving.revision_manager import RevisionManager
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.serving.traffic_routing import Traffic
from layerline_coordinator.serving.upgrade.generation_check import run_check
from layerline_coordinator.telemetry.request_trace import RequestTrace

if TYPE_CHECKING:  # The OpenTelemetry SDK is slow to import, and most servers never need it.
    from layerline_coordinator.telemetry.otlp_exporter import Tracing

log = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 5.0
_KEEP_OPENED_SECONDS = 60.0


class Coordinator:
    """Routes each sequence to the revision that accepts requests or, after a hand-over, to a successor."""

    def __init__(
        self, on_directive: Callable[[Directive], None] = lambda _: None, settings: ApiSettings | None = None
    ) -> None:
        """`on_directive` is given the directive to save. `settings` hold until one brings its own."""
        self._first_settings = settings or ApiSettings()
        # Local mode puts the addresses of failed shards here, by name, since no plan names those.
        self.failed_shards: dict[str, str] = {}
        self.traffic = Traffic()
        self.tracing: Tracing | None = None
        self._revisions = RevisionManager(self._open, GrpcShardLink, run_check, on_directive)
        self._opening: tuple[ModelLocation, asyncio.Task[Model]] | None = None
        self._keep_opened_until = 0.0
        self._applying = asyncio.Lock()
        self._relay: HandOverRelay | None = None
        self._housekeeping = asyncio.create_task(self._housekeep())

    @property
    def served(self) -> ServedModel | None:
        """The revision that takes new requests."""
        return self._revisions.accepting

    @property
    def revisions(self) -> list[ServedModel]:
        """The revisions that are loaded, of which there are two during an upgrade."""
        return self._revisions.all

    @property
    def settings(self) -> ApiSettings:
        return self.served.settings if self.served else self._first_settings

    @property
    def successor(self) -> str | None:
        """The address of the coordinator that this one has handed over to, if it has."""
        return self._relay.address if self._relay else None

    @property
    def would_hold(self) -> bool:
        """Whether a new request would have to wait for a model, a pipeline or the end of a drain."""
        return not (self.served and self.served.supervisor.up and self.served.engine.scheduler.admitting)

    @property
    def handles(self) -> list[RequestHandle]:
        """The handles of all unfinished sequences, be they run here or relayed."""
        if self._relay:
            return list(self._relay.handles.values())
        return [handle for served in self._revisions.all for handle in served.engine.handles.values()]

    def describe(self) -> CoordinatorState:
        state, traffic = self._revisions.describe(), self.traffic
        return state.model_copy(
            update={
                "phase": "HandedOver" if self._relay else state.phase,
                "routing": traffic.routing,
                "requests": traffic.requests,
                "idle_seconds": traffic.idle_seconds,
            }
        )

    async def open_model(self, location: ModelLocation) -> ModelProfile:
        return (await self._open(location)).profile

    async def apply(self, directive: Directive, *, unless_served: bool = False) -> None:
        """Starts carrying out a directive. With `unless_served`, it does so only if it has had none."""
        async with self._applying:
            if unless_served and self.served:
                return
            if self._relay:
                raise LayerlineError(HANDED_OVER, "this coordinator has handed over to a successor")
            await self._revisions.apply(directive)

    async def hand_over(self, successor: Successor) -> None:
        """Leaves the shards to a successor, which also finishes the running sequences for this one."""
        async with self._applying:
            if self._relay or not self.served:
                return
            await self._revisions.stand_down()
            self._relay = HandOverRelay(successor.address)
            self.served.engine.fail_parked(_stopping())
            requests = self.served.engine.take_all()
            for sequence, handle in requests:
                self._relay.submit(sequence.remaining_request(self.served.model.revision), handle)
            log.info("handed %d requests to %s", len(requests), successor.address)

    def require_served(self) -> ServedModel:
        if self.served is None:
            raise LayerlineError("Unavailable", "no model is being served yet")
        return self.served

    def submit(
        self, request: Generation, outputs: OutputQueue | None = None, trace: RequestTrace | None = None
    ) -> RequestHandle:
        """Queues one sequence, and lowers its `max_tokens` to fit the context.

        Raises `ModelReplaced` if its tokens are those of a revision that no longer takes requests.
        """
        if not (self.tracing and request.trace):
            return self._submit(request, outputs, trace)
        span = self.tracing.begin("continue", dict(request.trace))  # A predecessor began this trace.
        handle = self._submit(request, outputs, span.trace)
        handle.after_close = span.end
        return handle

    async def close(self) -> None:
        """Stops every revision, and fails the unfinished requests as `Unavailable`."""
        self._housekeeping.cancel()
        why = _stopping()
        await self._revisions.close(why)
        if self._relay:
            await self._relay.close(why)

    def _submit(
        self, request: Generation, outputs: OutputQueue | None, trace: RequestTrace | None
    ) -> RequestHandle:
        served = self.require_served()
        if request.revision != served.model.revision:
            raise LayerlineError(MODEL_REPLACED, "the model was replaced")
        # This is the plan's limit, since the API's may have been lowered after a predecessor took the
        # request.
        context = served.supervisor.directive.plan.sizing.context
        request.max_tokens = max(0, min(request.max_tokens, context - len(request.tokens)))
        if (
            not request.tokens
            or not request.max_tokens
            or max(request.tokens) >= served.model.profile.vocabulary
        ):
            raise LayerlineError(
                "InvalidRequest", "the request does not fit the model's context or vocabulary"
            )
        if self._relay:
            request.trace.update(trace.headers if trace else {})
            return self._relay.submit(request, RequestHandle(outputs))
        if trace:
            trace.stages = partial(_stages, served)
        return served.engine.submit(request, outputs, trace)

    async def _open(self, location: ModelLocation) -> Model:
        """Opens a model. The work outlasts a caller who gives up, so that the next call finds it done."""
        for served in self._revisions.all:
            if served.model.revision == location.revision:
                return served.model
        if self._opening is None or self._opening[0] != location:
            self._opening = location, asyncio.create_task(asyncio.to_thread(open_model, location))
        opening, self._keep_opened_until = self._opening, time.monotonic() + _KEEP_OPENED_SECONDS
        try:
            return await asyncio.shield(opening[1])
        except Exception:
            self._opening = None if self._opening is opening else self._opening
            raise

    async def _housekeep(self) -> None:
        """Drops an unused model, wakes waiting readers, and fails stalled sequences while draining."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._opening and self._opening[1].done() and time.monotonic() > self._keep_opened_until:
                self._opening = None  # It was refused, or else a revision holds it by now.
            for handle in self.handles:
                handle.keep_alive()
            for served in self._revisions.all if self.traffic.draining else ():
                served.engine.fail_stalled()


def _stages(served: ServedModel) -> list[Assignment]:
    plan = served.supervisor.describe().plan
    return plan.stages if plan else []


def _stopping() -> LayerlineError:
    return LayerlineError("Unavailable", "the server is stopping")
