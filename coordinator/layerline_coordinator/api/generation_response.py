"""Sends a completion, whole or as server-sent events. A `Format` says what they hold."""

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
from layerline_coordinator.api.middleware.tracing import journey_of
from layerline_coordinator.api.request_body import unless_hung_up
from layerline_coordinator.serving.request_stream import Completion, Piece
from layerline_coordinator.telemetry import metrics
from layerline_coordinator.telemetry.request_trace import Journey

_WAITING = ": waiting\n\n"
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_ENCODER = json.JSONEncoder(separators=(",", ":"))
_LARGE = 256  # scores or tokens, whose encoding in one go would hold up other streams
_MOST_UNSENT = 64  # events


class Format(ABC):
    """Its methods are called only once the completion has had a piece, and so has settled on a revision."""

    def __init__(self, completion: Completion) -> None:
        self.completion = completion

    async def begin(self) -> None:  # noqa: B027
        """Before any of the others."""

    @abstractmethod
    def whole(self, answers: Sequence[Sequence[Piece]]) -> object:
        """From the pieces of each choice."""

    @abstractmethod
    def events(self, piece: Piece) -> str: ...

    def ending(self) -> str:
        return ""


class Reply(Response):
    """Ends the completion as soon as the client hangs up, whether or not anything has been sent."""

    def __init__(self, form: Format, *, stream: bool) -> None:
        super().__init__()
        self._form, self._completion, self._stream = form, form.completion, stream
        self._failure = ""  # its reason

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._completion.journey = journey_of(scope)
        with closing(self._completion):
            try:
                await unless_hung_up(receive, self._answer(scope, receive, send))
            finally:
                self._count()

    def _count(self) -> None:
        completion = self._completion
        finished = completion.choices and all(choice.ending for choice in completion.choices)
        outcome = "failed" if self._failure else "finished" if finished else "abandoned"
        metrics.REQUESTS.labels(outcome).inc()
        if completion.journey:
            self._describe(completion.journey, outcome)
        if finished:
            metrics.REQUEST_SECONDS.observe(time.monotonic() - completion.created)
        for choice in completion.choices:
            if choice.length:
                metrics.PROMPT_TOKENS.observe(len(choice.prompt.tokens))
                metrics.ANSWER_TOKENS.observe(choice.length)
                metrics.CACHED_TOKENS.inc(choice.cached_tokens)

    def _describe(self, journey: Journey, outcome: str) -> None:
        journey.error, journey.attributes["layerline.outcome"] = self._failure, outcome
        if choices := self._completion.choices:
            model, firsts = self._completion.served.model, choices[:: self._completion.job.options.choices]
            journey.attributes |= {
                "gen_ai.response.model": model.name,
                "gen_ai.response.finish_reasons": [choice.ending for choice in choices if choice.ending],
                "gen_ai.usage.input_tokens": sum(len(choice.prompt.tokens) for choice in firsts),
                "gen_ai.usage.output_tokens": sum(choice.length for choice in choices),
                "layerline.cached_tokens": sum(choice.cached_tokens for choice in firsts),
                "layerline.revision": model.revision,
            }

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._completion.start()
            if self._stream:
                # Before the status line, so that an early failure is a real HTTP error.
                await self._send_events(await self._completion.next(), scope["path"], send)
                return
            response = Response(await self._whole(), media_type="application/json")
        except LayerlineError as error:
            self._failure = error.reason
            response = error_response(error, scope["path"])
        await response(scope, receive, send)

    async def _whole(self) -> str:
        completion = self._completion
        answers: list[list[Piece]] = [[] for _ in completion.choices]
        while completion.open:
            if piece := await completion.next():
                answers[piece.choice.index].append(piece)
        await self._form.begin()
        scored = sum(len(pieces) + len(pieces[0].choice.prompt_scores) for pieces in answers)
        if scored * (1 + 4 * (completion.job.options.alternatives or 0)) < _LARGE:
            return _ENCODER.encode(self._form.whole(answers))
        return await encoded_aside(lambda: self._form.whole(answers))

    async def _send_events(self, piece: Piece | None, path: str, send: Send) -> None:
        async def write(*, more: bool = True) -> None:
            body = "".join(unsent).encode()
            unsent.clear()
            await send({"type": "http.response.body", "body": body, "more_body": more})

        completion, form, unsent = self._completion, self._form, list[str]()
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while piece is None:
                unsent.append(_WAITING)
                await write()
                piece = await completion.next()
            await form.begin()
            quiet = True
            while True:
                if piece is None:
                    unsent += [_WAITING] * quiet
                    quiet = True
                elif events := (
                    await asyncio.to_thread(form.events, piece)
                    if piece.token.prompt_scores
                    else form.events(piece)
                ):
                    unsent.append(events)
                    quiet = False
                if not completion.open:
                    break
                # A write costs more than all the rest, so tokens that came together share one.
                if unsent and (not completion.ready or len(unsent) >= _MOST_UNSENT):
                    await write()
                piece = await completion.next()
            unsent.append(form.ending())
        except LayerlineError as error:
            self._failure = error.reason
            unsent.append(event(error_body(error, path)))
        await write(more=False)


def event(data: dict[str, Any]) -> str:
    return f"data: {_ENCODER.encode(data)}\n\n"


async def encoded_aside(build: Callable[[], object]) -> str:
    """In a thread, by the encoder that is written in Python, since the other would keep the GIL."""
    return await asyncio.to_thread(lambda: "".join(_ENCODER.iterencode(build())))


def best_first(answers: Sequence[Sequence[Piece]]) -> list[Sequence[Piece]]:
    """By the mean log probability of their tokens."""
    return sorted(answers, key=lambda pieces: -fmean(p.token.score.logprob for p in pieces if p.token.score))
