"""The tracing variables, sampling, and the intervals of a request's trace."""

import os
import subprocess
import sys

import pytest

from layerline.errors import LayerlineError
from layerline_coordinator.telemetry.request_trace import MAX_INTERVALS, RequestTrace
from layerline_coordinator.telemetry.tracing_config import tracing_from_environment


def test_with_no_endpoint_the_sdk_is_not_imported():
    code = (
        "import sys, layerline_coordinator.server.http_server as server\n"
        "assert server.tracing_from_environment() is None\n"
        "assert not {'opentelemetry.sdk', 'opentelemetry.exporter'} & sys.modules.keys()"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    subprocess.run([sys.executable, "-c", code], check=True, env=environment)


@pytest.mark.parametrize(
    ("name", "value"),
    [("OTEL_SDK_DISABLED", "True"), ("OTEL_TRACES_EXPORTER", "none"), ("OTEL_EXPORTER_OTLP_ENDPOINT", "")],
)
def test_it_can_be_turned_off(collector, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert tracing_from_environment() is None


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "localhost:4318"),
        ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://me:hush@localhost:port"),
        ("OTEL_EXPORTER_OTLP_HEADERS", "a=b,Authorization: Bearer hush"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_TRACES_SAMPLER", "sometimes"),
        ("OTEL_TRACES_SAMPLER_ARG", "10"),
        ("OTEL_TRACES_SAMPLER_ARG", "10%"),
        ("OTEL_TRACES_SAMPLER_ARG", "nan"),
        ("OTEL_BSP_SCHEDULE_DELAY", "5s"),
        ("OTEL_SPAN_EVENT_COUNT_LIMIT", "many"),
    ],
)
def test_a_bad_variable_is_refused_by_name(collector, monkeypatch, name, value):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer aGk=, x-team=blue")
    monkeypatch.setenv(name, value)
    with pytest.raises(LayerlineError, match=name) as error:
        tracing_from_environment()
    assert "hush" not in str(error.value)


async def test_a_share_is_sampled_and_the_others_say_that_they_are_not(collector, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0.25")
    tracing = tracing_from_environment()
    traces = [tracing.begin("POST", {}) for _ in range(1000)]
    await tracing.close()
    assert 150 < sum(trace.trace is not None for trace in traces) < 350  # seven standard deviations
    assert all(int(trace.headers["traceparent"][-2:], 16) & 1 == bool(trace.trace) for trace in traces)


async def test_a_pipeline_that_keeps_breaking_makes_a_trace_of_bounded_size(collector):
    tracing = tracing_from_environment()
    trace = tracing.begin("POST", {})
    for _ in range(100):
        trace.trace.hold("ShardLost")
        trace.trace.resume()
    trace.end()
    root = collector.only_child("")
    await tracing.close()
    assert len(collector.under(root.id)) == MAX_INTERVALS
    assert root.attributes["layerline.spans_left_out"] == 100 - MAX_INTERVALS


def test_steps_are_summed_for_each_stage():
    trace = RequestTrace({})
    trace.add_step(1, "decode", 1, 10.0, [1.0, 2.0])
    trace.add_step(1, "decode", 3, 20.0, [4.0, 8.0])
    (work,) = trace.intervals
    assert (work.steps, work.tokens, work.busy, work.arrivals[:2]) == (2, 4, {0: 5, 1: 10}, [10, 11])
