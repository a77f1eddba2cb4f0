"""The life of a rollout, from the edit to its outcome, as functions from one stored state to the next.

No I/O and no clock. A replica's own control loop carries out whichever blueprint it is given here.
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
SourceState = Literal["Pinned", "Working", "Broken"]


@dataclass(frozen=True)
class RolloutObservation:
    """How a replica was found, with the blueprint that its slot names."""

    serving: bool = False
    checked: bool = False  # it has passed the check, or need not
    settled: bool = False  # it serves the blueprint with all its pods
    failure: Problem | None = None
    gone: bool = False  # it was retiring, and has no pod left


def templates_to_reuse(stored: StoredCluster) -> list[ReplicaTemplate]:
    """The blueprints whose pods an edit should leave as they are, where it can."""
    if stored.stable is None:
        return []  # nothing has served yet, and a new release may be the cure
    stable = stored.blueprints[stored.stable]
    return [stable, stored.target] if stored.rollout.failure else [stored.target, stable]


def begin(
    stored: StoredCluster, spec: InferenceClusterSpec, blueprint: ReplicaTemplate, now: str
) -> StoredCluster:
    """Starts a rollout of `blueprint`, unless that is the latest one and has not earned another try."""
    policy, key = spec.rollout, blueprint.id
    terms = fingerprint(
        [spec.model.choices(), policy.check.choices(), policy.progress_deadline_seconds, policy.retry]
    )
    stored = stored.model_copy(update={"blueprints": stored.blueprints | {key: blueprint}})
    if stored.rollouts:
        last = stored.rollout
        if last.blueprint == key and (last.terms == terms or not last.failure):
            return _amended(stored, terms=terms)
        stored = _ended(stored, "RolledBack" if last.failure else "Superseded", now)
    number = stored.rollout.number + 1 if stored.rollouts else 1
    rollout = RolloutRecord(number=number, blueprint=key, uri=spec.model.uri, terms=terms)
    return stored.model_copy(update={"rollouts": (rollout, *stored.rollouts[:REMEMBERED_ROLLOUTS])})


def resolve(stored: StoredCluster, revision: str) -> StoredCluster:
    return stored if stored.rollout.failure else _amended(stored, revision=revision)


def fail(stored: StoredCluster, problem: Problem) -> StoredCluster:
    """With nothing to go back to, a rollout cannot fail: it keeps trying."""
    reversible = stored.stable not in (None, stored.rollout.blueprint)
    return _amended(stored, failure=problem) if reversible and not stored.rollout.failure else stored


def awaits_promotion(stored: StoredCluster, spec: InferenceClusterSpec, blueprint: str) -> bool:
    canary = spec.rollout.canary
    number = next((rollout.number for rollout in stored.rollouts if rollout.blueprint == blueprint), 0)
    return canary is not None and canary.promoted != number and stored.stable not in (None, blueprint)


def current_strategy(
    stored: StoredCluster, spec: InferenceClusterSpec, source: SourceState
) -> RolloutStrategy:
    """`source` is that of the latest rollout's model."""
    target, policy = stored.rollout.blueprint, spec.rollout
    stable = stored.stable or target
    strategy = RolloutStrategy(
        stable, stable, spec.replicas, policy.effective_max_unavailable, policy.max_surge
    )
    if stable == target or stored.rollout.failure or source == "Broken":
        return strategy
    frozen = policy.paused or source == "Working"
    return replace(strategy, blueprint=target, canary=awaits_promotion(stored, spec, target), frozen=frozen)


def advance(
    stored: StoredCluster,
    spec: InferenceClusterSpec,
    source: SourceState,
    sightings: Mapping[int, RolloutObservation],
    now: str,
) -> StoredCluster:
    slots = {}
    for index, slot in stored.replicas.items():
        seen = sightings[index]
        if seen.failure and not slot.retiring and slot.blueprint == stored.rollout.blueprint:
            stored = fail(stored, seen.failure)
        if not seen.gone:
            slots[index] = slot if slot.retiring else _as_seen(slot, seen, stored)
    stored = _concluded(stored.model_copy(update={"replicas": slots}), now)
    serving = [index for index, seen in sightings.items() if seen.serving]
    slots = next_replica_states(slots, serving, current_strategy(stored, spec, source))
    needed = {stored.stable, stored.rollout.blueprint, *(slot.blueprint for slot in slots.values())}
    blueprints = {key: blueprint for key, blueprint in stored.blueprints.items() if key in needed}
    return stored.model_copy(update={"replicas": _first_opened(slots, stored), "blueprints": blueprints})


