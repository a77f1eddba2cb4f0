"""Every fault lands while eight clients stream. No request may fail, and no text may differ.

The tests share their resources and run in order. Each leaves its resource Ready.
"""

import json
from contextlib import ExitStack, contextmanager, suppress

import pytest

from e2e.harness import models
from e2e.harness.kubectl import CommandFailed, get, kubectl, until
from e2e.harness.resource import group
from e2e.harness.site import needs_testbed, script
from e2e.harness.streams import Streams, undisturbed

COMMON = {"cache": {"tokens": 2048}, "recovery": {"detectionSeconds": 3}, "rebalance": {"enabled": False}}


def shards(count, **fields):
    """Any one of them could hold the model."""
    return [group("cpu", "800Mi", count=count, **fields)]


@pytest.fixture(scope="module")
def ring(site, create):
    model = {"uri": site.upload(models.small()), "source": site.at_home}
    resource = create("ring", model=model, shards=shards(3), **COMMON)
    settle(resource, 3)
    return resource


@pytest.fixture(scope="module")
def expected(ring):
    texts = undisturbed(ring)
    assert len(set(texts)) == len(texts)
    return texts


def settle(resource, stages, without=()):
    """Status lags a fault, so this also asks the coordinator."""

    def settled(status):
        staged = [shard["pod"] for shard in status["shards"] if "layers" in shard]
        listed = {shard["pod"] for shard in status["shards"]}
        return len(staged) == stages and listed.isdisjoint(without) and resource.stages() == staged

    return resource.await_ready(settled)


def node_of(resource, pod):
    return resource.pods()[pod]["spec"]["nodeName"]


def away_from_home(site, resource):
    """A stage, and its node, that has neither the coordinator nor the operator beside it."""
    nodes = {pod: node_of(resource, pod) for pod in resource.stages()}
    return next((pod, node) for pod, node in nodes.items() if node != site.home)


def growth(resource, before):
    return {name: count - before["counters"][name] for name, count in resource.ring()["counters"].items()}


def await_recovery(resource, before):
    def recovered():
        ring = resource.ring()
        return ring["counters"]["recoveries"] > before["counters"]["recoveries"] and ring

    return until("a recovery", recovered, pause=0.05)


def assert_survivors_fetched_only_new_layers(before, after):
    earlier = {shard["state"]["incarnation"]: shard for shard in before["shards"] if shard["state"]}
    stages = [shard for shard in after["shards"] if shard["layers"] and shard["state"]]
    survivors = [
        (earlier[key], shard) for shard in stages if (key := shard["state"]["incarnation"]) in earlier
    ]
    assert survivors
    for old, new in survivors:
        gained = models.tensors_of_small(new["layers"]) - models.tensors_of_small(old["layers"])
        origins = ("fetched_bytes", "neighbour_bytes", "disk_bytes")
        fetched = sum(new["state"][origin] - old["state"][origin] for origin in origins)
        assert fetched == sum(tensor.size for tensor in gained), new["name"]


@contextmanager
def recovering(resource, expected):
    """For a loss, which the body causes. Recomputed tokens show that it landed in mid-stream."""
    before = resource.ring()
    with Streams(resource, expected) as streams:
        yield
        assert_survivors_fetched_only_new_layers(before, await_recovery(resource, before))
        streams.await_tokens()
    assert growth(resource, before)["recomputed_tokens"] > 0


@contextmanager
def moving(resource, expected):
    """For a planned move: KV is copied, and nothing is computed twice."""
    before = resource.ring()
    with Streams(resource, expected) as streams:
        yield streams
    grown = growth(resource, before)
    assert grown["moves"] and grown["copied_pages"]
    assert (grown["recoveries"], grown["recomputed_tokens"]) == (0, 0)


def kill(resource, pod):
    resource.signal(pod, "SIGKILL")


def await_restart(resource, pod, restarts):
    def restarted():
        (container,) = resource.pods()[pod]["status"]["containerStatuses"]
        return container["restartCount"] >= restarts and container["ready"]

    until(f"{pod} to restart", restarted)


