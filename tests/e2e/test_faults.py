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
def served(site, create):
    model = {"uri": site.upload(models.small()), "source": site.at_home}
    # A test kills the coordinator, which takes a shared process namespace.
    coordinator = site.at_home | {"podTemplate": {"spec": {"shareProcessNamespace": True}}}
    resource = create("served", model=model, shards=shards(3), coordinator=coordinator, **COMMON)
    settle(resource, 3)
    return resource


@pytest.fixture(scope="module")
def expected(served):
    texts = undisturbed(served)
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
    return {
        name: count - before["counters"][name] for name, count in resource.cluster_view()["counters"].items()
    }


def await_recovery(resource, before):
    def recovered():
        view = resource.cluster_view()
        return view["counters"]["recoveries"] > before["counters"]["recoveries"] and view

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
    before = resource.cluster_view()
    with Streams(resource, expected) as streams:
        yield
        assert_survivors_fetched_only_new_layers(before, await_recovery(resource, before))
        streams.await_tokens()
    assert growth(resource, before)["recomputed_tokens"] > 0


@contextmanager
def moving(resource, expected):
    """For a planned move: KV is copied, and nothing is computed twice."""
    before = resource.cluster_view()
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
@pytest.mark.parametrize(
    "position",
    [
        pytest.param(2, id="last", marks=pytest.mark.long),
        pytest.param(1, id="middle"),
        pytest.param(0, id="first", marks=pytest.mark.long),
    ],
)
def test_a_killed_shard(served, expected, position):
    pods, victim = served.pods().keys(), served.stages()[position]
    restarts = served.pods()[victim]["status"]["containerStatuses"][0]["restartCount"]
    with recovering(served, expected):
        kill(served, victim)
    await_restart(served, victim, restarts + 1)
    settle(served, 3)
    assert served.pods().keys() == pods, "a container that restarts is not replaced"


@pytest.mark.long
def test_a_deleted_pod(served, expected):
    victim = served.stages()[1]
    with moving(served, expected):
        kubectl("delete", "pod", victim)
        settle(served, 3, without=[victim])


def test_a_drained_node(site, served, expected):
    victim, node = away_from_home(site, served)
    assert until("the budget", lambda: get("pdb/served")["status"]["disruptionsAllowed"]) == 1
    with moving(served, expected), site.drained(node, "served"):
        status = settle(served, 3, without=[victim])
    assert node not in {shard["node"] for shard in status["shards"]}


@pytest.mark.long
def test_a_frozen_process(site, served, expected):
    victim, node = away_from_home(site, served)
    pods = served.pods().keys()
    with recovering(served, expected):
        served.signal(victim, "SIGSTOP")
    settle(served, 3, without=[victim])
    (replacement,) = served.pods().keys() - pods
    assert node_of(served, replacement) != node
    assert ("ShardFailed", f"{victim} does not answer") in served.events()


@pytest.mark.long
def test_a_second_death_during_the_recovery(served, expected):
    first, _, last = served.stages()
    restarts, before = served.restarts(), served.cluster_view()
    with Streams(served, expected) as streams:
        # Frozen, it is certain to hold up the recovery from the first death until it dies too.
        served.signal(last, "SIGSTOP")
        kill(served, first)
        kill(served, last)
        await_recovery(served, before)
        streams.await_tokens()
    until("both to restart", lambda: served.restarts() == restarts + 2)
    settle(served, 3)


@pytest.mark.long
@needs_testbed
def test_a_partition_that_heals(site, served, expected):
    victim, node = away_from_home(site, served)
    before = served.cluster_view()
    with Streams(served, expected) as streams:
        with site.partitioned(node):
            after = await_recovery(served, before)
        assert_survivors_fetched_only_new_layers(before, after)
        settle(served, 3)
        streams.await_tokens()
    assert victim in served.stages(), "it comes back with its stale KV, and must be given layers again"


@needs_testbed
def test_a_node_powered_off(site, served, expected):
    victim, node = away_from_home(site, served)
    assert served.condition("SurvivesNodeLoss")["status"] == "True"
    with ExitStack() as outage:
        with recovering(served, expected):
            outage.enter_context(site.powered_off(node))
        status = settle(served, 3, without=[victim])
        assert node not in {shard["node"] for shard in status["shards"]}
        assert ("Replacing", f"{victim} on {node} does not answer and is given up") in served.events()
        assert "deletionTimestamp" in served.pods()[victim]["metadata"], (
            "still Terminating, and in nobody's way"
        )


@pytest.mark.parametrize("counts", [[2], pytest.param([3, 2], marks=pytest.mark.long)], ids=str)
def test_the_number_of_shards_changes(served, expected, counts):
    for count in counts:
        with moving(served, expected):
            served.apply(shards=shards(count))
            status = settle(served, count)
        assert status["readyShards"] == f"{count}/{count}"


