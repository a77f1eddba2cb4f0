"""In which order replicas change, where requests go meanwhile, and how a rollout ends."""

import random
from collections import Counter

import pytest

from support.rollouts import RolloutCluster


def arrangements(cluster):
    """Returns each different arrangement of the replicas on the way, as a string of their models."""
    seen = []
    for _ in range(30):
        if (models := "".join(cluster.step().models)) not in seen[-1:]:
            seen.append(models)
    return seen


def outcomes(cluster):
    return [rollout.outcome for rollout in cluster.stored.rollouts]


def split(cluster, entry):
    """Returns how many each model gets of a hundred requests that the Service gives to `entry`."""
    routing, counts = cluster.routes[entry], Counter()
    for share in routing.shares:
        counts[cluster.serves[int(share.address[1:])]] += share.percent
    counts[cluster.serves[entry]] += 100 - counts.total()
    return dict(+counts)


@pytest.mark.parametrize(
    ("replicas", "policy", "expected"),
    [
        (3, {}, ["aab", "abb", "bbb"]),
        (3, {"maxUnavailable": 2}, ["abb", "bbb"]),
        (1, {"maxSurge": 1}, ["ab", "b"]),
        (2, {"maxSurge": 1}, ["aab", "ab", "abb", "bb"]),
        (2, {"maxSurge": 2}, ["aabb", "bb"]),
        (2, {"maxSurge": 1, "maxUnavailable": 1}, ["abb", "bb"]),
    ],
)
def test_the_order_of_a_rollout(replicas, policy, expected):
    cluster = RolloutCluster(replicas, **policy).edit("b")
    assert arrangements(cluster) == expected
    assert outcomes(cluster) == ["Complete", "Complete"]


def test_a_failure_stops_the_rollout_and_puts_the_others_back_until_a_retry():
    cluster = RolloutCluster(4).edit("b")
    cluster.failing = {(1, "b")}
    assert arrangements(cluster) == ["aaab", "aabb", "abbb", "aabb", "aaba", "aaaa"]
    assert (outcomes(cluster)[0], cluster.stored.rollout.failure.reason) == ("RolledBack", "CheckFailed")
    assert cluster.events.count("RolloutFailed") == 1
    cluster.failing = set()
    assert arrangements(cluster.edit(replicas=3, maxUnavailable=3)) == ["aaa"]
    assert arrangements(cluster.edit(retry=1)) == ["bbb"]


def test_a_surge_that_fails_never_gets_a_request():
    cluster = RolloutCluster(1, maxSurge=1).edit("bad").step()
    assert [routing.open for routing in cluster.routes.values()] == [True, False]
    assert (cluster.settle().serves, outcomes(cluster)[0]) == ({0: "a"}, "RolledBack")


def test_a_further_edit_takes_over_the_replica_that_is_changing():
    cluster = RolloutCluster(2).edit("b").step()
    assert cluster.edit("c").step(slow=[1]).models == ["a", "c"]
    assert (cluster.settle().models, outcomes(cluster)) == (
        ["c", "c"],
        ["Complete", "Superseded", "Complete"],
    )


def test_an_edit_to_a_missing_model_ends_on_the_last_good_one():
    cluster = RolloutCluster(2, canary={"percent": 10}).edit("b").settle()
    assert cluster.edit("missing").settle().models == ["a", "a"]


def test_nothing_changes_until_the_model_is_resolved():
    cluster = RolloutCluster(2).edit("b")
    cluster.source = "Working"
    assert arrangements(cluster) == ["aa"]


def test_a_pause_holds_the_rollout_but_neither_scaling_nor_going_back():
    cluster = RolloutCluster(3).edit("b").step()
    assert arrangements(cluster.edit(paused=True)) == ["aab"]
    assert cluster.serves[2] == "a"
    assert arrangements(cluster.edit(replicas=4)) == ["aaba"]
    assert arrangements(cluster.edit("a")) == ["aaaa"]
    assert arrangements(cluster.edit("b")) == ["aaaa"]
    assert cluster.edit(paused=False).settle().models == ["b"] * 4


