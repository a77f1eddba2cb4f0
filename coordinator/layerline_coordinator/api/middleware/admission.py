"""Limits the completions in progress, and refuses further requests with a 429."""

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

IS_CROWDED = "layerline.is_crowded"  # The HTTP server puts a function under this key in the scope's state.
_RESERVATION = "layerline.reservation"
# A body that falls this far behind this pace keeps its place only while no other request needs it.
_UPLOAD_GRACE_SECONDS = 10.0
_SLOWEST_UPLOAD_BYTES_PER_SECOND = 16 << 10


class _AdmittedLoad:
    """The completions that admitted requests have reserved, by API key, and their unfinished uploads."""

    def __init__(self, engine: EngineClient) -> None:
        self.uploads: set[_Upload] = set()
        self._engine = engine
        self._num_completions_by_client = Counter[str]()

    @property
    def is_draining(self) -> bool:
        return self._engine.is_draining

    def add(self, client: str, change: int) -> None:
        """Changes a client's reservations, evicting stalled uploads if it must, or raises `Overloaded`."""
        limit = self._engine.settings.concurrent_requests
        by_client = self._num_completions_by_client
        fair_share = max(1, limit // (len(by_client) + (client not in by_client)))
        # Other keys cannot shut out one that is within its share. Twice the limit bounds the memory.
        ceiling = 2 * limit if by_client[client] + change <= fair_share else limit
        if change > 0 and (lacking := self._engine.num_reserved_completions + change - ceiling) > 0:
            stalled = list(islice((upload for upload in self.uploads if upload.is_stalled), lacking))
            if len(stalled) < lacking:
                raise LayerlineError(
                    "Overloaded", f"the limit of {limit:,} requests at once has been reached"
                )
            for upload in stalled:
                upload.evict()
        self._engine.add_reserved_completions(change)
        by_client[client] += change
        if not by_client[client]:
            del by_client[client]


class _Reservation:
    """The number of completions that one request counts for."""

    def __init__(self, load: _AdmittedLoad, client: str) -> None:
        self._load = load
        self._client = client
        self._num_completions = 0

    def resize(self, num_completions: int) -> None:
        self._load.add(self._client, num_completions - self._num_completions)
        self._num_completions = num_completions


class _Upload:
    """A request's body on its way in. It is in `uploads` for as long as the server waits for the client."""

    def __init__(self, receive: Receive, reservation: _Reservation, load: _AdmittedLoad) -> None:
        self._receive = receive
        self._reservation = reservation
        self._load = load
        self._uploads = load.uploads
        self._stalls_at = time.monotonic() + _UPLOAD_GRACE_SECONDS
        self._is_whole = False
        self._timeout = asyncio.timeout(None)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() > self._stalls_at

    def evict(self) -> None:
        """Frees the request's reservation at once, and ends the request with a 408."""
        self._uploads.remove(self)
        self._reservation.resize(0)
        self._timeout.reschedule(0)

    async def receive(self) -> Message:
        """Wraps the ASGI `receive`. Raises `BodyTimeout` after an eviction, or on a stall while draining."""
        if self._is_whole:
            return await self._receive()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as self._timeout:
                self._uploads.add(self)
                try:
                    message = await self._receive()
                finally:
                    was_evicted = self not in self._uploads
                    self._uploads.discard(self)
        if was_evicted:
            raise LayerlineError(
                "BodyTimeout", "the body came too slowly, and another request took its place"
            )
        self._is_whole = not message.get("more_body")
        self._stalls_at += len(message.get("body", b"")) / _SLOWEST_UPLOAD_BYTES_PER_SECOND
        if self.is_stalled and self._load.is_draining and not self._is_whole:
            raise LayerlineError("BodyTimeout", "the body came too slowly, and the server is stopping")
        return message


class AdmissionMiddleware:
    """Admits a POST request or refuses it, before its body is read, so that overload costs no memory."""

    def __init__(self, app: ASGIApp, engine: EngineClient) -> None:
        self._app = app
        self._load = _AdmittedLoad(engine)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        reservation = scope[_RESERVATION] = _Reservation(self._load, client_of(scope))
        try:
            if (is_crowded := scope.get("state", {}).get(IS_CROWDED)) and is_crowded():
                raise LayerlineError(
                    "Overloaded", "the server has as many requests as its limit on open files allows"
                )
            reservation.resize(1)
        except LayerlineError as error:
            await error_response(error, scope["path"])(scope, receive, send)
            return
        try:
            await self._app(scope, _Upload(receive, reservation, self._load).receive, send)
        finally:
            reservation.resize(0)


def max_completions(settings: ApiSettings) -> int:
    """Returns the most completions that one request may ask for."""
    return min(settings.prompts_per_request, settings.concurrent_requests)


def reserve_completions(settings: ApiSettings, scope: Scope, num_completions: int) -> None:
    """Makes an admitted request count once for each of its completions, or raises if it has too many."""
    if num_completions > (ceiling := max_completions(settings)):
        raise LayerlineError(
            "InvalidRequest", f"it asks for {num_completions:,} answers, and the limit is {ceiling:,}"
        )
    scope[_RESERVATION].resize(num_completions)