# In this order, because a shard tends to rejoin at the end, and the kubelet delays a second restart.
@pytest.mark.parametrize("position", [2, 1, 0], ids=["last", "middle", "first"])
def test_a_killed_shard(ring, expected, position):
    pods, victim = ring.pods().keys(), ring.stages()[position]
    restarts = ring.pods()[victim]["status"]["containerStatuses"][0]["restartCount"]
    with recovering(ring, expected):
        kill(ring, victim)
    await_restart(ring, victim, restarts + 1)
    settle(ring, 3)
    assert ring.pods().keys() == pods, "a container that restarts is not replaced"


def test_a_deleted_pod(ring, expected):
    victim = ring.stages()[1]
    with moving(ring, expected):
        kubectl("delete", "pod", victim)
        settle(ring, 3, without=[victim])


def test_a_drained_node(site, ring, expected):
    victim, node = away_from_home(site, ring)
    assert until("the budget", lambda: get("pdb/ring")["status"]["disruptionsAllowed"]) == 1
    with moving(ring, expected), site.drained(node, "ring"):
        status = settle(ring, 3, without=[victim])
    assert node not in {shard["node"] for shard in status["shards"]}


def test_a_frozen_process(site, ring, expected):
    victim, node = away_from_home(site, ring)
    pods = ring.pods().keys()
    with recovering(ring, expected):
        ring.signal(victim, "SIGSTOP")
    settle(ring, 3, without=[victim])
    (replacement,) = ring.pods().keys() - pods
    assert node_of(ring, replacement) != node
    assert ("ShardFailed", f"{victim} does not answer") in ring.events()


def test_a_second_death_during_the_recovery(ring, expected):
    first, _, last = ring.stages()
    restarts, before = ring.restarts(), ring.ring()
    with Streams(ring, expected) as streams:
        # Frozen, it is certain to hold up the recovery from the first death until it dies too.
        ring.signal(last, "SIGSTOP")
        kill(ring, first)
        kill(ring, last)
        await_recovery(ring, before)
        streams.await_tokens()
    until("both to restart", lambda: ring.restarts() == restarts + 2)
    settle(ring, 3)


@needs_testbed
def test_a_partition_that_heals(site, ring, expected):
    victim, node = away_from_home(site, ring)
    before = ring.ring()
    with Streams(ring, expected) as streams:
        with site.partitioned(node):
            after = await_recovery(ring, before)
        assert_survivors_fetched_only_new_layers(before, after)
        settle(ring, 3)
        streams.await_tokens()
    assert victim in ring.stages(), "it comes back with its stale KV, and must be given layers again"


@needs_testbed
def test_a_node_powered_off(site, ring, expected):
    victim, node = away_from_home(site, ring)
    assert ring.condition("SurvivesNodeLoss")["status"] == "True"
    with ExitStack() as outage:
        with recovering(ring, expected):
            outage.enter_context(site.powered_off(node))
        status = settle(ring, 3, without=[victim])
        assert node not in {shard["node"] for shard in status["shards"]}
        assert ("Replacing", f"{victim} on {node} does not answer and is given up") in ring.events()
        assert "deletionTimestamp" in ring.pods()[victim]["metadata"], (
            "still Terminating, and in nobody's way"
        )


def test_three_to_two_to_three_to_two_shards(ring, expected):
    for count in (2, 3, 2):
        with moving(ring, expected):
            ring.apply(shards=shards(count))
            status = settle(ring, count)
        assert status["readyShards"] == f"{count}/{count}"


# Before the tests that choose a node: a new operator avoids none for the faults above.
def test_an_operator_restart_in_mid_move(site, ring, expected):
    """Layers come from a neighbour or from disk, so nothing can hold the move, and it may just end first."""
    victim = ring.stages()[0]

    def move_is_decided():
        decision = json.loads(site.read("configmaps/ring-plan-0")["data"]["state.json"])["decision"]
        return not any(
            a["ranks"][0]["name"] == victim and a["layers"] for a in decision["target"]["assignments"]
        )

    with moving(ring, expected) as streams:
        kubectl("delete", "pod", victim, "--wait=false")
        until("the move to be decided", move_is_decided, pause=0.02)
        with site.operator_down():
            streams.await_tokens()
        settle(ring, 2, without=[victim])


