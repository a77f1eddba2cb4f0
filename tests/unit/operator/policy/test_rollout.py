"""In which order replicas change, where requests go meanwhile, and how a rollout ends."""

import random
from collections import Counter

import pytest

from support.rollouts import Fleet


def journey(fleet):
    """Each different arrangement on the way, as a string of the replicas' models."""
    seen = []
    for _ in range(30):
        if (models := "".join(fleet.step().models)) not in seen[-1:]:
            seen.append(models)
    return seen


def outcomes(fleet):
    return [rollout.outcome for rollout in fleet.stored.rollouts]


def split(fleet, entry):
    """Of a hundred requests that the Service gives to `entry`, how many each model gets."""
    routing, counts = fleet.routes[entry], Counter()
    for share in routing.shares:
        counts[fleet.serves[int(share.address[1:])]] += share.percent
    counts[fleet.serves[entry]] += 100 - counts.total()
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
    fleet = Fleet(replicas, **policy).edit("b")
    assert journey(fleet) == expected
    assert outcomes(fleet) == ["Complete", "Complete"]


def test_a_failure_stops_the_rollout_and_puts_the_others_back_until_a_retry():
    fleet = Fleet(4).edit("b")
    fleet.failing = {(1, "b")}
    assert journey(fleet) == ["aaab", "aabb", "abbb", "aabb", "aaba", "aaaa"]
    assert (outcomes(fleet)[0], fleet.stored.rollout.failure.reason) == ("RolledBack", "CheckFailed")
    assert fleet.events.count("RolloutFailed") == 1
    fleet.failing = set()
    assert journey(fleet.edit(replicas=3, maxUnavailable=3)) == ["aaa"]
    assert journey(fleet.edit(retry=1)) == ["bbb"]


def test_a_surge_that_fails_never_gets_a_request():
    fleet = Fleet(1, maxSurge=1).edit("bad").step()
    assert [routing.open for routing in fleet.routes.values()] == [True, False]
    assert (fleet.settle().serves, outcomes(fleet)[0]) == ({0: "a"}, "RolledBack")


def test_a_further_edit_takes_over_the_replica_that_is_changing():
    fleet = Fleet(2).edit("b").step()
    assert fleet.edit("c").step(slow=[1]).models == ["a", "c"]
    assert (fleet.settle().models, outcomes(fleet)) == (["c", "c"], ["Complete", "Superseded", "Complete"])


def test_an_edit_to_a_missing_model_ends_on_the_last_good_one():
    fleet = Fleet(2, canary={"percent": 10}).edit("b").settle()
    assert fleet.edit("missing").settle().models == ["a", "a"]


def test_nothing_changes_until_the_model_is_resolved():
    fleet = Fleet(2).edit("b")
    fleet.source = "Working"
    assert journey(fleet) == ["aa"]


def test_a_pause_holds_the_rollout_but_neither_scaling_nor_going_back():
    fleet = Fleet(3).edit("b").step()
    assert journey(fleet.edit(paused=True)) == ["aab"]
    assert fleet.serves[2] == "a"
    assert journey(fleet.edit(replicas=4)) == ["aaba"]
    assert journey(fleet.edit("a")) == ["aaaa"]
    assert journey(fleet.edit("b")) == ["aaaa"]
    assert fleet.edit(paused=False).settle().models == ["b"] * 4


@pytest.mark.parametrize(("replicas", "surge"), [(2, 0), (4, 0), (1, 1), (3, 2)])
def test_a_canary_gets_its_share_wherever_a_request_comes_in(replicas, surge):
    fleet = Fleet(replicas, maxSurge=surge, canary={"percent": 20}).edit("b").step()
    assert all(split(fleet, entry) == {"a": 100} for entry in fleet.serves)
    fleet.settle()
    assert Counter(fleet.models) == {"a": replicas - (not surge), "b": 1}
    assert all(split(fleet, entry) == {"a": 80, "b": 20} for entry in fleet.serves)
    assert fleet.promote().settle().models == ["b"] * replicas
    assert not any(routing.shares for routing in fleet.routes.values())
    assert fleet.edit("c").settle().models.count("c") == 1, "a promotion is for one rollout"


