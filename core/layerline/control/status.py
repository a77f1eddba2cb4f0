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
    """Whether the coordinator serves the target plan, and nothing is left to change."""
    return (
        coordinator.phase == "Serving"
        and _matches(coordinator.plan, decision.target)
        and (coordinator.changing_to is None or _matches(coordinator.plan, coordinator.changing_to))
        and not decision.shortage
    )


def _matches(plan: Plan | None, wanted: Plan) -> bool:
    """Whether the plans are equal but for idle shards that have gone, which is no change worth reporting."""
    return (
        plan is not None
        and (plan.model, plan.sizing, plan.stages) == (wanted.model, wanted.sizing, wanted.stages)
        and set(wanted.assignments) <= set(plan.assignments)
    )


def is_busy(observed: ObservedState, decision: Decision, coordinator: CoordinatorState) -> bool:
    """Whether layers are loading or moving, so that no shard should be taken away.

    A change that keeps failing is not busy, since it may be waiting for a shard to be replaced.
    """
    if decision.incoming:
        return True
    if decision.shortage or decision.directive.asleep or is_settled(decision, coordinator):
        return False
    return not _obstacle(decision, coordinator) or any(s.phase == "Loading" for s in observed.states.values())


def phase_of(
    observed: ObservedState, decision: Decision, coordinator: CoordinatorState
) -> tuple[Phase, Problem | None]:
    """Returns the replica's phase, and why it is not Ready."""
    if decision.refusal:
        return "Failed", decision.refusal
    if decision.directive.asleep:
        if observed.desired.asleep:
            return "Ready", None
        return "Pending", Problem(reason=WAITING, message="waking the shards")
    if decision.shortage:
        message = f"waiting for a replacement shard, since without one {decision.shortage.message}"
        return "Recovering", Problem(reason="WaitingForCapacity", message=message)
    if is_settled(decision, coordinator):
        if observed.all_present and decision.intent == observed.desired.intent:
            return "Ready", None
        return "Pending", Problem(
            reason=WAITING, message=f"waiting for {', '.join(observed.absent) or 'shards'}"
        )
    problem = _obstacle(decision, coordinator)
    if problem and problem.reason not in TRANSIENT:
        return "Failed", problem
    if coordinator.phase == "Interrupted":
        return "Recovering", problem or Problem(reason="Recovering", message="the pipeline is being rebuilt")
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
    """Returns a shard's health, and the rest of a sentence that starts with its name and says why."""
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
    """Returns why the coordinator cannot carry out this decision's directive, if it has been given that."""
    return coordinator.problem if coordinator.directive == decision.directive else None
