"""Which pods the operator creates, retires, gives up and protects."""

from dataclasses import replace

import pytest

from layerline.control.report import Report
from layerline.errors import Problem
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Assignment, LayerRange, Plan, ShardRef, Sizing
from layerline_operator.kube.pods import Pod, read_pod
from layerline_operator.policy.disruption_budget import DisruptionBudget
from layerline_operator.policy.lost_pods import LostPodDetector, responsive_pods
from layerline_operator.policy.pod_diff import DesiredGroup, PodDiff

NO_ROOM = Problem(reason="Unschedulable", message="0/2 nodes are available: 2 Insufficient memory.")
NO_IMAGE = Problem(reason="ImagePullFailed", message="cannot pull")


def pod(name, version="new", **fields):
    up = {"node": "n1", "acknowledged": True, "started": True, "ready": True}
    return Pod(name=name, group=name[0], version=version, **up | fields)


def waiting(name, problem=None, version="new"):
    return Pod(name=name, group=name[0], version=version, problem=problem)


def retired(wanted, pods, layers, busy=False, refused=()):
    stages = tuple(
        Assignment(
            ranks=[ShardRef(name=name, address="")],
            threads=1,
            layers=LayerRange(start=0, end=count),
            memory=None,
        )
        for name, count in layers.items()
    )
    model = ModelLocation(name="m", content="r", url="", size=1)
    plan = Plan(model=model, sizing=Sizing(context=16, pages=1, step_tokens=16), assignments=stages)
    report = Report("Ready", busy=busy, plan=plan, shards={p.name: None for p in pods if p.started})
    roster = PodDiff({group: DesiredGroup(count, "new") for group, count in wanted.items()}, pods)
    return [one.name for one in roster.to_retire(report, refused)]


def test_a_terminating_pod_is_replaced_at_once_and_an_outdated_one_only_after_it_is_retired():
    wanted = {"a": DesiredGroup(2, "new")}
    assert PodDiff(wanted, [pod("a1"), pod("a2", leaving=True)]).missing == {"a": 1}
    outdated = PodDiff(wanted, [pod("a1"), pod("a2", "old")])
    assert (outdated.missing, outdated.complete) == ({}, False)
    assert not PodDiff(wanted, [pod("a1"), pod("a2"), pod("a3")]).complete
    assert PodDiff(wanted, [pod("a1"), pod("a2"), pod("a3", leaving=True)]).complete


def test_scaling_down_takes_idle_pods_first_then_the_one_with_fewest_layers():
    pods = [pod("a1"), pod("a2"), pod("a3")]
    assert retired({"a": 1}, pods, {"a1": 9, "a3": 5}) == ["a2"]
    assert retired({"a": 1}, pods, {"a1": 9, "a2": 3, "a3": 5}) == ["a2"]
    assert retired({"a": 3}, pods, {"a1": 9}) == []


def test_outdated_pods_go_one_at_a_time_and_not_while_layers_move():
    pods, layers = [pod("a1", "old"), pod("a2", "old")], {"a1": 5, "a2": 5}
    assert retired({"a": 2}, pods, layers) == ["a1"]
    assert retired({"a": 2}, pods, layers, busy=True) == []
    assert retired({"a": 2}, [replace(pods[0], leaving=True), pods[1], pod("a3")], layers) == []


def test_an_outdated_pod_that_does_not_run_goes_whatever_else_is_happening():
    pods = [waiting("a1", NO_ROOM, "old"), waiting("a2", None, "old"), pod("a3", "old", leaving=True)]
    assert retired({"a": 2}, pods, {"a2": 5, "a3": 5}, busy=True) == ["a1", "a2"]


@pytest.mark.parametrize("problem", [None, NO_IMAGE, NO_ROOM], ids=["starting", "no image", "no room"])
def test_a_rollout_stops_at_a_replacement_that_does_not_come_up(problem):
    assert retired({"a": 2}, [pod("a1", "old"), waiting("a2", problem)], {"a1": 10}) == []


def test_old_pods_make_room_for_another_groups_new_ones():
    assert retired({"b": 1}, [pod("a1"), waiting("b1", NO_ROOM)], {"a1": 10}) == ["a1"]
    assert retired({"b": 1}, [pod("a1")], {"a1": 10}, refused=["b"]) == ["a1"]
    assert retired({"b": 1}, [pod("a1"), waiting("b1", NO_IMAGE)], {"a1": 10}) == []


def lost(watchdog, pods, heard, now):
    return [one.name for one in watchdog.lost(pods, heard, 5, now)]


