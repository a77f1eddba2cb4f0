"""The metrics that are counted as things happen. They belong to the process, and so outlast an upgrade."""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from layerline_coordinator.telemetry.bulk_histogram import BulkHistogram

disable_created_metrics()
REGISTRY = CollectorRegistry()
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 900)
_TOKENS = tuple(4**power for power in range(1, 10))


def _counter(name: str, meaning: str, *labels: str) -> Counter:
    return Counter(f"layerline_{name}", meaning, labels, registry=REGISTRY)


def _histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
    return Histogram(f"layerline_{name}", meaning, buckets=buckets, registry=REGISTRY)


REQUESTS = _counter("requests", "Requests to generate that have ended.", "outcome")
ERRORS = _counter("errors", "Errors that clients were sent, in a status or in a stream.", "reason", "status")
REQUEST_SECONDS = _histogram("request_seconds", "Time from a request's body to its last token.")
PREPARATION_SECONDS = _histogram("preparation_seconds", "Time for a request's template, tokens and grammar.")
QUEUE_SECONDS = _histogram("queue_seconds", "Time that a sequence waited to be admitted.")
FIRST_TOKEN_SECONDS = _histogram(
    "time_to_first_token_seconds", "Time from a request's body to its first token."
)
TOKEN_SECONDS = BulkHistogram(
    "layerline_time_between_tokens_seconds",
    "Time between a sequence's steps, over the tokens in one.",
    _SECONDS,
    REGISTRY,
)
PROMPT_TOKENS = _histogram("prompt_tokens", "Tokens in a prompt whose completion began.", _TOKENS)
ANSWER_TOKENS = _histogram("answer_tokens", "Tokens in a completion that began.", _TOKENS)
CACHED_TOKENS = _counter("cached_tokens", "Prompt tokens that came from the prefix cache.")
RECOVERIES = _counter("recoveries", "Pipelines that were put together again after a loss.")
MOVES = _counter("moves", "Planned changes of the pipeline.")
for _outcome in ("finished", "failed", "abandoned"):
    REQUESTS.labels(_outcome)