def preferring(node):
    preference = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    affinity = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]
    }
    return {"podTemplate": {"spec": {"affinity": {"nodeAffinity": affinity}, "shareProcessNamespace": True}}}


def node_of_the(resource, role):
    """Once the one that it replaces has gone."""
    (pod,) = until(f"one {role}", lambda: len(pods := resource.pods(role)) == 1 and pods)
    return node_of(resource, pod)


def test_a_drain_of_the_coordinators_node(site, ring, expected):
    node = site.nodes[-1]
    with Streams(ring, expected) as streams:
        ring.apply(coordinator=preferring(node)).await_ready()
        assert node_of_the(ring, "coordinator") == node
        with site.drained(node, "ring"):
            settle(ring, 2)
        assert node_of_the(ring, "coordinator") != node
        streams.await_tokens()


@needs_testbed
def test_a_lost_node_with_the_coordinator_and_the_source(site, ring, expected):
    """Open connections end with their coordinator, so this one has no streams."""
    node = site.nodes[1]
    ring.apply(coordinator=preferring(node), model=ring.spec["model"] | {"source": preferring(node)})
    ring.await_ready()
    assert node_of_the(ring, "coordinator") == node_of_the(ring, "source") == node
    lost = {name for name, pod in ring.pods().items() if pod["spec"]["nodeName"] == node}
    with site.powered_off(node):
        given_up = {("Replacing", f"{name} on {node} does not answer and is given up") for name in lost}
        until("the operator to give them up", lambda: given_up <= set(ring.events()))
        until("the Service to have a coordinator again", ring.is_healthy, pause=0.1)
        settle(ring, 2, without=lost)
        assert undisturbed(ring) == expected
    until("the lost pods to go", lambda: lost.isdisjoint(ring.pods()))


def test_a_shard_killed_while_the_operator_is_down_goes_to_the_spare(site, ring, expected):
    ring.apply(shards=shards(2, spares=1))
    before = {shard["pod"]: shard.get("layers") for shard in settle(ring, 2)["shards"]}
    victim, survivor, spare = before
    with site.operator_down():
        with recovering(ring, expected):
            kill(ring, victim)
        after = {shard["name"]: shard["layers"] for shard in ring.ring()["shards"]}
        assert (after[spare], after[survivor]) == (before[victim], before[survivor])

        # Its connections are lost with it, but it needs no operator to come back.
        (coordinator,) = ring.pods("coordinator")
        kill(ring, coordinator)
        await_restart(ring, coordinator, 1)
        until("the Service to have it again", ring.is_healthy)
        assert undisturbed(ring) == expected


def test_a_shard_that_runs_out_of_memory_is_marked_and_its_streams_go_on(ring, expected):
    settle(ring, 2)
    victim = ring.stages()[0]
    with recovering(ring, expected), suppress(CommandFailed):
        kubectl("exec", victim, "--", "python", "-S", "-c", script("exhaust_memory.py"))
    degraded = ("ShardDegraded", f"{victim} ran out of memory and is given less")
    until("the operator to notice", lambda: degraded in ring.events())


@pytest.fixture(scope="module")
def tight(ring, create):
    """Neither shard could hold the model alone. One answer holds across splits and pool sizes."""
    ring.delete()
    resource = create(
        "tight",
        model=ring.spec["model"],
        shards=[group("cpu", "500Mi", count=2)],
        **COMMON | {"cache": {"tokens": 8192}, "limits": {"maxTotalTokens": 8192}},
    )
    settle(resource, 2)
    assert resource.condition("SurvivesNodeLoss")["status"] == "False"
    return resource


def test_a_kill_where_the_survivor_cannot_hold_the_model(expected, tight):
    with recovering(tight, expected):
        kill(tight, tight.stages()[1])
    settle(tight, 2)


def test_a_drain_where_the_survivor_cannot_hold_the_model(site, expected, tight):
    victim, node = away_from_home(site, tight)
    before = tight.ring()
    with Streams(tight, expected) as streams, site.drained(node, "tight"):
        settle(tight, 2, without=[victim])
        streams.await_tokens()
    assert growth(tight, before)["recomputed_tokens"] == 0
