"""What `status.rollout.undoPatch` leads back to."""

from layerline.spec.cluster import parse_spec
from layerline_operator.policy import rollout
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER
from support.rollouts import CONFIG, RolloutCluster


def undone(cluster):
    patch = rollout.undo_patch(cluster.stored, cluster.spec)
    assert {operation["op"] for operation in patch} <= {"add"}
    return {operation["path"].removeprefix("/spec/"): operation["value"] for operation in patch}


def rewritten(cluster, **sections):
    cluster.spec = parse_spec({"model": {"uri": "hf://org/a"}, "shards": [{"name": "a"}]} | sections)
    cluster.stored = rollout.begin(
        cluster.stored, cluster.spec, build_replica_template(CLUSTER, cluster.spec, CONFIG), "t"
    )
    return cluster.settle()


def test_it_is_the_spec_that_last_served_before_this_one():
    def back_to(name):
        return {"model": {"uri": f"hf://org/{name}"}}

    cluster = RolloutCluster()
    assert undone(cluster) == {}
    assert undone(cluster.edit("b")) == undone(cluster.settle()) == back_to("a")
    assert undone(cluster.edit("bad").settle()) == back_to("b")
    assert undone(cluster.edit("c").step().edit("d")) == back_to("b")
    # Going back from what never served is no step of its own.
    assert undone(cluster.edit("b").settle()) == back_to("a")
    assert undone(cluster.edit("a").settle()) == back_to("b")


def test_it_removes_what_was_added_and_keeps_what_needs_no_rollout():
    template = {"podTemplate": {"spec": {"securityContext": None}}}
    cluster = rewritten(RolloutCluster(), coordinator=template, cache={"tokens": 512, "prefixes": True})
    rewritten(
        cluster,
        replicas=2,
        shards=[{"name": "a"}, {"name": "b"}],
        cache={"keyType": "q8_0", "prefixes": False},
        limits={"maxTotalTokens": 64, "maxBatchSize": 3},
        parallelism={"tensor": 2},
    )
    assert undone(cluster) == {
        "shards": [{"name": "a"}],
        "coordinator": template,
        "cache": {"tokens": 512, "prefixes": False},
        "limits": {"maxBatchSize": 3},
        "parallelism": {},
    }


def test_it_keeps_thread_limits_that_only_the_first_release_rolled_out():
    cluster = rewritten(RolloutCluster(), runtime={"prefillThreads": 4})
    former = cluster.stored.target.choices | {"runtime": {"prefillThreads": 6}}
    cluster.stored = cluster.stored.model_copy(update={"former": former})
    assert undone(cluster) == {}