@pytest.mark.parametrize(("replicas", "surge"), [(2, 0), (4, 0), (1, 1), (3, 2)])
def test_a_canary_gets_its_share_wherever_a_request_comes_in(replicas, surge):
    cluster = RolloutCluster(replicas, maxSurge=surge, canary={"percent": 20}).edit("b").step()
    assert all(split(cluster, entry) == {"a": 100} for entry in cluster.serves)
    cluster.settle()
    assert Counter(cluster.models) == {"a": replicas - (not surge), "b": 1}
    assert all(split(cluster, entry) == {"a": 80, "b": 20} for entry in cluster.serves)
    assert cluster.promote().settle().models == ["b"] * replicas
    assert not any(routing.shares for routing in cluster.routes.values())
    assert cluster.edit("c").settle().models.count("c") == 1, "a promotion is for one rollout"


@pytest.mark.parametrize("model", ["a", "c"], ids=["undone", "superseded"])
def test_a_canary_that_was_never_promoted_gets_nothing_after_a_further_edit(model):
    cluster = RolloutCluster(2, canary={"percent": 20}).edit("b").settle().edit(model)
    for _ in range(2):
        assert [split(cluster, entry) for entry in (0, 1)] == [{"a": 100}] * 2
        cluster.step(slow=[1])


def test_a_canary_is_never_the_only_replica():
    cluster = RolloutCluster(2, canary={"percent": 20}).edit("b").settle()
    assert cluster.edit(replicas=1).settle().models == ["a"]
    assert cluster.promote().settle().models == ["b"]


def test_a_replica_that_drains_is_closed_and_nobodys_fallback():
    cluster = RolloutCluster(3).edit(replicas=2).step()
    routes = cluster.routes
    assert [(routes[index].open, routes[index].fallbacks) for index in range(3)] == [
        (True, ("r1",)),
        (True, ("r0",)),
        (False, ("r0", "r1")),
    ]


def test_an_edit_made_with_no_replicas_can_still_be_rolled_back():
    cluster = RolloutCluster(2).edit(replicas=0).settle()
    assert cluster.stored.replicas == {}
    assert cluster.edit("bad").settle().edit(replicas=2).settle().serves == {0: "a", 1: "a"}


def random_edit(cluster, chance):
    surge = chance.randrange(3)
    edits = [
        {"model": chance.choice(["a", "b", "c", "d", "bad", "missing"])},
        {"replicas": chance.randrange(6)},
        {"paused": chance.random() < 0.4},
        {"canary": chance.choice([None, {"percent": chance.randrange(101)}])},
        {"maxSurge": surge, "maxUnavailable": chance.randrange(not surge, 3)},
    ]
    cluster.edit(**chance.choices(edits, weights=[4, 2, 1, 1, 1])[0])


@pytest.mark.parametrize("seed", range(60))
def test_random_edits_keep_to_the_limits_and_end_on_the_spec(seed):
    chance = random.Random(seed)
    cluster = RolloutCluster(chance.randrange(1, 5))
    for _ in range(80):
        if chance.random() < 0.25:
            random_edit(cluster, chance)
        before, available, policy = cluster.stored.replicas, cluster.available, cluster.spec.rollout
        after = cluster.step(slow=[index for index in before if chance.random() < 0.5]).stored.replicas
        assert cluster.available >= min(available, cluster.replicas - policy.effective_max_unavailable)
        assert cluster.replicas <= len(cluster.models) <= cluster.replicas + policy.max_surge
        sent = [
            state for i, state in after.items() if i not in before or state.blueprint != before[i].blueprint
        ]
        if any(state.blueprint != cluster.stored.stable for state in sent):
            assert not (policy.paused or cluster.stored.rollout.failure or cluster.source == "Broken")
            assert not policy.canary or cluster.models.count(cluster.model) == 1
        for index, routing in cluster.routes.items():
            peers = {int(to[1:]) for to in (*routing.fallbacks, *(s.address for s in routing.shares))}
            assert all(peer != index and cluster.routes[peer].open for peer in peers)
            assert sum(share.percent for share in routing.shares) <= 100

    cluster.edit(replicas=cluster.replicas or 1, paused=False, canary=None).settle()
    good = cluster.stored.blueprints[cluster.stored.stable].spec.model.uri.removeprefix("hf://org/")
    assert good == cluster.model or cluster.model in ("bad", "missing")
    assert list(cluster.serves.values()) == cluster.models == [good] * cluster.replicas
    assert cluster.available == cluster.replicas
    assert len(cluster.stored.blueprints) <= 2
