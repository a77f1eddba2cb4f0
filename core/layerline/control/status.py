"""Puts what the loop saw and decided into words: the phase, and each shard's health."""

from collections.abc import Collection, Mapping

from layerline.control.decide import WAITING
from layerline.control.decision import Decision
from layerline.control.desired_state import Member
from layerline.control.observed_state import ObservedState
from layerline.control.report import Health, Phase
from layerline.errors import TRANSIENT, Problem
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.plan import Plan
from layerline.protocol.shard_state import ShardState

_DEGRADED_SLOWDOWN = 2.0


def is_settled(decision: Decision, coordinator: CoordinatorState) -> bool:
    return (
        coordinator.phase == "Serving"
        and _covers(coordinator.plan, decision.target)
        and (coordinator.changing_to is None or _covers(coordinator.plan, coordinator.changing_to))
        and not decision.shortage
    )


def _covers(plan: Plan | None, wanted: Plan) -> bool:
    """Equal but for idle shards that have gone, whose going is no change worth reporting."""
    return (
        plan is not None
        and (plan.model, plan.sizing, plan.stages) == (wanted.model, wanted.sizing, wanted.stages)
        and set(wanted.assignments) <= set(plan.assignments)
    )


def is_busy(now: ObservedState, decision: Decision, coordinator: CoordinatorState) -> bool:
    """A change that keeps failing is not busy: it may be waiting for a shard to be replaced."""
    if decision.incoming:
        return True
    if decision.shortage or decision.directive.asleep or is_settled(decision, coordinator):
        return False
    return not _obstacle(decision, coordinator) or any(s.phase == "Loading" for s in now.states.values())


def phase_of(
    now: ObservedState, decision: Decision, coordinator: CoordinatorState
) -> tuple[Phase, Problem | None]:
    if decision.refusal:
        return "Failed", decision.refusal
    if decision.directive.asleep:
        if now.goal.asleep:
            return "Ready", None
        return "Pending", Problem(reason=WAITING, message="waking the shards")
    if decision.shortage:
        message = f"waiting for a replacement shard, since without one {decision.shortage.message}"
        return "Recovering", Problem(reason="WaitingForCapacity", message=message)
    if is_settled(decision, coordinator):
        if now.whole and decision.intent == now.goal.intent:
            return "Ready", None
        return "Pending", Problem(reason=WAITING, message=f"waiting for {', '.join(now.absent) or 'shards'}")
    problem = _obstacle(decision, coordinator)
    if problem and problem.reason not in TRANSIENT:
        return "Failed", problem
    if coordinator.phase == "Interrupted":
        return "Recovering", problem or Problem(reason="Recovering", message="the ring is being rebuilt")
    return "Loading", problem or Problem(reason="Loading", message="the shards are loading their layers")


def health_of(
    member: Member,
    state: ShardState | None,
    *,
    set_aside: Collection[str],
    cut_off: Collection[str],
    slowdowns: Mapping[str, float],
    taking_over: bool,
) -> tuple[Health, str]:
    if state is None:
        return "Failed", "does not answer"
    if member.name in cut_off:
        return "Failed", "does not answer the coordinator"
    if member.name in set_aside:
        return "Degraded", "keeps failing and is set aside for a while"
    if taking_over and state.phase != "Serving":
        return "Recovering", "is taking up layers"
    if member.oom_kills:
        return "Degraded", "ran out of memory and is given less"
    if slowdowns.get(member.name, 1.0) >= _DEGRADED_SLOWDOWN:
        return "Degraded", "is much slower than its probe"
    return "Healthy", "is healthy"


def _obstacle(decision: Decision, coordinator: CoordinatorState) -> Problem | None:
    return coordinator.problem if coordinator.directive == decision.directive else None
