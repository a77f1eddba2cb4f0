"""One replica's coordinator: what the control loop and the HTTP API each ask of it."""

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

if TYPE_CHECKING:
    from layerline_coordinator.telemetry.otlp_exporter import Tracing

log = logging.getLogger(__name__)
KEEP_ALIVE_SECONDS = 5.0
_KEEP_OPENED_SECONDS = 60.0


class Coordinator:
    def __init__(
        self, on_directive: Callable[[Directive], None] = lambda _: None, settings: ApiSettings | None = None
    ) -> None:
        """`settings` hold until a directive brings its own."""
        self._first_settings = settings or ApiSettings()
        # Addresses by name. Local mode sets them, since no plan names a shard that has failed.
        self.failed_shards: dict[str, str] = {}
        self.traffic = Traffic()
        self.tracing: Tracing | None = None
        self._revisions = RevisionManager(self._open, GrpcShardLink, run_check, on_directive)
        self._opening: tuple[ModelLocation, asyncio.Task[Model]] | None = None
        self._keep_opened_until = 0.0
        self._applying = asyncio.Lock()
        self._relay: HandOverRelay | None = None
        self._nudging = asyncio.create_task(self._nudge())

    @property
    def served(self) -> ServedModel | None:
        """The revision that takes new requests."""
        return self._revisions.accepting

    @property
    def revisions(self) -> list[ServedModel]:
        """There are two in an upgrade."""
        return self._revisions.all

    @property
    def settings(self) -> ApiSettings:
        return self.served.settings if self.served else self._first_settings

    @property
    def successor(self) -> str | None:
        return self._relay.address if self._relay else None

    @property
    def would_hold(self) -> bool:
        return not (self.served and self.served.supervisor.up and self.served.engine.scheduler.admitting)

    @property
    def handles(self) -> list[RequestHandle]:
        if self._relay:
            return list(self._relay.handles.values())
        return [ticket for served in self._revisions.all for ticket in served.engine.handles.values()]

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
        async with self._applying:
            if unless_served and self.served:
                return
            if self._relay:
                raise LayerlineError(HANDED_OVER, "this coordinator has handed over to a successor")
            await self._revisions.apply(directive)

    async def hand_over(self, successor: Successor) -> None:
        async with self._applying:
            if self._relay or not self.served:
                return
            await self._revisions.stand_down()
            self._relay = HandOverRelay(successor.address)
            self.served.engine.fail_parked(_stopping())
            requests = self.served.engine.take_all()
            for sequence, ticket in requests:
                self._relay.submit(sequence.remaining_request(self.served.model.revision), ticket)
            log.info("handed %d requests to %s", len(requests), successor.address)

    def require_served(self) -> ServedModel:
        if self.served is None:
            raise LayerlineError("Unavailable", "no model is being served yet")
        return self.served

    def submit(
        self, request: Generation, inbox: OutputQueue | None = None, trace: RequestTrace | None = None
    ) -> RequestHandle:
        if not (self.tracing and request.trace):
            return self._submit(request, inbox, trace)
        span = self.tracing.begin("continue", dict(request.trace))  # it comes from a predecessor
        ticket = self._submit(request, inbox, span.trace)
        ticket.after_close = span.end
        return ticket

    async def close(self) -> None:
        self._nudging.cancel()
        why = _stopping()
        await self._revisions.close(why)
        if self._relay:
            await self._relay.close(why)

    def _submit(
        self, request: Generation, inbox: OutputQueue | None, trace: RequestTrace | None
    ) -> RequestHandle:
        served = self.require_served()
        if request.revision != served.model.revision:
            raise LayerlineError(MODEL_REPLACED, "the model was replaced")
        # Not the API's limit, which may have been lowered since a predecessor took the request.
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
            return self._relay.submit(request, RequestHandle(inbox))
        if trace:
            trace.stages = partial(_stages, served)
        return served.engine.submit(request, inbox, trace)

    async def _open(self, location: ModelLocation) -> Model:
        """The work outlasts a caller who gives up, so that the next call finds it done."""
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

    async def _nudge(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._opening and self._opening[1].done() and time.monotonic() > self._keep_opened_until:
                self._opening = None  # it was refused, or else the lineup has it
            for ticket in self.handles:
                ticket.keep_alive()
            for served in self._revisions.all if self.traffic.draining else ():
                served.engine.fail_stalled()


def _stages(served: ServedModel) -> list[Assignment]:
    plan = served.supervisor.describe().plan
    return plan.stages if plan else []


def _stopping() -> LayerlineError:
    return LayerlineError("Unavailable", "the server is stopping")