def test_a_silent_pod_is_given_up_after_a_while_and_its_node_avoided_for_a_while():
    watchdog, pods = LostPodDetector(), [pod("a1"), pod("a2", node="n2")]
    assert [lost(watchdog, pods, ["a1"], now) for now in (0, 14, 15)] == [[], [], ["a2"]]
    assert (watchdog.suspect_nodes(16), watchdog.suspect_nodes(200)) == (["n2"], [])


def test_an_answer_or_a_restart_starts_the_time_again():
    watchdog, one = LostPodDetector(), pod("a1")
    lost(watchdog, [one], [], 0)
    lost(watchdog, [one], ["a1"], 10)
    assert lost(watchdog, [one], [], 20) == []
    assert lost(watchdog, [replace(one, restarts=1)], [], 40) == []


@pytest.mark.parametrize(
    ("silent", "given_up"),
    [
        (pod("a1", started=False), False),
        (waiting("a1", NO_ROOM), False),
        (replace(waiting("a1"), node="dead"), True),
    ],
    ids=["restarting or pulling", "unscheduled", "bound to a node that never takes it"],
)
def test_a_pod_that_has_not_started(silent, given_up):
    watchdog = LostPodDetector()
    lost(watchdog, [silent], [], 0)
    assert bool(lost(watchdog, [silent], [], 1000)) is given_up


def test_an_operator_that_reaches_nobody_believes_the_kubelets():
    watchdog, pods = LostPodDetector(), [pod("a1"), pod("a2", node="n2"), pod("a3", node="n3", ready=False)]
    lost(watchdog, pods, [], 0)
    assert lost(watchdog, pods, [], 1000) == ["a3"]


def test_a_shard_that_the_coordinator_cannot_reach_is_silent_unless_it_reaches_none():
    def heard(**health):
        report = Report("Recovering", shards=dict.fromkeys(health), health=health)
        return responsive_pods([pod("c1", role="coordinator")], report)

    assert heard(a1="Healthy", a2="Failed") == {"a1", "c1"}
    assert heard(a1="Failed", a2="Failed") == {"a1", "a2"}


def test_the_budget_lets_one_pod_go_at_a_time():
    budget, pods = DisruptionBudget(), [pod("a1"), pod("a2"), pod("c1", role="coordinator")]
    assert budget.min_available(3, pods, loading=False, now=0) == 2
    assert budget.min_available(3, [*pods, pod("a0", leaving=True)], loading=True, now=1) == 3


def test_the_budget_stops_waiting_for_a_pod_that_stays_away():
    budget, pods = DisruptionBudget(), [pod("a1"), waiting("a2", NO_ROOM), pod("c1", role="coordinator")]
    assert budget.min_available(3, pods, loading=False, now=0) == 2
    assert budget.min_available(3, pods, loading=True, now=60) == 2
    assert budget.min_available(3, pods, loading=False, now=60) == 1
    assert budget.min_available(3, pods, loading=True, now=10_000) == 1


def read(container, **metadata):
    status = {"containerStatuses": [{"name": "shard", "image": "shard:1", **container}]}
    metadata = {"name": "a1", "labels": {"layerline.dev/role": "shard"}, **metadata}
    return read_pod({"metadata": metadata, "spec": {"containers": [{}]}, "status": status})


def test_a_kubelets_retries_do_not_change_what_is_said():
    pulling = [
        read({"state": {"waiting": {"reason": r, "message": r}}})
        for r in ("ErrImagePull", "ImagePullBackOff")
    ]
    assert pulling[0].problem == pulling[1].problem
    assert pulling[0].problem.reason == "ImagePullFailed"

    killed = {"terminated": {"reason": "OOMKilled", "exitCode": 137, "containerID": "c2"}}
    dead = read({"restartCount": 2, "state": killed})
    backing_off = read(
        {"restartCount": 2, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": killed}
    )
    running = read({"restartCount": 3, "started": True, "state": {"running": {}}, "lastState": killed})
    assert dead.oom_kills == backing_off.oom_kills == running.oom_kills == {"c2"}
    assert dead.problem == backing_off.problem
    assert (dead.problem.reason, running.problem) == ("OutOfMemory", None)
    for code, counted in ((71, {"c3"}), (70, set())):  # a GPU that ran full, and one that faulted
        ended = {"terminated": {"reason": "Error", "exitCode": code, "containerID": "c3"}}
        assert read({"restartCount": 1, "state": ended}).oom_kills == counted


def test_only_a_pod_deleted_without_grace_is_written_off():
    assert not read({}, deletionTimestamp="t", deletionGracePeriodSeconds=300).written_off
    assert read({}, deletionTimestamp="t", deletionGracePeriodSeconds=1).written_off
