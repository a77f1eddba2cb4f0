"""Which shard pods the operator creates and retires."""

from dataclasses import replace

import pytest

from layerline.control.report import Report
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Assignment, LayerRange, Plan, ShardRef, Sizing
from layerline_operator.policy.pod_diff import DesiredGroup, PodDiff
from support.operator_inputs import (
    NO_IMAGE,
    NO_ROOM,
    pending_pod,
    running_pod,
)


def retired(wanted, pods, layers, busy=False, refused=(), cut_off=()):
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
    shards = {p.name: None for p in pods if p.started}
    report = Report("Ready", busy=busy, plan=plan, shards=shards, cut_off=cut_off)
    diff = PodDiff({group: DesiredGroup(count, "new") for group, count in wanted.items()}, pods)
    return [one.name for one in diff.to_retire(report, refused)]


def test_a_terminating_pod_is_replaced_at_once_and_an_outdated_one_only_after_it_is_retired():
    wanted = {"a": DesiredGroup(2, "new")}
    assert PodDiff(wanted, [running_pod("a1"), running_pod("a2", leaving=True)]).missing == {"a": 1}
    outdated = PodDiff(wanted, [running_pod("a1"), running_pod("a2", "old")])
    assert (outdated.missing, outdated.complete) == ({}, False)
    assert not PodDiff(wanted, [running_pod("a1"), running_pod("a2"), running_pod("a3")]).complete
    assert PodDiff(wanted, [running_pod("a1"), running_pod("a2"), running_pod("a3", leaving=True)]).complete


def test_scaling_down_takes_idle_pods_first_then_the_one_with_fewest_layers():
    pods = [running_pod("a1"), running_pod("a2"), running_pod("a3")]
    assert retired({"a": 1}, pods, {"a1": 9, "a3": 5}) == ["a2"]
    assert retired({"a": 1}, pods, {"a1": 9, "a2": 3, "a3": 5}) == ["a2"]
    assert retired({"a": 3}, pods, {"a1": 9}) == []


def test_outdated_pods_go_one_at_a_time_and_not_while_layers_move():
    pods, layers = [running_pod("a1", "old"), running_pod("a2", "old")], {"a1": 5, "a2": 5}
    assert retired({"a": 2}, pods, layers) == ["a1"]
    assert retired({"a": 2}, pods, layers, busy=True) == []
    assert retired({"a": 2}, [replace(pods[0], leaving=True), pods[1], running_pod("a3")], layers) == []


def test_an_outdated_pod_that_does_not_run_goes_whatever_else_is_happening():
    pods = [
        pending_pod("a1", NO_ROOM, "old"),
        pending_pod("a2", None, "old"),
        running_pod("a3", "old", leaving=True),
    ]
    assert retired({"a": 2}, pods, {"a2": 5, "a3": 5}, busy=True) == ["a1", "a2"]


@pytest.mark.parametrize("problem", [None, NO_IMAGE, NO_ROOM], ids=["starting", "no image", "no room"])
def test_a_rollout_stops_at_a_replacement_that_does_not_come_up(problem):
    assert retired({"a": 2}, [running_pod("a1", "old"), pending_pod("a2", problem)], {"a1": 10}) == []


@pytest.mark.parametrize("shard", ["a2", "a2/1"])
def test_a_rollout_waits_until_the_coordinator_reaches_the_replacement(shard):
    pods = [running_pod("a1", "old"), running_pod("a2")]
    assert retired({"a": 2}, pods, {"a1": 10}, cut_off=(shard,)) == []
    assert retired({"a": 2}, pods, {"a1": 10}) == ["a1"]


def test_old_pods_make_room_for_another_groups_new_ones():
    assert retired({"b": 1}, [running_pod("a1"), pending_pod("b1", NO_ROOM)], {"a1": 10}) == ["a1"]
    assert retired({"b": 1}, [running_pod("a1")], {"a1": 10}, refused=["b"]) == ["a1"]
    assert retired({"b": 1}, [running_pod("a1"), pending_pod("b1", NO_IMAGE)], {"a1": 10}) == []
