"""What `status.rollout.undoPatch` leads back to."""

from layerline.spec.cluster import parse_spec
from layerline_operator.policy import rollout
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER
from support.rollouts import IMAGES, Fleet


def undone(fleet):
    patch = rollout.undo_patch(fleet.stored, fleet.spec)
    assert {operation["op"] for operation in patch} <= {"add"}
    return {operation["path"].removeprefix("/spec/"): operation["value"] for operation in patch}


def rewritten(fleet, **sections):
    fleet.spec = parse_spec({"model": {"uri": "hf://org/a"}, "shards": [{"name": "a"}]} | sections)
    fleet.stored = rollout.begin(
        fleet.stored, fleet.spec, build_replica_template(CLUSTER, fleet.spec, IMAGES), "t"
    )
    return fleet.settle()


def test_it_is_the_spec_that_last_served_before_this_one():
    def back_to(name):
        return {"model": {"uri": f"hf://org/{name}"}}

    fleet = Fleet()
    assert undone(fleet) == {}
    assert undone(fleet.edit("b")) == undone(fleet.settle()) == back_to("a")
    assert undone(fleet.edit("bad").settle()) == back_to("b")
    assert undone(fleet.edit("c").step().edit("d")) == back_to("b")
    # Going back from what never served is no step of its own.
    assert undone(fleet.edit("b").settle()) == back_to("a")
    assert undone(fleet.edit("a").settle()) == back_to("b")


def test_it_removes_what_was_added_and_keeps_what_needs_no_rollout():
    template = {"podTemplate": {"spec": {"securityContext": None}}}
    fleet = rewritten(Fleet(), coordinator=template, cache={"tokens": 512, "prefixes": True})
    rewritten(
        fleet,
        replicas=2,
        shards=[{"name": "a"}, {"name": "b"}],
        cache={"keyType": "q8_0", "prefixes": False},
        limits={"maxTotalTokens": 64, "maxBatchSize": 3},
        parallelism={"tensor": 2},
    )
    assert undone(fleet) == {
        "shards": [{"name": "a"}],
        "coordinator": template,
        "cache": {"tokens": 512, "prefixes": False},
        "limits": {"maxBatchSize": 3},
        "parallelism": {},
    }