def undo_patch(stored: StoredCluster, spec: InferenceClusterSpec) -> list[dict[str, Any]]:
    """The JSON patch that takes `spec` back to what last served before it. Empty if nothing did."""
    complete = stored.stable == stored.rollout.blueprint
    earlier = stored.blueprints[stored.stable].choices if stored.stable and not complete else stored.former
    if earlier is None:
        return []
    rolled, written, patch = stored.target.choices, spec.choices(), []
    for name in sorted(rolled.keys() | earlier.keys()):
        now, then = rolled.get(name, {}), earlier.get(name, {})
        if now == then:
            continue
        if isinstance(then, dict):  # its fields that need no rollout stay as they are
            then = {key: value for key, value in written.get(name, {}).items() if key not in now} | then
        patch.append({"op": "add", "path": f"/spec/{name}", "value": then})
    return patch


def transition_events(before: StoredCluster, after: StoredCluster) -> list[Event]:
    rollout, found = after.rollout, []
    last = before.rollout if before.rollouts and before.rollout.number == rollout.number else None
    name = f"rollout {rollout.number} ({rollout.uri})"
    if last is None:
        found.append(Event("RolloutStarted", f"{name} has started"))
    if rollout.failure and not (last and last.failure):
        message = f"{name} has failed and is rolled back: {rollout.failure.message}"
        found.append(Event("RolloutFailed", message, warning=True))
    if rollout.outcome == "Complete" and not (last and last.outcome):
        found.append(Event("RolloutComplete", f"{name} is complete"))
    for index, slot in after.replicas.items():
        if index not in before.replicas:
            found.append(Event("ReplicaAdded", f"replica {index} is starting"))
        elif slot.retiring and not before.replicas[index].retiring:
            found.append(Event("ReplicaDraining", f"replica {index} finishes its requests and goes"))
    if after.asleep and not before.asleep:
        found.append(Event("FellAsleep", "no request came within the idle timeout, so the shards go"))
    if before.asleep and not after.asleep and not all(slot.retiring for slot in after.replicas.values()):
        found.append(Event("Waking", "the shards are starting"))
    return found


def _as_seen(slot: ReplicaState, seen: RolloutObservation, stored: StoredCluster) -> ReplicaState:
    if seen.failure and stored.stable and slot.blueprint != stored.stable:
        return ReplicaState(
            blueprint=stored.stable, opened=slot.opened
        )  # at once, even while others stand still
    opened = slot.opened or (seen.serving and seen.checked)
    arrived = slot.arrived or (slot.opened and seen.settled and seen.checked)
    return slot.model_copy(update={"opened": opened, "arrived": arrived})


def _first_opened(slots: dict[int, ReplicaState], stored: StoredCluster) -> dict[int, ReplicaState]:
    """With no other replica to go to, a request is better held while one loads than refused."""
    if any(slot.opened and not slot.retiring for slot in slots.values()):
        return slots
    return {
        index: slot.model_copy(update={"opened": True})
        if stored.stable in (None, slot.blueprint) and not slot.retiring
        else slot
        for index, slot in slots.items()
    }


def _concluded(stored: StoredCluster, now: str) -> StoredCluster:
    rollout = stored.rollout
    goal = stored.stable if rollout.failure else rollout.blueprint
    there = [s.blueprint == goal and s.arrived for s in stored.replicas.values() if not s.retiring]
    if rollout.failure:
        return _ended(stored, "RolledBack", now) if all(there) else stored
    # The very first replica to serve shows that there is something to go back to.
    if any(there) and (all(there) or stored.stable is None):
        replaced = stored.stable and stored.stable != goal and stored.blueprints[stored.stable].choices
        former = replaced or stored.former
        return _ended(stored.model_copy(update={"stable": goal, "former": former}), "Complete", now)
    return stored


def _ended(stored: StoredCluster, outcome: Outcome, now: str) -> StoredCluster:
    return stored if stored.rollout.outcome else _amended(stored, outcome=outcome, ended=now)


def _amended(stored: StoredCluster, **fields: object) -> StoredCluster:
    rollouts = (stored.rollout.model_copy(update=fields), *stored.rollouts[1:])
    return stored.model_copy(update={"rollouts": rollouts})
