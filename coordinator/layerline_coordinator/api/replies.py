"""A completion as OpenAI's JSON, whole or as server-sent events."""

import asyncio
import json
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline_coordinator.api.errors import error_body, error_response
from layerline_coordinator.completion import Completion

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """Ends the completion as soon as the client hangs up, whether or not anything has been sent."""

    def __init__(self, completion: Completion, *, chat: bool, stream: bool, usage_event: bool) -> None:
        super().__init__()
        self._completion = completion
        self._chat, self._stream, self._usage_event = chat, stream, usage_event
        kind = "text_completion" if not chat else "chat.completion.chunk" if stream else "chat.completion"
        self._envelope = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": completion.model.name,
            "system_fingerprint": completion.model.revision,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(response: Response) -> None:
            await response(scope, receive, send)

        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            answering.cancel()

        with closing(self._completion):
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(respond, send))
                watching = tasks.create_task(hang_up())
                answering.add_done_callback(lambda _: watching.cancel())

    async def _answer(self, respond: Callable[[Response], Awaitable[None]], send: Send) -> None:
        completion = self._completion
        try:
            # Before the status line, so that an early failure is a real HTTP error.
            piece = await completion.next()
            pieces = [piece or ""]
            while not self._stream and not completion.finish_reason:
                pieces.append(await completion.next() or "")
        except LayerlineError as error:
            await respond(error_response(error))
            return
        if self._stream:
            await self._send_events(piece, send)
            return
        text = "".join(pieces)
        content = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        await respond(JSONResponse(self._with_choice(content, completion.finish_reason) | self._usage()))

    async def _send_events(self, piece: str | None, send: Send) -> None:
        async def write(text: str, *, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        completion = self._completion
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if self._chat:
            await write(_event(self._with_choice({"delta": {"role": "assistant", "content": ""}})))
        try:
            quiet = True
            while True:
                if piece:
                    await write(
                        _event(
                            self._with_choice(
                                {"delta": {"content": piece}} if self._chat else {"text": piece}
                            )
                        )
                    )
                elif piece is None and quiet:
                    await write(": waiting\n\n")
                quiet = piece is None or (quiet and not piece)
                if completion.finish_reason:
                    break
                piece = await completion.next()
        except LayerlineError as error:
            await write(_event(error_body(error)), more=False)
            return
        ending = _event(
            self._with_choice({"delta": {}} if self._chat else {"text": ""}, completion.finish_reason)
        )
        if self._usage_event:
            ending += _event(self._envelope | {"choices": []} | self._usage())
        await write(ending + "data: [DONE]\n\n", more=False)

    def _with_choice(self, content: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        return self._envelope | {
            "choices": [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}]
        }

    def _usage(self) -> dict[str, Any]:
        prompt, answer = self._completion.prompt_tokens, self._completion.completion_tokens
        return {
            "usage": {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
        }


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
