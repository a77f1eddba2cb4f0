"""Forwards whole HTTP requests between replicas, as text, since their tokenizers may differ."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable

import grpc
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline.protocol.proto.layerline_pb2 import HttpHeader, HttpReply, HttpRequest
from layerline.rpc.clients import CoordinatorClient
from layerline.rpc.documents import as_error
from layerline_coordinator.api.errors import error_body, error_response
from layerline_coordinator.api.generation_response import sse_event
from layerline_coordinator.api.keys import STATE_PREFIX
from layerline_coordinator.api.request_body import read_body, unless_disconnected
from layerline_coordinator.serving.coordinator import Coordinator

_FORWARDED = "layerline.forwarded"  # It is a key of the scope, which no client can set.
_GREETING_SECONDS = 2.0
_MAX_QUEUED_REPLIES = 64


class ForwardingMiddleware:
    """Sends a POST request to a successor, a canary or a fallback replica, and else serves it here.

    It is plain ASGI, because Starlette's own middleware class halves the rate of events.
    """

    def __init__(self, app: ASGIApp, coordinator: Coordinator) -> None:
        self._app = app
        self._coordinator = coordinator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        coordinator = self._coordinator
        if scope.get("method") != "POST":
            await self._app(scope, receive, send)
            return
        if coordinator.traffic.overstayed:
            refusal = error_response(LayerlineError("Unavailable", "the server is stopping"), scope["path"])
            await refusal(scope, receive, send)
            return
        with coordinator.traffic.request():
            addresses: list[str]
            # A saved state is too large to forward, and is meant for this replica's own cache.
            if scope["path"].startswith(STATE_PREFIX):
                addresses = []
            elif coordinator.successor:
                addresses = [coordinator.successor]
            else:
                addresses = (
                    []
                    if is_forwarded(scope)
                    else coordinator.traffic.destinations(would_hold=coordinator.would_hold)
                )
            if not addresses:
                await self._app(scope, receive, send)
                return
            try:
                body = await read_body(Request(scope, receive), coordinator.settings)
            except LayerlineError as error:
                await error_response(error, scope["path"])(scope, receive, send)
                return
            request = HttpRequest(path=scope["path"], headers=_packed(scope["headers"]), body=body)
            for address in addresses:
                if await unless_disconnected(receive, _forward(address, request, send)) is not False:
                    return
            await self._app(scope, _with_body(body, receive), send)


def is_forwarded(scope: Scope) -> bool:
    """Returns whether the request came from another replica."""
    return _FORWARDED in scope


async def serve_forwarded(app: ASGIApp, request: HttpRequest) -> AsyncGenerator[HttpReply]:
    """Runs a forwarded request through the application. The first reply is an empty greeting."""
    replies: asyncio.Queue[HttpReply | None] = asyncio.Queue(_MAX_QUEUED_REPLIES)
    scope = {
        "type": "http",
        "method": "POST",
        "path": request.path,
        "query_string": b"",
        "headers": _unpacked(request.headers),
        _FORWARDED: True,
    }

    async def send(message: Message) -> None:
        await replies.put(
            HttpReply(
                status=message.get("status", 0),
                headers=_packed(message.get("headers", ())),
                body=message.get("body", b""),
            )
        )

    async def run() -> None:
        with contextlib.suppress(Exception):  # The application has already sent a 500.
            await app(scope, _with_body(request.body, asyncio.Future), send)
        await replies.put(None)

    running = asyncio.create_task(run())
    try:
        yield HttpReply()
        while reply := await replies.get():
            yield reply
    finally:
        running.cancel()


async def _forward(address: str, request: HttpRequest, send: Send) -> bool:
    """Relays one replica's response. Returns False if nothing was sent, so that another may be tried."""
    client, started, error_event = CoordinatorClient(address), False, b""
    call = client.stub.Answer(request)
    try:
        async with asyncio.timeout(_GREETING_SECONDS):
            await call.read()
        while isinstance(reply := await call.read(), HttpReply):
            if reply.status:
                started, headers = True, _unpacked(reply.headers)
                await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            else:
                await send({"type": "http.response.body", "body": reply.body, "more_body": True})
    except TimeoutError:
        pass
    except grpc.RpcError as error:
        why = as_error(error, "the replica that took this request")
        error_event = sse_event(error_body(why, request.path)).encode()
    finally:
        await client.close()
    if started:
        await send({"type": "http.response.body", "body": error_event})
    return started


def _with_body(body: bytes, afterwards: Receive) -> Receive:
    """Returns a `receive` that replays a body which has been read already."""
    unread = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await afterwards()

    return receive


def _packed(headers: Iterable[tuple[bytes, bytes]]) -> list[HttpHeader]:
    return [HttpHeader(name=name, value=value) for name, value in headers]


def _unpacked(headers: Iterable[HttpHeader]) -> list[tuple[bytes, bytes]]:
    return [(header.name, header.value) for header in headers]
