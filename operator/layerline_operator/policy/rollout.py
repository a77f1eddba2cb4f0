"""Takes a rollout from the edit to its outcome, by functions from one stored state to the next.

These only choose each replica's template. The replica's reconciler and control loop then carry that out.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from layerline.control.report import Event
from layerline.errors import Problem
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.kube.cluster_ref import fingerprint
from layerline_operator.policy.rolling_update import RolloutStrategy, next_replica_states
from layerline_operator.state.records import Outcome, ReplicaState, RolloutRecord, StoredCluster
from layerline_operator.state.replica_template import ReplicaTemplate

REMEMBERED_ROLLOUTS = 8
# A model is resolved to a revision, or its source is still at work on that, or its source has a problem.
SourceState = Literal["Pinned", "Working", "Broken"]


@dataclass(frozen=True)
class RolloutObservation:
    """How far one replica has come with the template that its `ReplicaState` names."""

    serving: bool = False
    checked: bool = False  # It has passed the rollout check, or need not.
    settled: bool = False  # It serves the template with all its pods.
    failure: Problem | None = None
    gone: bool = False  # It was retiring, and has no pod left.


def templates_to_reuse(stored: StoredCluster) -> list[ReplicaTemplate]:
    """Returns the templates whose pods an edit should leave as they are where it can, best first."""
    if stored.stable is None:
        return []  # Nothing has served yet, and a new release's pods may be the cure.
    stable = stored.blueprints[stored.stable]
    return [stable, stored.target] if stored.rollout.failure else [stored.target, stable]


def begin(
    stored: StoredCluster, spec: InferenceClusterSpec, template: ReplicaTemplate, now: str
) -> StoredCluster:
    """Starts a rollout of `template`, unless that is the latest one and has not earned another try."""
    policy, template_id = spec.rollout, template.id
    terms = fingerprint(
        [spec.model.choices(), policy.check.choices(), policy.progress_deadline_seconds, policy.retry]
    )
    stored = stored.model_copy(update={"blueprints": stored.blueprints | {template_id: template}})
    if stored.rollouts:
        last = stored.rollout
        if last.blueprint == template_id and (last.terms == terms or not last.failure):
            return _amended(stored, terms=terms)
        stored = _ended(stored, "RolledBack" if last.failure else "Superseded", now)
    number = stored.rollout.number + 1 if stored.rollouts else 1
    rollout = RolloutRecord(number=number, blueprint=template_id, uri=spec.model.uri, terms=terms)
    return stored.model_copy(update={"rollouts": (rollout, *stored.rollouts[:REMEMBERED_ROLLOUTS])})


def resolve(stored: StoredCluster, revision: str) -> StoredCluster:
    """Records the revision that the latest rollout's model has resolved to."""
    return stored if stored.rollout.failure else _amended(stored, revision=revision)


def fail(stored: StoredCluster, problem: Problem) -> StoredCluster:
    """Marks the latest rollout as failed. One with nothing to go back to cannot fail, and keeps trying."""
    reversible = stored.stable not in (None, stored.rollout.blueprint)
    return _amended(stored, failure=problem) if reversible and not stored.rollout.failure else stored


def awaits_promotion(stored: StoredCluster, spec: InferenceClusterSpec, template_id: str) -> bool:
    """Returns whether only a canary may run this template, until the user promotes its rollout."""
    canary = spec.rollout.canary
    number = next((rollout.number for rollout in stored.rollouts if rollout.blueprint == template_id), 0)
    return canary is not None and canary.promoted != number and stored.stable not in (None, template_id)


def current_strategy(
    stored: StoredCluster, spec: InferenceClusterSpec, source: SourceState
) -> RolloutStrategy:
    """Returns where the replicas are to go now. `source` is the state of the latest rollout's model."""
    target, policy = stored.rollout.blueprint, spec.rollout
    stable = stored.stable or target
    strategy = RolloutStrategy(
        stable, stable, spec.replicas, policy.effective_max_unavailable, policy.max_surge
    )
    if stable == target or stored.rollout.failure or source == "Broken":
        return strategy
    frozen = policy.paused or source == "Working"
    return replace(strategy, target=target, canary=awaits_promotion(stored, spec, target), frozen=frozen)


def advance(
    stored: StoredCluster,
    spec: InferenceClusterSpec,
    source: SourceState,
    observations: Mapping[int, RolloutObservation],
    now: str,
) -> StoredCluster:
    """Returns the state after one reconcile's observations, which are by replica index.

    It records each replica's progress, fails or completes the rollout, takes the rolling update's next steps,
    and drops the templates that are no longer needed.
    """
    states = {}
    for index, state in stored.replicas.items():
        observed = observations[index]
        if observed.failure and not state.retiring and state.blueprint == stored.rollout.blueprint:
            stored = fail(stored, observed.failure)
        if not observed.gone:
            states[index] = state if state.retiring else _as_observed(state, observed, stored)
    stored = _concluded(stored.model_copy(update={"replicas": states}), now)
    serving = [index for index, observed in observations.items() if observed.serving]
    states = next_replica_states(states, serving, current_strategy(stored, spec, source))
    needed = {stored.stable, stored.rollout.blueprint, *(state.blueprint for state in states.values())}
    templates = {
        template_id: template for template_id, template in stored.blueprints.items() if template_id in needed
    }
    return stored.model_copy(update={"replicas": _first_opened(states, stored), "blueprints": templates})


