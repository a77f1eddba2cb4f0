"""Gathers all metrics, and repeats some under the names that TGI's and vLLM's consumers read.

TGI's dashboards read the former, and the Gateway API's Inference Extension the latter.
"""

from collections.abc import Iterator, Mapping

from prometheus_client import PROCESS_COLLECTOR, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily, UnknownMetricFamily
from prometheus_client.registry import Collector

from layerline.protocol.plan import PAGE_TOKENS
from layerline_coordinator.server.metrics.scrape_readings import readings
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.telemetry.metrics import REGISTRY

_ALIASES = {
    "vllm:num_requests_waiting": "layerline_answers_waiting",
    "vllm:num_requests_running": "layerline_answers_running",
    "vllm:kv_cache_usage_perc": "layerline_kv_used_ratio",
    "tgi_queue_size": "layerline_answers_waiting",
    "tgi_batch_current_size": "layerline_answers_running",
    "tgi_request_duration": "layerline_request_seconds",
    "tgi_request_validation_duration": "layerline_preparation_seconds",
    "tgi_request_queue_duration": "layerline_queue_seconds",
    "tgi_request_mean_time_per_token_duration": "layerline_time_between_tokens_seconds",
    "tgi_request_input_length": "layerline_prompt_tokens",
    "tgi_request_generated_tokens": "layerline_answer_tokens",
}
_TGI_FAILURES = {"429": "overloaded", "400": "validation", "500": "generation", "503": "incomplete"}


class Exposition(Collector):
    """Collects the counted metrics, the readings and their aliases for one scrape."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        own = {family.name: family for family in [*REGISTRY.collect(), *readings(self._coordinator)]}
        yield from own.values()
        yield from PROCESS_COLLECTOR.collect()
        yield from (_renamed(own[name], alias) for alias, name in _ALIASES.items() if name in own)
        yield from _tgi_counts(own)
        if capacity := own.get("layerline_kv_capacity_tokens"):
            pages = {
                "block_size": PAGE_TOKENS,
                "num_gpu_blocks": int(capacity.samples[0].value) // PAGE_TOKENS,
            }
            info = GaugeMetricFamily("vllm:cache_config_info", "The KV pool's pages.", labels=list(pages))
            info.add_metric(list(map(str, pages.values())), 1)
            yield info


def _renamed(family: Metric, name: str) -> Metric:
    alias = Metric(name, f"As {family.name}.", family.type)
    alias.samples = [s._replace(name=name + s.name.removeprefix(family.name)) for s in family.samples]
    return alias


def _tgi_counts(own: Mapping[str, Metric]) -> Iterator[Metric]:
    """Yields TGI's request counts. They are untyped, since a counter's name would get `_total` added."""
    ended = {sample.labels["outcome"]: sample.value for sample in own["layerline_requests"].samples}
    yield UnknownMetricFamily("tgi_request_count", "Requests that have ended.", sum(ended.values()))
    yield UnknownMetricFamily("tgi_request_success", "Those that finished.", ended["finished"])
    failures = UnknownMetricFamily("tgi_request_failure", "Errors.", labels=["err"])
    for status, name in _TGI_FAILURES.items():
        failures.add_metric(
            [name], sum(s.value for s in own["layerline_errors"].samples if s.labels["status"] == status)
        )
    yield failures
