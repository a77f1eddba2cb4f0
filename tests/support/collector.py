"""An OTLP receiver on loopback."""

import contextlib
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from support.processes import eventually


@dataclass
class Span:
    """One span as the collector received it."""

    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    failed: bool
    attributes: dict
    resource: dict


def _value(held):
    value = getattr(held, held.WhichOneof("value"))
    return list(map(_value, value.values)) if held.HasField("array_value") else value


def _attributes(owner):
    return {pair.key: _value(pair.value) for pair in owner.attributes}


class Collector:
    """Keeps the export requests that it receives, and decodes their spans."""

    def __init__(self, url):
        self.environment = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        self.bodies = []

    @property
    def spans(self):
        return [
            Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.code == Status.STATUS_CODE_ERROR,
                _attributes(span),
                _attributes(group.resource),
            )
            for body in list(self.bodies)
            for group in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in group.scope_spans
            for span in scope.spans
        ]

    def under(self, parent):
        return sorted((span for span in self.spans if span.parent == parent), key=lambda span: span.start)

    def only_child(self, parent):
        """Waits for it. A span is sent after its own children."""
        (span,) = eventually(lambda: self.under(parent))
        return span


@contextlib.contextmanager
def collecting(*, silent=False):
    """A silent one takes what is sent, and never answers."""
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            collector.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            if silent:
                over.wait()
            else:
                self.send_response(200)
                self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        collector = Collector(f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            over.set()
            server.shutdown()
