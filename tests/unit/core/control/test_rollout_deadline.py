"""How long a rollout may stall, as both the operator and the coordinator judge it."""

import pytest

from layerline.control.rollout_deadline import FaultTimer, ProgressTimer, rollback_policy, stall_limit_seconds
from layerline.errors import Problem
from layerline.protocol.directive import Check, UpgradePolicy

FAULT = Problem(reason="ImagePullFailed", message="no such image")


@pytest.mark.parametrize(
    ("deadline", "holding", "limit"), [(600, False, 600), (600, True, 150), (20, True, 20)]
)
def test_held_requests_keep_half_their_time_for_the_rollback(deadline, holding, limit):
    assert stall_limit_seconds(deadline, 300, holding=holding) == limit


@pytest.mark.parametrize(("deadline", "kept"), [(5, 600), (900, 900)])
def test_neither_the_check_nor_a_short_deadline_applies_to_a_rollback(deadline, kept):
    policy = UpgradePolicy(drain_seconds=7, progress_deadline_seconds=deadline, check=Check(expect="new"))
    assert rollback_policy(policy) == UpgradePolicy(drain_seconds=7, progress_deadline_seconds=kept)


def test_starting_over_is_no_progress():
    timer = ProgressTimer()
    for now, mark in ((0, "started"), (9, "loading"), (18, "started")):
        assert timer.overdue(mark, "a pod", 10, now) is None
    assert timer.overdue("loading", "a pod", 10, 19) == Problem(
        reason="ProgressDeadlineExceeded", message="no progress for 10 s: a pod"
    )


def test_time_in_which_no_progress_is_expected_does_not_count():
    timer = ProgressTimer()
    for now, mark in ((0, "started"), (50, None), (100, None), (109, "started")):
        assert timer.overdue(mark, "a pod", 10, now) is None
    assert timer.overdue("started", "a pod", 10, 110)


@pytest.mark.parametrize(("limit", "grace"), [(600, 15), (4, 4)])
def test_a_fault_counts_once_it_has_lasted_without_a_break(limit, grace):
    timer = FaultTimer()
    for now, fault in ((0, FAULT), (1, None), (100, FAULT), (99 + grace, FAULT)):
        assert timer.lasting(fault, limit, now) is None
    assert timer.lasting(FAULT, limit, 100 + grace) == FAULT
