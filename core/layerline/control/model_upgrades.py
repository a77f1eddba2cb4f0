"""When an upgrade starts, stays and ends. It rides on the decisions for the model that serves. No I/O."""

from layerline.control.decide import decide
from layerline.control.decision import Decision, UpgradeAttempts
from layerline.control.desired_state import DesiredState
from layerline.control.observed_state import ObservedState
from layerline.control.report import UpgradeProgress
from layerline.control.status import is_busy
from layerline.errors import SHARD_LOST, TRANSIENT, Problem
from layerline.planner.side_by_side import plan_side_by_side
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import SideBySidePlans, Upgrade
from layerline.protocol.plan import Plan, shards_in

_MOST_INTERRUPTIONS = 3
_HOLDING_NOTHING = ("Staging", "Loading")


def attempt_key(goal: DesiredState) -> str:
    return f"{goal.model.revision} {goal.intent} {goal.attempt}"


def desired_for_serving_model(goal: DesiredState, last: Decision | None) -> DesiredState:
    """For the model that serves, on today's pods. The new limits and pins may suit only the new model."""
    if last is None or (old := last.target.model).revision == goal.model.revision:
        return goal
    source = next((s for s in (goal.model, *goal.sources) if s.content == old.content), old)
    return goal.model_copy(
        update={
            "model": source.model_copy(update={"name": old.name, "options": old.options}),
            "members": tuple(member.model_copy(update={"pin": None}) for member in goal.members),
            "intent": last.intent,
            "limits": last.limits,
        }
    )


def reviewed(last: Decision, goal: DesiredState, coordinator: CoordinatorState) -> Decision:
    """Takes in what has become of the upgrade."""
    incoming, order, state = last.incoming, last.directive.upgrade, coordinator.upgrade
    directed = coordinator.directive
    if incoming and directed and directed.plan.model.revision == incoming.target.model.revision:
        return incoming.model_copy(update={"directive": directed, "standby_basis": ""})
    attempts = last.attempts
    if attempts.key != attempt_key(goal):
        attempts = (
            UpgradeAttempts(key=attempt_key(goal), started=attempts.started)
            if incoming
            else UpgradeAttempts()
        )
        order = None
    elif order and state and state.id == order.id and state.step in ("Failed", "Interrupted"):
        attempts, order = _after_setback(attempts, state.problem, state.step == "Interrupted"), None
    elif order and coordinator.incarnation != attempts.coordinator:
        lost = Problem(reason="CoordinatorLost", message="the coordinator was lost")
        attempts, order = _after_setback(attempts, lost, True), None
    # Until the coordinator has taken the withdrawal, it may yet switch.
    withdrawn = not last.directive.upgrade and not state and directed == last.directive
    return _with(last, attempts, None if withdrawn else incoming, order)


def carried_over(
    decision: Decision, last: Decision, goal: DesiredState, now: ObservedState, coordinator: CoordinatorState
) -> Decision:
    """`decision`, with the upgrade of `last` unless what that was planned for has changed."""
    order, attempts, state = last.directive.upgrade, last.attempts, coordinator.upgrade
    step = state.step if order and state and state.id == order.id else None
    if order and step != "Finishing":
        plans = [order.directive.plan, *([order.sharing.new] if order.sharing else [])]
        # The new model may have other teams than `now`.
        needed = {shard.name for plan in plans for shard in shards_in(plan.stages)}
        staying, present = (needed <= {s.name for s in on} for on in (now.alone.staying, now.alone.present))
        if not staying or _has_moved(order, decision.directive.plan):
            # A model that kills the shards which load it looks like this too.
            if not present and step in ("Loading", "Swapping", "Checking"):
                attempts = _after_setback(
                    attempts, Problem(reason=SHARD_LOST, message="a shard was lost"), True
                )
            order = None
        elif order.directive.plan.model != goal.model or (goal.paused and step in (None, *_HOLDING_NOTHING)):
            order = None
    return _with(decision, attempts, last.incoming, order)


