"""Turns request traces into spans, which the SDK's own thread sends to the collector."""

import asyncio
import socket
import threading
import time
from collections.abc import Mapping
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from layerline_coordinator.telemetry.request_trace import Attributes, Interval, RequestTrace, StepsInterval

_LAST_EXPORT_SECONDS = 1.0
_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Starts and exports spans.

    Its provider is not the global one, or FastAPI would add spans that quote exceptions.
    """

    def __init__(self) -> None:
        release = version("layerline")
        own = {"service.name": "layerline", "service.version": release, "host.name": socket.gethostname()}
        resource = Resource.create(own).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("layerline", release)

    def begin(self, name: str, headers: Mapping[str, str]) -> "RootSpan":
        """Starts a span, inside the trace that the W3C headers name if they name one."""
        return RootSpan(self._tracer, name, _W3C.extract(headers))

    async def close(self) -> None:
        """Exports the spans that are left, but waits only briefly for the collector."""
        # The SDK would wait 30 s for a silent collector, and an executor's thread would hold up the exit.
        sending = threading.Thread(target=self._provider.shutdown, daemon=True)
        sending.start()
        await asyncio.to_thread(sending.join, _LAST_EXPORT_SECONDS)


class RootSpan:
    """This coordinator's span for one request. Its `trace` is None if the request is not sampled."""

    def __init__(self, tracer: Tracer, name: str, parent: Context) -> None:
        self._tracer = tracer
        self._began, self._began_ns = time.perf_counter(), time.time_ns()
        self._root = tracer.start_span(name, parent, SpanKind.SERVER, start_time=self._began_ns)
        self.headers: dict[str, str] = {}
        _W3C.inject(self.headers, set_span_in_context(self._root))
        self.trace = RequestTrace(self.headers) if self._root.is_recording() else None

    def rename(self, name: str) -> None:
        self._root.update_name(name)

    def end(self, *, failed: bool = False) -> None:
        """Ends the span, and adds a child for each interval that the trace has recorded."""
        if not (trace := self.trace):
            return
        root, now = self._root, time.perf_counter()
        for interval in trace.intervals:
            if isinstance(interval, StepsInterval):
                self._add_steps(interval, interval.end or now)
            else:
                self._add(root, interval, interval.end or now)
        root.set_attributes(trace.attributes)
        if trace.num_dropped_intervals:
            root.set_attribute("layerline.spans_left_out", trace.num_dropped_intervals)
        if trace.error:
            root.set_attribute("error.type", trace.error)
        if failed:
            root.set_status(StatusCode.ERROR)
        root.end(self._wall_ns(now))

    def _add_steps(self, steps: StepsInterval, end: float) -> None:
        """Adds a phase, and a span for each shard as long as its time in all steps, so the slowest shows."""
        phase = self._add(self._root, Interval(steps.name, steps.start, attributes=_counts(steps)), end)
        for index, stage in enumerate(steps.stages[: len(steps.busy)]):
            start = min(steps.arrivals[min(index, len(steps.arrivals) - 1)], end)
            for shard in stage.ranks:
                attributes: Attributes = {
                    "layerline.shard": shard.name,
                    "layerline.layer_start": stage.layer_range.start,
                    "layerline.layer_end": stage.layer_range.end,
                }
                interval = Interval(f"layers {stage.layer_range}", start, attributes=attributes)
                self._add(phase, interval, min(start + steps.busy[index], end))

    def _add(self, parent: Span, interval: Interval, end: float) -> Span:
        span = self._tracer.start_span(
            interval.name,
            set_span_in_context(parent),
            attributes=interval.attributes,
            start_time=self._wall_ns(interval.start),
        )
        span.end(self._wall_ns(end))
        return span

    def _wall_ns(self, moment: float) -> int:
        return self._began_ns + round((moment - self._began) * 1e9)


def _counts(steps: StepsInterval) -> Attributes:
    return {"layerline.epoch": steps.epoch, "layerline.steps": steps.steps, "layerline.tokens": steps.tokens}
