"""Holds the bulk histogram to the text that the Prometheus client gives for the same values."""

import random

from prometheus_client import CollectorRegistry, Histogram, generate_latest

from layerline_coordinator.telemetry import metrics
from layerline_coordinator.telemetry.bulk_histogram import BulkHistogram


def test_it_is_exported_as_the_client_s_own_histogram_is():
    ours, theirs, bounds = CollectorRegistry(), CollectorRegistry(), metrics._SECONDS
    bulk = BulkHistogram("gap_seconds", "Gaps.", bounds, ours)
    single = Histogram("gap_seconds", "Gaps.", buckets=bounds, registry=theirs)
    rng = random.Random(0)
    for count in (0, 1, 50, 7):
        # Powers of two sum exactly, and some are a bucket's bound.
        values = [2.0 ** rng.randint(-9, 11) for _ in range(count)]
        bulk.observe_all(values)
        for value in values:
            single.observe(value)
        assert generate_latest(ours) == generate_latest(theirs)
