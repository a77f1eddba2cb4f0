"""Reads a request's body within the limits on size and time, and notices when the client hangs up."""

import asyncio
import codecs
import gc
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from layerline.errors import LayerlineError
from layerline.protocol.api_settings import ApiSettings
from layerline.quantity import format_bytes
from layerline_coordinator.api.errors import invalid_request
from layerline_coordinator.api.json_text import without_lone_surrogates

CLIENT_TIMEOUT_SECONDS = 60.0
_SMALL_BYTES = 32 << 10
_large_bodies = ThreadPoolExecutor(1, "body")
ResultT = TypeVar("ResultT")
BodyT = TypeVar("BodyT", bound=BaseModel)


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    """Yields the body as it arrives. Raises if the client hangs up or falls silent."""
    chunks = request.stream()
    while True:
        try:
            # Without a timeout, a silent client would keep its reservation for good.
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                chunk = await anext(chunks, None)
        except ClientDisconnect:
            raise LayerlineError("InvalidRequest", "the body was cut short") from None
        except TimeoutError:
            raise LayerlineError(
                "BodyTimeout", f"no more of the body came for {CLIENT_TIMEOUT_SECONDS:g} s"
            ) from None
        if chunk is None:
            return
        yield chunk


async def read_body(request: Request, settings: ApiSettings) -> bytes:
    body, limit = bytearray(), settings.payload_bytes
    async for chunk in body_chunks(request):
        body += chunk
        if len(body) > limit:
            raise LayerlineError("BodyTooLarge", f"the body is over {format_bytes(limit)}")
    return bytes(body)


async def read_json(kind: type[BodyT], request: Request, settings: ApiSettings) -> BodyT:
    """Reads and validates a JSON body, whatever its Content-Type says, since `curl -d` calls JSON a form."""
    body = (await read_body(request, settings)).removeprefix(codecs.BOM_UTF8)
    if len(body) < _SMALL_BYTES:
        return _parsed(kind, body)
    return await asyncio.get_running_loop().run_in_executor(_large_bodies, _parsed, kind, body)


def _parsed(kind: type[BodyT], body: bytes) -> BodyT:
    body = without_lone_surrogates(body)
    # The parser keeps the GIL. For a body of many small lists, the collector would take most of that time.
    gc.disable()
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise invalid_request(error) from None
    finally:
        gc.enable()


async def unless_disconnected(receive: Receive, work: Coroutine[Any, Any, ResultT]) -> ResultT | None:
    """Returns the result of `work`, or cancels it and returns None if the client hangs up first."""

    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    async with asyncio.TaskGroup() as tasks:
        working = tasks.create_task(work)
        watching = tasks.create_task(hang_up())
        working.add_done_callback(lambda _: watching.cancel())
    return None if working.cancelled() else working.result()
