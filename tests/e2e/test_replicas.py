"""Scaling, a canary, a surge and sleep, with two GPUs in all. The tests share them and run in order."""

import json

import pytest

from e2e.harness.kubectl import NAMESPACE, get, kubectl, until
from e2e.harness.load import GPU, Load, only_gpus, reference
from e2e.harness.resource import group
from support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def uris(site, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return [site.upload(write_tiny_model(folder / f"replicas-{seed}.gguf", seed=seed)) for seed in range(2)]


@pytest.fixture(scope="module")
def pair(site, create, uris):
    with only_gpus(site, 2):
        resource = create("pair", model={"uri": uris[0]}, shards=[group("a", "600Mi", limits={GPU: 1})])
        resource.await_ready()
        yield resource


@pytest.fixture(scope="module")
def first(pair):
    return reference(pair)


def scale(resource, replicas):
    kubectl("scale", f"ic/{resource.name}", f"--replicas={replicas}")
    kubectl("wait", f"ic/{resource.name}", "--for=condition=Ready", "--timeout=240s")
    status = resource.status
    assert (status["replicas"], status["readyReplicas"]) == (replicas, replicas)
    return status


def await_rollout(resource, phase):
    def probe():
        status = resource.status
        return status.get("rollout", {}).get("phase") == phase and status

    return until(f"the rollout to be {phase}", probe)


def revisions(status):
    return [replica["revision"] for replica in status["replicaStatuses"]]


def test_scaling_up_under_load(pair, first):
    path = f"/apis/layerline.dev/v1alpha1/namespaces/{NAMESPACE}/inferenceclusters/pair/scale"
    before = json.loads(kubectl("get", "--raw", path))
    assert (before["spec"]["replicas"], before["status"]["replicas"]) == (1, 1)
    with Load(pair) as load:
        status = scale(pair, 2)
        load.next_revisions(16)
    assert set(load.answers) == first
    assert (status["readyShards"], len(pair.pods("source"))) == ("2/2", 1)
    selected = {pod["metadata"]["name"] for pod in get("pods", "-l", before["status"]["selector"])["items"]}
    assert selected == {replica["coordinator"] for replica in status["replicaStatuses"]}
    assert len(selected) == 2


def test_a_canary_gets_its_share_until_it_is_promoted(pair, uris, first):
    old, pods = pair.status["revision"], pair.pods("shard").keys()
    with Load(pair, pause=0.05) as load:
        pair.apply(model={"uri": uris[1]}, rollout={"canary": {"percent": 25}})
        status = await_rollout(pair, "Canary")
        new = status["targetRevision"]
        assert (status["revision"], revisions(status)) == (old, [old, new])
        assert pair.condition("Ready")["reason"] == "AwaitingPromotion"
        until("the canary's first answer", lambda: new in load.next_revisions(1), pause=0)
        # Clients do not finish in the order in which they ask, which can shift the count by up to eight.
        assert abs(load.next_revisions(100).count(new) - 25) <= 10

        pair.apply(rollout={"canary": {"percent": 25, "promoted": status["rollout"]["number"]}})
        status = pair.await_ready()
        assert (status["revision"], revisions(status)) == (new, [new, new])
        load.next_revisions(16)
    second = reference(pair)
    assert set(load.answers) == first | second
    assert {text for _, _, text in first}.isdisjoint(text for _, _, text in second)
    assert pair.pods("shard").keys() == pods
    assert [past["revision"] for past in status["history"]] == [new, old]


def test_scaling_down_under_load(pair):
    expected = reference(pair)
    with Load(pair, pause=0) as load:
        scale(pair, 1)
        load.next_revisions(16)
    assert set(load.answers) == expected
    until("its pods to go", lambda: len(pair.pods("shard")) == len(pair.pods("coordinator")) == 1)
    maps = get("configmaps", "-l", "layerline.dev/cluster=pair")["items"]
    assert [body["metadata"]["name"] for body in maps] == ["pair-plan", "pair-plan-0"]


@pytest.mark.long
def test_a_surge_gets_no_request_until_it_passes_the_check(pair, uris, first):
    second, (shard,) = reference(pair), pair.pods("shard")
    with Load(pair) as load:
        pair.apply(model={"uri": uris[0]}, rollout={"maxSurge": 1, "check": {"expect": "a sound answer"}})
        await_rollout(pair, "RolledBack")
        assert (pair.condition("Ready")["reason"], pair.condition("Available")["status"]) == (
            "CheckFailed",
            "True",
        )
        assert set(load.answers) == second

        status = pair.apply(rollout={"maxSurge": 1}).await_ready()
        load.next_revisions(16)
    assert set(load.answers) == first | second
    assert (status["replicas"], status["shards"][0]["pod"] != shard) == (1, True)
    assert [past["outcome"] for past in status["history"][:2]] == ["Complete", "RolledBack"]


def test_idle_shards_go_and_requests_bring_them_back(pair):
    expected, coordinators = reference(pair), pair.pods("coordinator").keys()
    pair.apply(service={"type": "NodePort", "idleTimeoutSeconds": 3})
    until("the shard to go", lambda: not pair.pods("shard"))
    status = pair.await_ready()
    assert (status["phase"], pair.condition("Available", status)["status"]) == ("Asleep", "True")
    with Load(pair) as load:
        pair.await_ready(lambda status: status["phase"] == "Ready")
        load.next_revisions(16)
    assert set(load.answers) == expected
    assert pair.pods("coordinator").keys() == coordinators


@pytest.mark.long
def test_no_replicas_free_every_pod_and_keep_the_revision(pair):
    pair.apply(service={"type": "NodePort"})
    expected = reference(pair)
    assert scale(pair, 0)["phase"] == "Stopped"
    until("the source to go", lambda: not pair.pods())
    scale(pair, 1)
    until("the Service to reach it", pair.is_healthy)
    assert reference(pair) == expected