def may_start(
    decision: Decision, goal: DesiredState, now: ObservedState, coordinator: CoordinatorState
) -> bool:
    leaving = any(m.leaving for m in goal.members) or len(now.alone.staying) < len(now.alone.present)
    if coordinator.phase == "Serving":
        moving = is_busy(now, decision, coordinator)
    elif coordinator.problem:
        moving = coordinator.problem.reason in TRANSIENT and not decision.shortage
    else:
        # A ring that is coming back is waited for, or it would have to be a swap, unless nobody would notice.
        moving = not decision.shortage and (coordinator.phase != "Idle" or coordinator.requests > 0)
    settled = not (now.absent or leaving or moving or decision.incoming or coordinator.upgrade)
    return settled and not (goal.paused or goal.asleep or decision.attempts.failure)


def started(
    decision: Decision, old: ObservedState, new: ObservedState, coordinator: CoordinatorState
) -> Decision:
    """Raises if the new model does not fit."""
    goal, running = new.goal, decision.directive.plan
    incoming = decide(new.as_if_complete, None, None, serving=False, rebalance=False)
    if not goal.complete:
        # The pods are still to change, and the context is chosen again once they have.
        incoming = incoming.model_copy(update={"intent": f"{goal.intent} provisionally"})
    sharing, target = None, incoming.target
    serves = coordinator.phase == "Serving" and coordinator.plan and coordinator.plan.stages == running.stages
    # A shard in two different teams could have each wait for the other.
    if serves and old.profile.ranks == new.profile.ranks:
        shards = [new.lenient.candidates[shard.names] for shard in new.staying]
        if found := plan_side_by_side(
            old.profile, running, new.profile, target, shards, goal.limits.objective
        ):
            sizing = running.sizing.model_copy(update={"pages": found[0]})
            sharing = SideBySidePlans(
                old=running.model_copy(update={"sizing": sizing}), new=new.as_plan(found[1])
            )
    attempts = decision.attempts
    attempts = attempts.model_copy(
        update={
            "key": attempt_key(goal),
            "started": attempts.started + 1,
            "coordinator": coordinator.incarnation,
        }
    )
    order = Upgrade(
        id=f"{attempts.key} {attempts.started}",
        directive=incoming.directive,
        sharing=sharing,
        policy=goal.upgrades,
    )
    # The standbys are large, and the order has them.
    directive = incoming.directive.model_copy(update={"standbys": ()})
    return _with(decision, attempts, incoming.model_copy(update={"directive": directive}), order)


def progress_of(decision: Decision, coordinator: CoordinatorState | None) -> UpgradeProgress | None:
    if decision.incoming is None:
        return None
    order, state = decision.directive.upgrade, coordinator and coordinator.upgrade
    side_by_side = bool(order and order.sharing)
    if state and state.step != "Failed" and state.step != "Interrupted":
        return UpgradeProgress(decision.incoming.target.model, side_by_side, state.step)
    return UpgradeProgress(
        decision.incoming.target.model, side_by_side, "Loading" if side_by_side else "Staging"
    )


def _after_setback(attempts: UpgradeAttempts, problem: Problem | None, interrupted: bool) -> UpgradeAttempts:
    if not interrupted:
        return attempts.model_copy(update={"failure": problem})
    count, failure = attempts.interrupted + 1, None
    if count >= _MOST_INTERRUPTIONS:
        message = f"the upgrade was interrupted {count} times; the last time, {problem and problem.message}"
        failure = Problem(reason="UpgradeInterrupted", message=message)
    return attempts.model_copy(update={"interrupted": count, "failure": failure})


def _has_moved(order: Upgrade, plan: Plan) -> bool:
    return order.sharing is not None and order.sharing.old.stages != plan.stages


def _with(
    decision: Decision, attempts: UpgradeAttempts, incoming: Decision | None, order: Upgrade | None
) -> Decision:
    directive = decision.directive.model_copy(update={"upgrade": order})
    return decision.model_copy(update={"attempts": attempts, "incoming": incoming, "directive": directive})