def undo_patch(stored: StoredCluster, spec: InferenceClusterSpec) -> list[dict[str, Any]]:
    """Returns the JSON patch that takes `spec` back to what last served before it, or none if nothing did."""
    complete = stored.stable == stored.rollout.blueprint
    earlier = stored.blueprints[stored.stable].choices if stored.stable and not complete else stored.former
    if earlier is None:
        return []
    earlier = stored.target.rolled_part_of(earlier)
    rolled, written, patch = stored.target.choices, spec.choices(), []
    for name in sorted(rolled.keys() | earlier.keys()):
        now, then = rolled.get(name, {}), earlier.get(name, {})
        if now == then:
            continue
        if isinstance(then, dict):  # The section's fields that need no rollout stay as they are.
            then = {field: value for field, value in written.get(name, {}).items() if field not in now} | then
        patch.append({"op": "add", "path": f"/spec/{name}", "value": then})
    return patch


def transition_events(before: StoredCluster, after: StoredCluster) -> list[Event]:
    """Returns the Events that tell users of a change in the stored state."""
    rollout, events = after.rollout, []
    last = before.rollout if before.rollouts and before.rollout.number == rollout.number else None
    name = f"rollout {rollout.number} ({rollout.uri})"
    if last is None:
        events.append(Event("RolloutStarted", f"{name} has started"))
    if rollout.failure and not (last and last.failure):
        message = f"{name} has failed and is rolled back: {rollout.failure.message}"
        events.append(Event("RolloutFailed", message, warning=True))
    if rollout.outcome == "Complete" and not (last and last.outcome):
        events.append(Event("RolloutComplete", f"{name} is complete"))
    for index, state in after.replicas.items():
        if index not in before.replicas:
            events.append(Event("ReplicaAdded", f"replica {index} is starting"))
        elif state.retiring and not before.replicas[index].retiring:
            events.append(Event("ReplicaDraining", f"replica {index} finishes its requests and goes"))
    if after.asleep and not before.asleep:
        events.append(Event("FellAsleep", "no request came within the idle timeout, so the shards go"))
    if before.asleep and not after.asleep and not all(state.retiring for state in after.replicas.values()):
        events.append(Event("Waking", "the shards are starting"))
    return events


def _as_observed(state: ReplicaState, observed: RolloutObservation, stored: StoredCluster) -> ReplicaState:
    if observed.failure and stored.stable and state.blueprint != stored.stable:
        # A replica that fails goes back at once, even while the others stand still.
        return ReplicaState(blueprint=stored.stable, opened=state.opened)
    opened = state.opened or (observed.serving and observed.checked)
    arrived = state.arrived or (state.opened and observed.settled and observed.checked)
    return state.model_copy(update={"opened": opened, "arrived": arrived})


def _first_opened(states: dict[int, ReplicaState], stored: StoredCluster) -> dict[int, ReplicaState]:
    """Lets replicas of the stable template into the Service before they serve, if no other is in it.

    With no other replica to go to, a request is better held while one loads than refused.
    """
    if any(state.opened and not state.retiring for state in states.values()):
        return states
    return {
        index: state.model_copy(update={"opened": True})
        if stored.stable in (None, state.blueprint) and not state.retiring
        else state
        for index, state in states.items()
    }


def _concluded(stored: StoredCluster, now: str) -> StoredCluster:
    """Gives the latest rollout its outcome once its replicas have arrived, or have all gone back."""
    rollout = stored.rollout
    goal = stored.stable if rollout.failure else rollout.blueprint
    arrived = [s.blueprint == goal and s.arrived for s in stored.replicas.values() if not s.retiring]
    if rollout.failure:
        return _ended(stored, "RolledBack", now) if all(arrived) else stored
    # The very first replica to serve shows that there is something to go back to.
    if any(arrived) and (all(arrived) or stored.stable is None):
        replaced = stored.stable and stored.stable != goal and stored.blueprints[stored.stable].choices
        former = replaced or stored.former
        return _ended(stored.model_copy(update={"stable": goal, "former": former}), "Complete", now)
    return stored


def _ended(stored: StoredCluster, outcome: Outcome, now: str) -> StoredCluster:
    return stored if stored.rollout.outcome else _amended(stored, outcome=outcome, ended=now)


def _amended(stored: StoredCluster, **fields: object) -> StoredCluster:
    rollouts = (stored.rollout.model_copy(update=fields), *stored.rollouts[1:])
    return stored.model_copy(update={"rollouts": rollouts})
