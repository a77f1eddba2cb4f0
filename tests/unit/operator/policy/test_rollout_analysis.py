"""When the state of an updated replica fails its rollout."""

from dataclasses import replace

import pytest

from layerline.control.report import Report, UpgradeProgress
from layerline_operator.kube.pods import Pod
from layerline_operator.policy.observations import ReplicaObservation
from layerline_operator.policy.rollout_analysis import RolloutAnalysis
from support.operator_inputs import (
    NO_IMAGE,
    NO_ROOM,
    spec_with,
)


def failure_reasons(times, pods, report, *, served=True, alone=True, due=True):
    analysis, found = RolloutAnalysis(proven={"old"}, served=served), ReplicaObservation(0, (), pods, report)
    failures = [analysis.failure(found, spec_with(), due=due, alone=alone, now=now) for now in times]
    return [failure and failure.reason for failure in failures]


LOADING = Report("Loading", serving=True)
OVERDUE = "ProgressDeadlineExceeded"


def test_a_new_pod_that_cannot_run_fails_the_rollout_soon_and_an_old_one_does_not():
    assert failure_reasons([0, 5, 20], [Pod("a1", problem=NO_IMAGE)], LOADING) == [
        None,
        None,
        "ImagePullFailed",
    ]
    assert failure_reasons([0, 20], [Pod("a1", version="old", problem=NO_IMAGE)], LOADING) == [None, None]


@pytest.mark.parametrize(
    ("report", "options", "expected"),
    [
        (LOADING, {}, [None, None, OVERDUE]),
        (LOADING, {"due": False}, [None, None, None]),
        (Report("Recovering"), {}, [None, OVERDUE, OVERDUE]),
        (Report("Recovering"), {"alone": False}, [None, None, OVERDUE]),
        (Report("Recovering"), {"served": False}, [None, None, OVERDUE]),
    ],
    ids=["serving", "paused", "requests are held", "others take them", "it was down before"],
)
def test_how_long_a_pod_may_wait_for_room(report, options, expected):
    assert failure_reasons([0, 150, 600], [Pod("a1", problem=NO_ROOM)], report, **options) == expected


def test_an_upgrade_is_left_to_its_coordinator_only_while_that_lives():
    def reasons(restarts, coordinator):
        analysis, report = (
            RolloutAnalysis(proven=[""], served=True),
            replace(LOADING, upgrading=UpgradeProgress(None, True, "Loading")),
        )
        pods = [[Pod("c1", role="coordinator", restarts=count)] for count in restarts]
        found = [ReplicaObservation(0, (), listed, report, coordinator=coordinator) for listed in pods]
        failures = [
            analysis.failure(one, spec_with(), due=True, alone=True, now=400 * i)
            for i, one in enumerate(found)
        ]
        return [failure and failure.reason for failure in failures]

    assert reasons([5, 5, 6], "c1") == [None, None, None]
    assert reasons([5, 6, 7], "c1") == [None, None, "CrashLoop"]
    assert reasons([5, 5, 5], None) == [None, None, OVERDUE]


def test_a_pod_that_comes_and_goes_is_no_progress():
    analysis = RolloutAnalysis(proven=(), served=True)

    def failure(now, started):
        found = ReplicaObservation(0, (), [Pod("a1", started=started)], LOADING)
        return analysis.failure(found, spec_with(), due=True, alone=True, now=now)

    assert [failure(now, now % 400 > 0) for now in range(0, 800, 200)] == [None] * 4
    assert failure(800, False).reason == OVERDUE
