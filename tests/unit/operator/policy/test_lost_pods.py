"""Which silent pods the operator gives up, and which nodes it then avoids."""

from dataclasses import replace

import pytest

from layerline.control.report import Report
from layerline_operator.policy.lost_pods import LostPodDetector, responsive_pods
from support.operator_inputs import (
    NO_ROOM,
    pending_pod,
    running_pod,
)


def lost(detector, pods, heard, now):
    return [one.name for one in detector.lost(pods, heard, 5, now)]


def test_a_silent_pod_is_given_up_after_a_while_and_its_node_avoided_for_a_while():
    detector, pods = LostPodDetector(), [running_pod("a1"), running_pod("a2", node="n2")]
    assert [lost(detector, pods, ["a1"], now) for now in (0, 14, 15)] == [[], [], ["a2"]]
    assert (detector.suspect_nodes(16), detector.suspect_nodes(200)) == (["n2"], [])


def test_an_answer_or_a_restart_starts_the_time_again():
    detector, one = LostPodDetector(), running_pod("a1")
    lost(detector, [one], [], 0)
    lost(detector, [one], ["a1"], 10)
    assert lost(detector, [one], [], 20) == []
    assert lost(detector, [replace(one, restarts=1)], [], 40) == []


@pytest.mark.parametrize(
    ("silent", "given_up"),
    [
        (running_pod("a1", started=False), False),
        (pending_pod("a1", NO_ROOM), False),
        (replace(pending_pod("a1"), node="dead"), True),
    ],
    ids=["restarting or pulling", "unscheduled", "bound to a node that never takes it"],
)
def test_a_pod_that_has_not_started_is_lost_only_if_its_node_never_takes_it(silent, given_up):
    detector = LostPodDetector()
    lost(detector, [silent], [], 0)
    assert bool(lost(detector, [silent], [], 1000)) is given_up


def test_an_operator_that_reaches_nobody_believes_the_kubelets():
    detector, pods = (
        LostPodDetector(),
        [running_pod("a1"), running_pod("a2", node="n2"), running_pod("a3", node="n3", ready=False)],
    )
    lost(detector, pods, [], 0)
    assert lost(detector, pods, [], 1000) == ["a3"]


def test_a_shard_that_the_coordinator_cannot_reach_is_silent_unless_it_reaches_none():
    def heard(**health):
        report = Report("Recovering", shards=dict.fromkeys(health), health=health)
        return responsive_pods([running_pod("c1", role="coordinator")], report)

    assert heard(a1="Healthy", a2="Failed") == {"a1", "c1"}
    assert heard(a1="Failed", a2="Failed") == {"a1", "a2"}
