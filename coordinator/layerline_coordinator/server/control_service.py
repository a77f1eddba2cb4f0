"""The coordinator's gRPC service, which the operator, a predecessor and other replicas call."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, closing
from typing import Any

from layerline.errors import LayerlineError
from layerline.key_files import KeyOverrides
from layerline.protocol.coordinator_state import Routing, Successor
from layerline.protocol.directive import Check, Directive
from layerline.protocol.links import SurveyRequest
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.proto import layerline_pb2_grpc as services
from layerline.protocol.proto.layerline_pb2 import Document, Generated, Generation, HttpReply, HttpRequest
from layerline.record import Record
from layerline.rpc import tls
from layerline.rpc.channels import is_called_by_control_plane
from layerline.rpc.documents import CALL_NOT_ALLOWED, REFUSAL, pack, unpack
from layerline.rpc.link_probe import survey_as_coordinator
from layerline_coordinator.api.keys import Keys
from layerline_coordinator.server.app import create_app
from layerline_coordinator.server.replica_forwarding import serve_forwarded
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.upgrade.generation_check import run_check


@asynccontextmanager
async def _control_call(context: Any) -> AsyncIterator[None]:
    """Refuses callers outside the control plane, and turns a `LayerlineError` into a gRPC status."""
    if not is_called_by_control_plane(context):
        await context.abort(*CALL_NOT_ALLOWED)
    try:
        yield
    except LayerlineError as error:
        await context.abort(REFUSAL, error.problem.model_dump_json())


class ControlService(services.CoordinatorServicer):
    """Passes gRPC calls to the coordinator.

    Changes are shielded from cancellation, so that a caller's deadline cannot leave one half made.
    """

    def __init__(self, coordinator: Coordinator, keys: Keys | None = None) -> None:
        self._coordinator = coordinator
        self._keys = keys or Keys()
        # A forwarded request shows its key again, since its first replica may have had older keys.
        self._app = create_app(coordinator, self._keys)

    async def Describe(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            own = {"certificates": tls.fingerprint(), "key_problem": self._keys.problem, "source_tls": True}
            return pack(self._coordinator.describe().model_copy(update=own))

    async def OpenModel(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            return pack(await self._coordinator.open_model(unpack(ModelLocation, request)))

    async def Apply(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            await asyncio.shield(self._coordinator.apply(unpack(Directive, request)))
        return pack(Record())

    async def HandOver(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            await asyncio.shield(self._coordinator.hand_over(unpack(Successor, request)))
        return pack(Record())

    async def Route(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            self._coordinator.traffic.route(unpack(Routing, request))
        return pack(Record())

    async def OverrideKeys(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            self._keys.override(unpack(KeyOverrides, request))
        return pack(Record())

    async def Check(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            await run_check(self._coordinator.require_served(), unpack(Check, request))
        return pack(Record())

    async def Survey(self, request: Document, context: Any) -> Document:
        async with _control_call(context):
            return pack(await survey_as_coordinator(None, unpack(SurveyRequest, request).addresses))

    async def Answer(self, request: HttpRequest, context: Any) -> AsyncIterator[HttpReply]:
        """Serves an HTTP request that another replica forwarded."""
        async with _control_call(context), aclosing(serve_forwarded(self._app, request)) as replies:
            async for reply in replies:
                yield reply

    async def Continue(self, request: Generation, context: Any) -> AsyncIterator[Generated]:
        """Generates the rest of a sequence that a predecessor handed over."""
        # No predecessor can start it again on another revision, and one of release 0.1.0 does not say so.
        request.begun = True
        async with _control_call(context):
            with self._coordinator.traffic.request(), closing(self._coordinator.submit(request)) as handle:
                while True:
                    if token := await handle.next():
                        yield Generated(
                            token=token.id,
                            finish_reason=token.finish_reason,
                            cached=token.cached,
                            score=token.score,
                            prompt_scores=token.prompt_scores,
                        )
                        if token.finish_reason:
                            return
