"""The routes that export and import saved conversations."""

import asyncio
from typing import Any, Self

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response
from pydantic import model_validator
from starlette.types import Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline_coordinator.api.errors import error_response
from layerline_coordinator.api.keys import STATE_PREFIX
from layerline_coordinator.api.middleware.auth import client_of
from layerline_coordinator.api.openai.chat_fields import ChatFields, Messages
from layerline_coordinator.api.openai.requests import OnePrompt
from layerline_coordinator.api.openapi import json_body
from layerline_coordinator.api.request_body import (
    CLIENT_TIMEOUT_SECONDS,
    body_chunks,
    read_json,
    unless_disconnected,
)
from layerline_coordinator.api.request_fields import CacheSalt
from layerline_coordinator.interface.request import Prompt
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.saved_state.export_import import export_state, import_state

_FILE_TYPE = "application/octet-stream"


class ExportRequest(ChatFields):
    """Either `prompt`, or the fields of a chat."""

    prompt: OnePrompt | None = None
    messages: Messages = []
    cache_salt: CacheSalt | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("give either prompt or messages")
        return self


class _Download(Response):
    """Streams an exported state, and gives the export up if the client hangs up or stops reading."""

    def __init__(self, coordinator: Coordinator, prompt: Prompt, cache_salt: str) -> None:
        super().__init__()
        self._coordinator, self._prompt, self._cache_salt = coordinator, prompt, cache_salt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await unless_disconnected(receive, self._respond(scope, receive, send))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        num_bytes_left = 0

        async def announce(size: int) -> None:
            nonlocal num_bytes_left
            num_bytes_left = size
            headers = [(b"content-type", _FILE_TYPE.encode()), (b"content-length", b"%d" % size)]
            await send({"type": "http.response.start", "status": 200, "headers": headers})

        async def write(data: bytes) -> None:
            nonlocal num_bytes_left
            num_bytes_left -= len(data)
            # Without a timeout, a client that has stopped reading would keep the KV pages.
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                await send({"type": "http.response.body", "body": data, "more_body": num_bytes_left > 0})

        try:
            await export_state(
                self._coordinator, self._prompt, announce, write, client_of(scope), self._cache_salt
            )
        except TimeoutError:
            pass
        except LayerlineError as error:
            # Once the headers are sent, the connection can only close short of the announced length.
            if not num_bytes_left:
                await error_response(error, scope["path"])(scope, receive, send)


def _salt_of(request: Request) -> str:
    """Reads an import's salt from a header, since its body is the file and a query would end up in logs."""
    try:
        return request.headers.get("x-cache-salt", "").encode("latin-1").decode()
    except UnicodeDecodeError:
        raise LayerlineError("InvalidRequest", "the header X-Cache-Salt is not UTF-8 text") from None


def state_routes(coordinator: Coordinator) -> APIRouter:
    routes = APIRouter(tags=["Saved conversations"])
    importing = asyncio.Lock()  # Imports run one at a time, since each is spooled to disk.

    @routes.post(f"{STATE_PREFIX}export", openapi_extra=json_body(ExportRequest))
    async def export(request: Request) -> Response:
        body = await read_json(ExportRequest, request, coordinator.settings)
        return _Download(
            coordinator, body.chat if body.prompt is None else body.prompt, body.cache_salt or ""
        )

    upload: dict[str, Any] = {_FILE_TYPE: {"schema": {"type": "string", "format": "binary"}}}

    @routes.post(
        f"{STATE_PREFIX}import", openapi_extra={"requestBody": {"required": True, "content": upload}}
    )
    async def import_(request: Request) -> Response:
        client, salt = client_of(request.scope), _salt_of(request)
        async with importing:
            imported = await import_state(coordinator, body_chunks(request), client, salt)
        return JSONResponse({"tokens": imported.tokens, "messages": imported.messages})

    return routes
