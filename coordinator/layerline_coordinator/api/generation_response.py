"""Sends a request's completions, whole or as server-sent events. A `Formatter` says what they hold."""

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

_KEEP_ALIVE_COMMENT = ": waiting\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ENCODER = json.JSONEncoder(separators=(",", ":"))
# Encoding this many tokens or scores on the event loop would hold up other streams.
_MIN_ITEMS_FOR_A_THREAD = 256
_MAX_UNSENT_EVENTS = 64


class Formatter(ABC):
    """Writes a stream's outputs as one API's reply.

    Its methods are called only after the stream's first output, when the revision is settled.
    """

    def __init__(self, stream: OutputStream) -> None:
        self.stream = stream

    def begin(self) -> None:  # noqa: B027
        """Is called once, before any of the other methods."""

    @abstractmethod
    def whole(self, completions: Sequence[Sequence[TokenOutput]]) -> object:
        """Returns the JSON of a reply that is not streamed, given the outputs of each choice."""

    @abstractmethod
    def events(self, output: TokenOutput) -> str:
        """Returns the server-sent events for one output, which may be none."""

    def last_events(self) -> str:
        """Returns the events that close a stream in which every choice has finished."""
        return ""


class GenerationResponse(Response):
    """Runs a request and sends its reply. It aborts the request as soon as the client hangs up."""

    def __init__(self, formatter: Formatter, *, as_events: bool) -> None:
        super().__init__()
        self._formatter, self._stream, self._as_events = formatter, formatter.stream, as_events
        self._created_at = time.monotonic()
        self._failure_reason = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with closing(self._stream):
            try:
                await unless_disconnected(receive, self._respond(scope, receive, send))
            finally:
                self._record_metrics()

    def _record_metrics(self) -> None:
        stream = self._stream
        finished = stream.choices and all(choice.finish_reason for choice in stream.choices)
        outcome = "failed" if self._failure_reason else "finished" if finished else "abandoned"
        metrics.REQUESTS.labels(outcome).inc()
        if trace := CURRENT_TRACE.get():
            self._annotate_trace(trace, outcome)
        if finished:
            metrics.REQUEST_SECONDS.observe(time.monotonic() - self._created_at)
        for choice in stream.choices:
            if choice.num_output_tokens:
                metrics.PROMPT_TOKENS.observe(len(choice.prompt_token_ids))
                metrics.ANSWER_TOKENS.observe(choice.num_output_tokens)
                metrics.CACHED_TOKENS.inc(choice.num_cached_tokens)

    def _annotate_trace(self, trace: RequestTrace, outcome: str) -> None:
        trace.error, trace.attributes["layerline.outcome"] = self._failure_reason, outcome
        if choices := self._stream.choices:
            model, one_per_prompt = self._stream.model, choices[:: self._stream.request.options.choices]
            trace.attributes |= {
                "gen_ai.response.model": model.name,
                "gen_ai.response.finish_reasons": [
                    choice.finish_reason for choice in choices if choice.finish_reason
                ],
                "gen_ai.usage.input_tokens": sum(len(choice.prompt_token_ids) for choice in one_per_prompt),
                "gen_ai.usage.output_tokens": sum(choice.num_output_tokens for choice in choices),
                "layerline.cached_tokens": sum(choice.num_cached_tokens for choice in one_per_prompt),
                "layerline.revision": model.revision,
            }

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._stream.start()
            if self._as_events:
                # The status line waits for the first output, so that an early failure is a real HTTP error.
                await self._send_events(await self._stream.next(), scope["path"], send)
                return
            response = Response(await self._whole(), media_type="application/json")
        except LayerlineError as error:
            self._failure_reason = error.reason
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    async def _whole(self) -> str:
        stream = self._stream
        completions: list[list[TokenOutput]] = [[] for _ in stream.choices]
        while stream.num_unfinished:
            if output := await stream.next():
                completions[output.choice.index].append(output)
        self._formatter.begin()
        num_tokens = sum(len(outputs) + len(outputs[0].choice.prompt_scores) for outputs in completions)
        if num_tokens * (1 + 4 * (stream.request.options.alternatives or 0)) < _MIN_ITEMS_FOR_A_THREAD:
            return _ENCODER.encode(self._formatter.whole(completions))
        return await encode_in_thread(lambda: self._formatter.whole(completions))

    async def _send_events(self, output: TokenOutput | None, path: str, send: Send) -> None:
        """Streams the reply, starting with `output`. An error from now on can only be an event."""

        async def write(*, more: bool = True) -> None:
            body = "".join(unsent).encode()
            unsent.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        stream, formatter, unsent = self._stream, self._formatter, list[str]()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while output is None:
                unsent.append(_KEEP_ALIVE_COMMENT)
                await write()
                output = await stream.next()
            formatter.begin()
            quiet = True
            while True:
                if output is None:
                    unsent += [_KEEP_ALIVE_COMMENT] * quiet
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
            unsent.append(formatter.last_events())
        except LayerlineError as error:
            self._failure_reason = error.reason
            unsent.append(sse_event(error_body(error, path)))
        await write(more=False)


def sse_event(data: dict[str, Any]) -> str:
    return f"data: {_ENCODER.encode(data)}\n\n"


async def encode_in_thread(build: Callable[[], object]) -> str:
    """Builds and encodes JSON in a thread, with the Python encoder, since the C one would keep the GIL."""
    return await asyncio.to_thread(lambda: "".join(_ENCODER.iterencode(build())))


def best_first(completions: Sequence[Sequence[TokenOutput]]) -> list[Sequence[TokenOutput]]:
    """Sorts completions by the mean log probability of their tokens, the highest first."""
    return sorted(
        completions, key=lambda outputs: -fmean(output.score.logprob for output in outputs if output.score)
    )
