"""Decides when a model upgrade starts, goes on and ends, with no I/O.

An upgrade is attached to the decisions for the model that serves, which the loop goes on making.
"""

from collections.abc import Collection

from layerline.control.decide import decide
from layerline.control.decision import Decision, UpgradeAttempts
from layerline.control.desired_state import DesiredState
from layerline.control.observed_state import ObservedState, runs_on
from layerline.control.report import UpgradeProgress
from layerline.control.status import is_busy
from layerline.errors import SHARD_LOST, TRANSIENT, Problem
from layerline.planner.side_by_side import plan_side_by_side
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import SideBySidePlans, Upgrade
from layerline.protocol.plan import Plan, shards_in

_MOST_INTERRUPTIONS = 3
_STEPS_THAT_HOLD_NO_REQUEST = ("Staging", "Loading")


def attempt_key(desired: DesiredState) -> str:
    """Returns the name of an upgrade. A failed one is tried again only under another name."""
    return f"{desired.model.revision} {desired.intent} {desired.attempt}"


def desired_for_serving_model(desired: DesiredState, last: Decision | None) -> DesiredState:
    """Returns the desired state for the model that serves, on today's pods.

    That is `desired` itself unless it names another revision, whose limits and pins may suit only the new
    model.
    """
    if last is None or (old := last.target.model).revision == desired.model.revision:
        return desired
    source = next((s for s in (desired.model, *desired.sources) if s.content == old.content), old)
    return desired.model_copy(
        update={
            "model": source.model_copy(update={"name": old.name, "options": old.options}),
            "members": tuple(member.model_copy(update={"pin": None}) for member in desired.members),
            "intent": last.intent,
            "limits": last.limits,
        }
    )


def cannot_load(
    last: Decision | None, desired: DesiredState, coordinator: CoordinatorState, set_aside: Collection[str]
) -> bool:
    """Whether the old model has never served and its shards keep failing. It is then replaced at once.

    An upgrade waits for calm shards, which a model that kills them as they load it would never allow.
    """
    if last is None or last.incoming or coordinator.plan or desired.paused:
        return False
    if last.target.model.revision == desired.stable_revision:  # A restarted coordinator has no plan either.
        return False
    return any(shard.name in set_aside for shard in shards_in(last.directive.plan.stages))


def review_upgrade(last: Decision, desired: DesiredState, coordinator: CoordinatorState) -> Decision:
    """Returns `last`, updated with what has become of its upgrade.

    After a success that is the new model's own decision. After a failure or an interruption, the upgrade is
    withdrawn and the setback is recorded.
    """
    incoming, upgrade, state = last.incoming, last.directive.upgrade, coordinator.upgrade
    directed = coordinator.directive
    if incoming and directed and directed.plan.model.revision == incoming.target.model.revision:
        return incoming.model_copy(update={"directive": directed, "standby_basis": ""})
    attempts = last.attempts
    if attempts.key != attempt_key(desired):
        attempts = (
            UpgradeAttempts(key=attempt_key(desired), started=attempts.started)
            if incoming
            else UpgradeAttempts()
        )
        upgrade = None
    elif upgrade and state and state.id == upgrade.id and state.step in ("Failed", "Interrupted"):
        attempts, upgrade = _after_setback(attempts, state.problem, state.step == "Interrupted"), None
    elif upgrade and coordinator.incarnation != attempts.coordinator:
        lost = Problem(reason="CoordinatorLost", message="the coordinator was lost")
        attempts, upgrade = _after_setback(attempts, lost, True), None
    # Until the coordinator has taken the withdrawal, it may yet switch.
    withdrawn = not last.directive.upgrade and not state and directed == last.directive
    return _with_upgrade(last, attempts, None if withdrawn else incoming, upgrade)


def carry_over_upgrade(
    decision: Decision,
    last: Decision,
    desired: DesiredState,
    observed: ObservedState,
    coordinator: CoordinatorState,
) -> Decision:
    """Returns `decision` with the upgrade of `last`, unless what that was planned for has changed."""
    upgrade, attempts, state = last.directive.upgrade, last.attempts, coordinator.upgrade
    step = state.step if upgrade and state and state.id == upgrade.id else None
    if upgrade and step != "Finishing":
        plans = [upgrade.directive.plan, *([upgrade.sharing.new] if upgrade.sharing else [])]
        # The new model may have other tensor-parallel groups than the old one.
        needed = {shard.name for plan in plans for shard in shards_in(plan.stages)}
        staying, present = (
            needed <= {s.name for s in on} for on in (observed.ungrouped.staying, observed.ungrouped.present)
        )
        if not staying or _has_moved(upgrade, decision.directive.plan):
            # A model that kills the shards which load it looks like this too.
            if not present and step in ("Loading", "Swapping", "Checking"):
                attempts = _after_setback(
                    attempts, Problem(reason=SHARD_LOST, message="a shard was lost"), True
                )
            upgrade = None
        elif upgrade.directive.plan.model != desired.model or (
            desired.paused and step in (None, *_STEPS_THAT_HOLD_NO_REQUEST)
        ):
            upgrade = None
    return _with_upgrade(decision, attempts, last.incoming, upgrade)