@pytest.mark.parametrize("model", ["a", "c"], ids=["undone", "superseded"])
def test_a_canary_that_was_never_promoted_gets_nothing_after_a_further_edit(model):
    fleet = Fleet(2, canary={"percent": 20}).edit("b").settle().edit(model)
    for _ in range(2):
        assert [split(fleet, entry) for entry in (0, 1)] == [{"a": 100}] * 2
        fleet.step(slow=[1])


def test_a_canary_is_never_the_only_replica():
    fleet = Fleet(2, canary={"percent": 20}).edit("b").settle()
    assert fleet.edit(replicas=1).settle().models == ["a"]
    assert fleet.promote().settle().models == ["b"]


def test_a_replica_that_drains_is_closed_and_nobodys_fallback():
    fleet = Fleet(3).edit(replicas=2).step()
    routes = fleet.routes
    assert [(routes[index].open, routes[index].fallbacks) for index in range(3)] == [
        (True, ("r1",)),
        (True, ("r0",)),
        (False, ("r0", "r1")),
    ]


def test_an_edit_made_with_no_replicas_can_still_be_rolled_back():
    fleet = Fleet(2).edit(replicas=0).settle()
    assert fleet.stored.replicas == {}
    assert fleet.edit("bad").settle().edit(replicas=2).settle().serves == {0: "a", 1: "a"}


def random_edit(fleet, dice):
    surge = dice.randrange(3)
    edits = [
        {"model": dice.choice(["a", "b", "c", "d", "bad", "missing"])},
        {"replicas": dice.randrange(6)},
        {"paused": dice.random() < 0.4},
        {"canary": dice.choice([None, {"percent": dice.randrange(101)}])},
        {"maxSurge": surge, "maxUnavailable": dice.randrange(not surge, 3)},
    ]
    fleet.edit(**dice.choices(edits, weights=[4, 2, 1, 1, 1])[0])


@pytest.mark.parametrize("seed", range(60))
def test_random_edits_keep_to_the_limits_and_end_on_the_spec(seed):
    dice = random.Random(seed)
    fleet = Fleet(dice.randrange(1, 5))
    for _ in range(80):
        if dice.random() < 0.25:
            random_edit(fleet, dice)
        before, available, policy = fleet.stored.replicas, fleet.available, fleet.spec.rollout
        after = fleet.step(slow=[index for index in before if dice.random() < 0.5]).stored.replicas
        assert fleet.available >= min(available, fleet.replicas - policy.effective_max_unavailable)
        assert fleet.replicas <= len(fleet.models) <= fleet.replicas + policy.max_surge
        sent = [slot for i, slot in after.items() if i not in before or slot.blueprint != before[i].blueprint]
        if any(slot.blueprint != fleet.stored.stable for slot in sent):
            assert not (policy.paused or fleet.stored.rollout.failure or fleet.source == "Broken")
            assert not policy.canary or fleet.models.count(fleet.model) == 1
        for index, routing in fleet.routes.items():
            peers = {int(to[1:]) for to in (*routing.fallbacks, *(s.address for s in routing.shares))}
            assert all(peer != index and fleet.routes[peer].open for peer in peers)
            assert sum(share.percent for share in routing.shares) <= 100

    fleet.edit(replicas=fleet.replicas or 1, paused=False, canary=None).settle()
    good = fleet.stored.blueprints[fleet.stored.stable].spec.model.uri.removeprefix("hf://org/")
    assert good == fleet.model or fleet.model in ("bad", "missing")
    assert list(fleet.serves.values()) == fleet.models == [good] * fleet.replicas
    assert fleet.available == fleet.replicas
    assert len(fleet.stored.blueprints) <= 2
