"""What every request passes first: the origins that browsers may call from, and the limit on load."""

import asyncio
import contextlib
import time
from collections import Counter
from itertools import islice

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline.protocol.api_settings import ApiSettings
from layerline_coordinator.api.errors import error_response
from layerline_coordinator.api.middleware.auth import client_of
from layerline_coordinator.interface.engine_client import EngineClient

IS_CROWDED = "layerline.is_crowded"  # a function in the scope's state, which the HTTP server puts there
_RESERVATION = "layerline.share"
# A body that falls this far behind this pace keeps its place only while no other request needs it.
_UPLOAD_GRACE_SECONDS = 10.0
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 16 << 10


class _Load:
    """What the requests that are past the gate hold between them."""

    def __init__(self, engine: EngineClient) -> None:
        self.uploads: set[_Upload] = set()
        self._engine = engine
        self._answers_by_client = Counter[str]()

    @property
    def is_draining(self) -> bool:
        return self._engine.is_draining

    def add(self, client: str, more: int) -> None:
        """Takes the places of stalled uploads if it must. Raises `Overloaded` if there are too few."""
        limit = self._engine.settings.concurrent_requests
        by_client = self._answers_by_client
        fair_share = max(1, limit // (len(by_client) + (client not in by_client)))
        # Other keys cannot shut out one that is within its share. Twice the limit bounds the memory.
        most = 2 * limit if by_client[client] + more <= fair_share else limit
        if more > 0 and (lacking := self._engine.num_reserved_completions + more - most) > 0:
            stalled = list(islice((upload for upload in self.uploads if upload.is_stalled), lacking))
            if len(stalled) < lacking:
                raise LayerlineError(
                    "Overloaded", f"the limit of {limit:,} requests at once has been reached"
                )
            for upload in stalled:
                upload.give_way()
        self._engine.add_reserved_completions(more)
        by_client[client] += more
        if not by_client[client]:
            del by_client[client]


class _Reservation:
    """One request's part of the load."""

    def __init__(self, load: _Load, client: str) -> None:
        self._load = load
        self._client = client
        self._answers = 0

    def resize(self, completions: int) -> None:
        self._load.add(self._client, completions - self._answers)
        self._answers = completions


class _Upload:
    """A request's body on its way in. It is in `uploads` for as long as we wait for the client."""

    def __init__(self, receive: Receive, share: _Reservation, load: _Load) -> None:
        self._receive = receive
        self._share = share
        self._load = load
        self._uploads = load.uploads
        self._due = time.monotonic() + _UPLOAD_GRACE_SECONDS
        self._is_whole = False
        self._timeout = asyncio.timeout(None)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() > self._due

    def give_way(self) -> None:
        """Frees its place at once, and ends the request with a 408."""
        self._uploads.remove(self)
        self._share.resize(0)
        self._timeout.reschedule(0)

    async def receive(self) -> Message:
        if self._is_whole:
            return await self._receive()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as self._timeout:
                self._uploads.add(self)
                try:
                    message = await self._receive()
                finally:
                    has_given_way = self not in self._uploads
                    self._uploads.discard(self)
        if has_given_way:
            raise LayerlineError(
                "BodyTimeout", "the body came too slowly, and another request took its place"
            )
        self._is_whole = not message.get("more_body")
        self._due += len(message.get("body", b"")) / _SLOWEST_UPLOAD_BYTES_PER_SECOND
        if self.is_stalled and self._load.is_draining and not self._is_whole:
            raise LayerlineError("BodyTimeout", "the body came too slowly, and the server is stopping")
        return message


class AdmissionMiddleware:
    """It refuses before the body is read, so that overload costs no memory."""

    def __init__(self, app: ASGIApp, engine: EngineClient) -> None:
        self._app = app
        self._load = _Load(engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        share = scope[_RESERVATION] = _Reservation(self._load, client_of(scope))
        try:
            if (is_crowded := scope.get("state", {}).get(IS_CROWDED)) and is_crowded():
                raise LayerlineError(
                    "Overloaded", "the server has as many requests as its limit on open files allows"
                )
            share.resize(1)
        except LayerlineError as error:
            await error_response(error, scope["path"])(scope, receive, send)
            return
        try:
            await self._app(scope, _Upload(receive, share, self._load).receive, send)
        finally:
            share.resize(0)


def max_completions(settings: ApiSettings) -> int:
    return min(settings.prompts_per_request, settings.concurrent_requests)


def reserve_completions(settings: ApiSettings, scope: Scope, completions: int) -> None:
    """Each answer of a request counts as a request."""
    if completions > (most := max_completions(settings)):
        raise LayerlineError(
            "InvalidRequest", f"it asks for {completions:,} answers, and the limit is {most:,}"
        )
    scope[_RESERVATION].resize(completions)
