"""A shard that turns slow sheds layers."""

import json
import time

import pytest

from e2e.harness import models
from e2e.harness.kubectl import kubectl, until
from e2e.harness.resource import group
from e2e.harness.streams import Streams, undisturbed

COOLDOWN_SECONDS = 3
WINDOW_SECONDS = 10


def layer_counts(resource):
    spans = {
        shard["name"]: shard["layers"] or {"start": 0, "end": 0}
        for shard in resource.cluster_view()["shards"]
    }
    return {name: span["end"] - span["start"] for name, span in spans.items()}


def throughput(streams):
    before = streams.total
    time.sleep(WINDOW_SECONDS)
    return (streams.total - before) / WINDOW_SECONDS


@pytest.mark.long
@pytest.mark.alone
def test_a_shard_cut_to_a_third_of_its_cpu_sheds_layers_and_the_plan_then_stays(site, create):
    resource = create(
        "slow",
        model={"uri": site.upload(models.small())},
        shards=[group("cpu", "800Mi", count=2, limits={"cpu": "600m"})],
        cache={"tokens": 2048},
        rebalance={"enabled": False},
    )
    resource.await_ready()
    expected, even = undisturbed(resource), layer_counts(resource)
    victim = resource.stages()[-1]
    # A resize in place rewrites the container's cgroup, and the shard is not told.
    third = {"name": "shard", "resources": {"limits": {"cpu": "200m"}, "requests": {"cpu": "200m"}}}
    kubectl(
        "patch", "pod", victim, "--subresource=resize", "-p", json.dumps({"spec": {"containers": [third]}})
    )

    def resized():
        return (
            resource.pods()[victim]["status"]["containerStatuses"][0]["resources"]["limits"]["cpu"] == "200m"
        )

    until("the resize", resized)
    with Streams(resource, expected) as streams:
        slowed = throughput(streams)
        assert layer_counts(resource) == even, "rebalancing is off"

        resource.apply(rebalance={"minSamples": 50, "cooldownSeconds": COOLDOWN_SECONDS})
        until("it to shed layers", lambda: layer_counts(resource)[victim] < 0.7 * even[victim])
        resource.await_ready()
        moves = resource.cluster_view()["counters"]["moves"]
        rebalanced = throughput(streams)

        # Long enough to be judged again several times.
        streams.await_tokens(600)
        counters = resource.cluster_view()["counters"]
    print(f"{even} to {layer_counts(resource)}: {slowed:.0f} to {rebalanced:.0f} tokens a second")
    assert rebalanced > 1.15 * slowed
    assert (counters["moves"], counters["recoveries"], counters["recomputed_tokens"]) == (moves, 0, 0)
    assert "Imbalanced" in {reason for reason, _ in resource.events()}
