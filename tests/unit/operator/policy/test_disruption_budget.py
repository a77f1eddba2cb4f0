"""How many pods the disruption budget protects."""

from layerline_operator.policy.disruption_budget import DisruptionBudget
from support.operator_inputs import (
    NO_ROOM,
    pending_pod,
    running_pod,
)


def test_the_budget_lets_one_pod_go_at_a_time():
    budget, pods = (
        DisruptionBudget(),
        [running_pod("a1"), running_pod("a2"), running_pod("c1", role="coordinator")],
    )
    assert budget.min_available(3, pods, loading=False, now=0) == 2
    assert budget.min_available(3, [*pods, running_pod("a0", leaving=True)], loading=True, now=1) == 3


def test_the_budget_stops_waiting_for_a_pod_that_stays_away():
    budget, pods = (
        DisruptionBudget(),
        [running_pod("a1"), pending_pod("a2", NO_ROOM), running_pod("c1", role="coordinator")],
    )
    assert budget.min_available(3, pods, loading=False, now=0) == 2
    assert budget.min_available(3, pods, loading=True, now=60) == 2
    assert budget.min_available(3, pods, loading=False, now=60) == 1
    assert budget.min_available(3, pods, loading=True, now=10_000) == 1
