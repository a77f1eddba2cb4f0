"""Defines a histogram that takes a whole step's values at once."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector


class BulkHistogram(Collector):
    """Is exported as `prometheus_client.Histogram` is, which takes two locks for every value."""

    def __init__(self, name: str, meaning: str, bounds: Sequence[float], registry: CollectorRegistry) -> None:
        self._name, self._meaning = name, meaning
        self._bounds = [*map(float, bounds), float("inf")]
        self._counts = [0] * len(self._bounds)  # Each counts the values up to its bound.
        self._sum = 0.0
        registry.register(self)

    def observe_all(self, values: list[float]) -> None:
        ordered = sorted(values)
        # The list is replaced whole, so that no scrape sees a bucket that lags behind a lower one.
        self._counts = [
            n + bisect_right(ordered, le) for n, le in zip(self._counts, self._bounds, strict=True)
        ]
        self._sum += sum(values)

    def collect(self) -> Iterator[HistogramMetricFamily]:
        labels = [*map(str, self._bounds[:-1]), "+Inf"]
        buckets = list(zip(labels, self._counts, strict=True))
        yield HistogramMetricFamily(self._name, self._meaning, buckets, self._sum)
