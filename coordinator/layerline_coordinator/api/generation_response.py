"""Sends a completion, whole or as server-sent events. A `Formatter` says what they hold."""

import asyncio
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import closing
from statistics import fmean
from typing import Any

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from layerline.errors import LayerlineError
from layerline_coordinator.api.errors import error_body, error_response
from layerline_coordinator.api.request_body import unless_disconnected
from layerline_coordinator.interface.engine_client import OutputStream
from layerline_coordinator.interface.outputs import TokenOutput
from layerline_coordinator.telemetry import metrics
from layerline_coordinator.telemetry.request_trace import CURRENT_TRACE, RequestTrace

_WAITING = ": waiting\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_LARGE = 256  # scores or tokens, whose encoding in one go would hold up other streams
_MAX_UNSENT_EVENTS = 64  # events


class Formatter(ABC):
    """Its methods are called only once the completion has had a piece, and so has settled on a revision."""

    def __init__(self, stream: OutputStream) -> None:
        self.stream = stream

    def begin(self) -> None:  # noqa: B027
        """Before any of the others."""

    @abstractmethod
    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        """From the pieces of each choice."""

    @abstractmethod
    def events(self, output: TokenOutput) -> str: ...

    def ending(self) -> str:
        return ""


class GenerationResponse(Response):
    """Ends the completion as soon as the client hangs up, whether or not anything has been sent."""

    def __init__(self, formatter: Formatter, *, as_events: bool) -> None:
        super().__init__()
        self._formatter, self._stream, self._as_events = formatter, formatter.stream, as_events
        self._created_at = time.monotonic()
        self._failure = ""  # its reason

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._stream):
            try:
                await unless_disconnected(receive, self._answer(scope, receive, send))
            finally:
                self._count()

    def _count(self) -> None:
        stream = self._stream
        finished = stream.choices and all(choice.finish_reason for choice in stream.choices)
        outcome = "failed" if self._failure else "finished" if finished else "abandoned"
        metrics.REQUESTS.labels(outcome).inc()
        if trace := CURRENT_TRACE.get():
            self._describe(trace, outcome)
        if finished:
            metrics.REQUEST_SECONDS.observe(time.monotonic() - self._created_at)
        for choice in stream.choices:
            if choice.num_output_tokens:
                metrics.PROMPT_TOKENS.observe(len(choice.prompt_token_ids))
                metrics.ANSWER_TOKENS.observe(choice.num_output_tokens)
                metrics.CACHED_TOKENS.inc(choice.num_cached_tokens)

    def _describe(self, trace: RequestTrace, outcome: str) -> None:
        trace.error, trace.attributes["layerline.outcome"] = self._failure, outcome
        if choices := self._stream.choices:
            model, firsts = self._stream.model, choices[:: self._stream.request.options.choices]
            trace.attributes |= {
                "gen_ai.response.model": model.name,
                "gen_ai.response.finish_reasons": [
                    choice.finish_reason for choice in choices if choice.finish_reason
                ],
                "gen_ai.usage.input_tokens": sum(len(choice.prompt_token_ids) for choice in firsts),
                "gen_ai.usage.output_tokens": sum(choice.num_output_tokens for choice in choices),
                "layerline.cached_tokens": sum(choice.num_cached_tokens for choice in firsts),
                "layerline.revision": model.revision,
            }

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._stream.start()
            if self._as_events:
                # Before the status line, so that an early failure is a real HTTP error.
                await self._send_events(await self._stream.next(), scope["path"], send)
                return
            response = Response(await self._whole(), media_type="application/json")
        except LayerlineError as error:
            self._failure = error.reason
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    async def _whole(self) -> str:
        stream = self._stream
        completions: list[list[TokenOutput]] = [[] for _ in stream.choices]
        while stream.num_unfinished:
            if output := await stream.next():
                completions[output.choice.index].append(output)
        self._formatter.begin()
        scored = sum(len(outputs) + len(outputs[0].choice.prompt_scores) for outputs in completions)
        if scored * (1 + 4 * (stream.request.options.alternatives or 0)) < _LARGE:
            return _ENCODER.encode(self._formatter.whole(completions))
        return await encode_in_thread(lambda: self._formatter.whole(completions))

    async def _send_events(self, output: TokenOutput | None, path: str, send: Send) -> None:
        async def write(*, more: bool = True) -> None:
            body = "".join(unsent).encode()
            unsent.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        stream, formatter, unsent = self._stream, self._formatter, list[str]()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while output is None:
                unsent.append(_WAITING)
                await write()
                output = await stream.next()
            formatter.begin()
            quiet = True
            while True:
                if output is None:
                    unsent += [_WAITING] * quiet
                    quiet = True
                elif events := (
                    await asyncio.to_thread(formatter.events, output)
                    if output.choice.prompt_scores and output.choice.num_output_tokens == 1
                    else formatter.events(output)
                ):
                    unsent.append(events)
                    quiet = False
                if not stream.num_unfinished:
                    break
                # A write costs more than all the rest, so tokens that came together share one.
                if unsent and (not stream.has_output or len(unsent) >= _MAX_UNSENT_EVENTS):
                    await write()
                output = await stream.next()
            unsent.append(formatter.ending())
        except LayerlineError as error:
            self._failure = error.reason
            unsent.append(sse_event(error_body(error, path)))
        await write(more=False)


def sse_event(data: dict[str, Any]) -> str:
    return f"data: {_ENCODER.encode(data)}\n\n"


async def encode_in_thread(build: Callable[[], object]) -> str:
    """In a thread, by the encoder that is written in Python, since the other would keep the GIL."""
    return await asyncio.to_thread(lambda: "".join(_ENCODER.iterencode(build())))


def best_first(completions: Sequence[Sequence[TokenOutput]]) -> list[Sequence[TokenOutput]]:
    """By the mean log probability of their tokens."""
    return sorted(completions, key=lambda outputs: -fmean(p.score.logprob for p in outputs if p.score))
