"""Records the root span of an HTTP request."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from layerline_coordinator.telemetry.request_trace import CURRENT_TRACE

if TYPE_CHECKING:  # The OpenTelemetry SDK is slow to import, and most servers never need it.
    from layerline_coordinator.telemetry.otlp_exporter import Tracing

_CONTEXT = (b"traceparent", b"tracestate")
_TGI_GENERATION_ERROR = 424


class TracingMiddleware:
    """Gives each POST request a root span, while `tracing` returns an exporter."""

    def __init__(self, app: ASGIApp, tracing: "Callable[[], Tracing | None]") -> None:
        self._app = app
        self._tracing = tracing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST" and (tracing := self._tracing()):
            await _call_traced(tracing, self._app, scope, receive, send)
        else:
            await self._app(scope, receive, send)


async def _call_traced(tracing: "Tracing", app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Runs the application inside a span, which continues the trace in the request's headers."""
    given = {name.decode(): value.decode("latin-1") for name, value in scope["headers"] if name in _CONTEXT}
    span, status = tracing.begin(scope["method"], given), 0
    # A replica that the request is forwarded to gets these, and with them the decision whether to sample.
    scope["headers"] = [
        *(header for header in scope["headers"] if header[0] not in _CONTEXT),
        *((name.encode(), value.encode()) for name, value in span.headers.items()),
    ]
    # None is set too, because a request may inherit the context of the last one on its connection.
    CURRENT_TRACE.set(span.trace)
    if not (trace := span.trace):
        await app(scope, receive, send)
        return

    async def send_noting_status(message: Message) -> None:
        nonlocal status
        status = message.get("status", status)
        await send(message)

    try:
        await app(scope, receive, send_noting_status)
    except Exception as error:
        trace.error, status = type(error).__name__, status or 500
        raise
    finally:
        trace.attributes["http.request.method"] = scope["method"]
        if status:
            trace.attributes["http.response.status_code"] = status
        # A path that no route took, here or on another replica, is the client's own text.
        if "route" in scope or status == 200:
            trace.attributes["http.route"] = scope["path"]
            span.rename(f"{scope['method']} {scope['path']}")
        in_stream = status == 200 and bool(trace.error)
        span.end(failed=in_stream or status >= 500 or status == _TGI_GENERATION_ERROR)