# Before the tests that choose a node: a new operator avoids none for the faults above.
@pytest.mark.long
def test_an_operator_restart_in_mid_move(site, served, expected):
    """Layers come from a neighbour or from disk, so nothing can hold the move, and it may just end first."""
    victim = served.stages()[0]

    def move_is_decided():
        decision = json.loads(site.read("configmaps/served-plan-0")["data"]["state.json"])["decision"]
        return not any(
            a["ranks"][0]["name"] == victim and a["layers"] for a in decision["target"]["assignments"]
        )

    with moving(served, expected) as streams:
        kubectl("delete", "pod", victim, "--wait=false")
        until("the move to be decided", move_is_decided, pause=0.02)
        with site.operator_down():
            streams.await_tokens()
        settle(served, 2, without=[victim])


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


@pytest.mark.long
def test_a_drain_of_the_coordinators_node(site, served, expected):
    node = site.nodes[-1]
    with Streams(served, expected) as streams:
        served.apply(coordinator=preferring(node)).await_ready()
        assert node_of_the(served, "coordinator") == node
        with site.drained(node, "served"):
            settle(served, 2)
        assert node_of_the(served, "coordinator") != node
        streams.await_tokens()


@pytest.mark.long
@needs_testbed
def test_a_lost_node_with_the_coordinator_and_the_source(site, served, expected):
    """Open connections end with their coordinator, so this one has no streams."""
    node = site.nodes[1]
    served.apply(coordinator=preferring(node), model=served.spec["model"] | {"source": preferring(node)})
    served.await_ready()
    assert node_of_the(served, "coordinator") == node_of_the(served, "source") == node
    lost = {name for name, pod in served.pods().items() if pod["spec"]["nodeName"] == node}
    with site.powered_off(node):
        given_up = {("Replacing", f"{name} on {node} does not answer and is given up") for name in lost}
        until("the operator to give them up", lambda: given_up <= set(served.events()))
        until("the Service to have a coordinator again", served.is_healthy, pause=0.1)
        settle(served, 2, without=lost)
        assert undisturbed(served) == expected
    until("the lost pods to go", lambda: lost.isdisjoint(served.pods()))


def test_a_shard_killed_while_the_operator_is_down_goes_to_the_spare(site, served, expected):
    served.apply(shards=shards(2, spares=1))
    before = {shard["pod"]: shard.get("layers") for shard in settle(served, 2)["shards"]}
    victim, survivor, spare = before
    with site.operator_down():
        with recovering(served, expected):
            kill(served, victim)
        after = {shard["name"]: shard["layers"] for shard in served.cluster_view()["shards"]}
        assert (after[spare], after[survivor]) == (before[victim], before[survivor])

        # Its connections are lost with it, but it needs no operator to come back.
        (coordinator,) = served.pods("coordinator")
        kill(served, coordinator)
        await_restart(served, coordinator, 1)
        until("the Service to have it again", served.is_healthy)
        assert undisturbed(served) == expected


def test_a_shard_that_runs_out_of_memory_is_marked_and_its_streams_go_on(served, expected):
    settle(served, 2)
    victim = served.stages()[0]
    with recovering(served, expected), suppress(CommandFailed):
        kubectl("exec", victim, "--", "python", "-S", "-c", script("exhaust_memory.py"))
    degraded = ("ShardDegraded", f"{victim} ran out of memory and is given less")
    until("the operator to notice", lambda: degraded in served.events())


@pytest.fixture(scope="module")
def tight(served, create):
    """Neither shard could hold the model alone. One answer holds across splits and pool sizes."""
    served.delete()
    resource = create(
        "tight",
        model=served.spec["model"],
        shards=[group("cpu", "500Mi", count=2)],
        **COMMON | {"cache": {"tokens": 8192}, "limits": {"maxTotalTokens": 8192}},
    )
    settle(resource, 2)
    assert resource.condition("SurvivesNodeLoss")["status"] == "False"
    return resource


@pytest.mark.long
def test_a_kill_where_the_survivor_cannot_hold_the_model(expected, tight):
    with recovering(tight, expected):
        kill(tight, tight.stages()[1])
    settle(tight, 2)


@pytest.mark.long
def test_a_drain_where_the_survivor_cannot_hold_the_model(site, expected, tight):
    victim, node = away_from_home(site, tight)
    before = tight.cluster_view()
    with Streams(tight, expected) as streams, site.drained(node, "tight"):
        settle(tight, 2, without=[victim])
        streams.await_tokens()
    assert growth(tight, before)["recomputed_tokens"] == 0
