"""New images under load, on two shards with no GPU for a third. The tests share them and run in order."""

import pytest

from e2e.harness.kubectl import until
from e2e.harness.load import GPU, Load, only_gpus, reference
from e2e.harness.resource import group
from e2e.harness.site import SHARD_IMAGE
from support.tiny import write_tiny_model

# Its KV takes 400 MiB, which two of the pods have room for and one has not.
LONG_CONTEXT = 800 << 10


def shards(**container):
    template = {"spec": {"containers": [{"name": "shard", **container}]}}
    return [group("a", "600Mi", count=2, limits={GPU: 1}, podTemplate=template)]


@pytest.fixture(scope="module")
def duo(site, create, tmp_path_factory):
    path = write_tiny_model(tmp_path_factory.mktemp("models") / "long.gguf", context=LONG_CONTEXT)
    with only_gpus(site, 2):
        resource = create(
            "duo",
            model={"uri": site.upload(path)},
            shards=shards(),
            limits={"maxTotalTokens": 512},
            rebalance={"enabled": False},
        )
        resource.await_ready()
        yield resource
        resource.delete()
    site.install()


@pytest.fixture(scope="module")
def next_release(duo):
    """An image's id is a second reference to it, on any cluster, with nothing to build or push."""
    pods = [next(iter(duo.pods(role).values())) for role in ("shard", "coordinator")]
    shard, operator = (pod["status"]["containerStatuses"][0]["imageID"] for pod in pods)
    return {"shard": shard, "operator": operator, "pullPolicy": "IfNotPresent"}


def images(resource, role):
    return [pod["spec"]["containers"][0]["image"] for pod in resource.pods(role).values()]


def test_a_helm_upgrade_restarts_no_pod(site, duo, next_release):
    expected, pods = reference(duo), duo.pods().keys()
    with Load(duo, pause=1) as load:
        site.install(images=next_release)
        duo.await_reason("UpdateAvailable", "PodsUpToDate")
        assert duo.await_ready()["rollout"]["number"] == 1
        load.next_revisions(8)
    assert set(load.answers) == expected
    assert (duo.pods().keys(), duo.restarts()) == (pods, 0)


def test_asked_to_update_it_moves_the_layers_while_they_serve(duo, next_release):
    expected = reference(duo)
    with Load(duo) as load:
        duo.apply(rollout={"autoUpdate": True}).await_ready()
        until("the old coordinator to go", lambda: images(duo, "coordinator") == [next_release["operator"]])
        load.next_revisions(16)
    assert set(load.answers) == expected
    assert images(duo, "shard") == [next_release["shard"]] * 2
    assert duo.condition("PodsUpToDate")["status"] == "True"
    counters = duo.cluster_view()["counters"]
    # The first move may coincide with the hand-over, and the new coordinator then starts on its plan.
    assert (counters["recoveries"], counters["moves"] >= 1) == (0, True)
    assert not {"WaitingForCapacity", "ShardFailed"} & dict(duo.events()).keys()


@pytest.mark.long
def test_under_one_coordinator_each_shards_update_is_a_live_move(duo, next_release):
    expected = reference(duo)
    for container, image in [({"image": SHARD_IMAGE}, SHARD_IMAGE), ({}, next_release["shard"])]:
        before = duo.cluster_view()["counters"]
        with Load(duo) as load:
            duo.apply(shards=shards(**container)).await_ready()
            load.next_revisions(8)
        grown = {name: count - before[name] for name, count in duo.cluster_view()["counters"].items()}
        assert set(load.answers) == expected
        assert images(duo, "shard") == [image] * 2
        assert (grown["moves"] >= 2, grown["recoveries"], grown["recomputed_tokens"]) == (True, 0, 0)


@pytest.mark.long
def test_an_image_that_cannot_be_pulled_costs_no_shard_and_is_rolled_back(duo):
    pods = duo.pods().keys()
    duo.apply(shards=shards(image="localhost/absent:1", imagePullPolicy="Never"))
    until("the rollback", lambda: duo.status.get("rollout", {}).get("phase") == "RolledBack")
    assert "localhost/absent:1" in duo.await_reason("ImagePullFailed")
    assert duo.condition("Available")["status"] == "True"
    until("the pods to be as before", lambda: duo.pods().keys() == pods)
    assert "RolloutFailed" in dict(duo.events())


@pytest.mark.long
def test_with_no_room_on_the_other_pod_requests_are_held(duo):
    duo.apply(shards=shards(), limits={"maxTotalTokens": LONG_CONTEXT}).await_ready()
    expected = reference(duo)
    assert "WaitingForCapacity" not in dict(duo.events())
    with Load(duo) as load:
        duo.apply(shards=shards(image=SHARD_IMAGE)).await_ready()
        load.next_revisions(16)
    assert set(load.answers) == expected
    assert images(duo, "shard") == [SHARD_IMAGE] * 2
    assert "WaitingForCapacity" in dict(duo.events())