def may_start(
    decision: Decision, desired: DesiredState, observed: ObservedState, coordinator: CoordinatorState
) -> bool:
    """Whether the shards and the pipeline are calm enough for an upgrade, and nothing forbids one."""
    leaving = any(m.leaving for m in desired.members) or len(observed.ungrouped.staying) < len(
        observed.ungrouped.present
    )
    # No new decision is made while the coordinator changes plans, so a shortage stays on record for as long
    # as shards that have come back take to load.
    returning = coordinator.changing_to and runs_on(coordinator.changing_to, observed.present)
    stuck = decision.shortage and not returning
    if coordinator.phase == "Serving":
        moving = is_busy(observed, decision, coordinator)
    elif coordinator.problem:
        moving = coordinator.problem.reason in TRANSIENT and not stuck
    else:
        # Without a working pipeline the upgrade would have to be a swap, so one that is coming back is
        # waited for, unless no request would notice.
        moving = not stuck and (coordinator.phase != "Idle" or coordinator.requests > 0)
    settled = not (observed.absent or leaving or moving or decision.incoming or coordinator.upgrade)
    return settled and not (desired.paused or desired.asleep or decision.attempts.failure)


def start_upgrade(
    decision: Decision, old: ObservedState, new: ObservedState, coordinator: CoordinatorState
) -> Decision:
    """Returns `decision` with an upgrade: side by side if both models fit, and otherwise a swap.

    Raises if the new model does not fit even alone.
    """
    desired, running = new.desired, decision.directive.plan
    incoming = decide(new.as_if_complete, None, None, serving=False, rebalance=False)
    if not desired.complete:
        # The pods are still to change, and the context is chosen again once they have.
        incoming = incoming.model_copy(update={"intent": f"{desired.intent} provisionally"})
    sharing, target = None, incoming.target
    serves = coordinator.phase == "Serving" and coordinator.plan and coordinator.plan.stages == running.stages
    # A shard in two different tensor-parallel groups could make each wait for the other.
    if serves and old.profile.ranks == new.profile.ranks:
        shards = [new.lenient.candidates[shard.names] for shard in new.staying]
        if found := plan_side_by_side(
            old.profile, running, new.profile, target, shards, desired.limits.objective
        ):
            sharing = SideBySidePlans(
                old=running.model_copy(update={"sizing": found[0]}), new=new.as_plan(found[1])
            )
    attempts = decision.attempts
    attempts = attempts.model_copy(
        update={
            "key": attempt_key(desired),
            "started": attempts.started + 1,
            "coordinator": coordinator.incarnation,
        }
    )
    upgrade = Upgrade(
        id=f"{attempts.key} {attempts.started}",
        directive=incoming.directive,
        sharing=sharing,
        policy=desired.upgrades,
    )
    # The standbys are large, and the upgrade's own directive has them.
    directive = incoming.directive.model_copy(update={"standbys": ()})
    return _with_upgrade(decision, attempts, incoming.model_copy(update={"directive": directive}), upgrade)


def progress_of(decision: Decision, coordinator: CoordinatorState | None) -> UpgradeProgress | None:
    """Returns how far the upgrade has come, or None if there is none."""
    if decision.incoming is None:
        return None
    upgrade, state = decision.directive.upgrade, coordinator and coordinator.upgrade
    side_by_side = bool(upgrade and upgrade.sharing)
    if state and state.step != "Failed" and state.step != "Interrupted":
        return UpgradeProgress(decision.incoming.target.model, side_by_side, state.step)
    return UpgradeProgress(
        decision.incoming.target.model, side_by_side, "Loading" if side_by_side else "Staging"
    )


def _after_setback(attempts: UpgradeAttempts, problem: Problem | None, interrupted: bool) -> UpgradeAttempts:
    """Records a failure, which ends the attempts, or an interruption, which ends them if it recurs."""
    if not interrupted:
        return attempts.model_copy(update={"failure": problem})
    count, failure = attempts.interrupted + 1, None
    if count >= _MOST_INTERRUPTIONS:
        message = f"the upgrade was interrupted {count} times; the last time, {problem and problem.message}"
        failure = Problem(reason="UpgradeInterrupted", message=message)
    return attempts.model_copy(update={"interrupted": count, "failure": failure})


def _has_moved(upgrade: Upgrade, plan: Plan) -> bool:
    """Whether the old model's stages have changed since the side-by-side plans were made."""
    return upgrade.sharing is not None and upgrade.sharing.old.stages != plan.stages


def _with_upgrade(
    decision: Decision, attempts: UpgradeAttempts, incoming: Decision | None, upgrade: Upgrade | None
) -> Decision:
    directive = decision.directive.model_copy(update={"upgrade": upgrade})
    return decision.model_copy(update={"attempts": attempts, "incoming": incoming, "directive": directive})
