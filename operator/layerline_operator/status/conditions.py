"""Builds the resource's conditions, and the Events that their changes call for."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from layerline.control.report import Event
from layerline.control.tp_groups import plaintext_tp_groups
from layerline.errors import SHARD_BUSY, UNREACHABLE, Problem
from layerline_operator.kube.client import Document
from layerline_operator.policy.observations import ClusterObservation
from layerline_operator.policy.source_readiness import SOURCE_WORKING
from layerline_operator.status.schema import Condition
from layerline_operator.status.unreserved_memory import unreserved_memory

# These reasons' messages quote free memory or disk space, which differs a little at every reconcile.
_REASONS_WITH_DRIFTING_FIGURES = ("ModelDoesNotFit", "WaitingForCapacity", "DiskFull")
_PROGRESS_REASONS = ("Loading", "Updating", "Upgrading", "Draining")
_ROUTINE_REASONS = (*SOURCE_WORKING, *_PROGRESS_REASONS, "WaitingForShards", UNREACHABLE, SHARD_BUSY)
_TYPES_WITH_WARNINGS = (
    "SourceReady",
    "CacheReady",
    "MemoryReserved",
    "GPUsFound",
    "GPUKernels",
    "TrafficEncrypted",
)
_REQUESTED_REASONS = ("RolloutPaused", "AwaitingPromotion")


class _UndatedCondition(NamedTuple):
    """A condition before it is given its generation and its transition time."""

    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


def build_conditions(observed: ClusterObservation, resource: Document, now: str) -> list[Condition]:
    return [_dated(condition, resource, now) for condition in _conditions(observed)]


def halted_conditions(problem: Problem, resource: Document, now: str) -> list[Condition]:
    """Returns the conditions of a resource that the operator cannot act on."""
    conditions = [
        _UndatedCondition("Available", "Unknown", *_reason_and_message(problem)),
        _UndatedCondition("Ready", "False", *_reason_and_message(problem)),
    ]
    return [_dated(condition, resource, now) for condition in conditions]


def condition_events(before: Document, after: Document) -> list[Event]:
    """Returns an Event for each new problem between two statuses, and one if the resource turned Ready."""
    known = {(c["status"], c["reason"]) for c in before.get("conditions", ())}
    events = {}
    for condition in after["conditions"]:
        reason, fine = condition["reason"], condition["status"] == "True"
        if (condition["status"], reason) in known or reason in _ROUTINE_REASONS:
            continue
        if condition["type"] == "Ready" or (condition["type"] in _TYPES_WITH_WARNINGS and not fine):
            events[reason] = Event(
                reason, condition["message"], warning=not fine and reason not in _REQUESTED_REASONS
            )
    return list(events.values())


def _conditions(observed: ClusterObservation) -> Iterator[_UndatedCondition]:
    stopped = Problem(reason="ScaledToZero", message="spec.replicas is 0")
    problem = observed.not_ready[1] if observed.not_ready else None
    if observed.stored.asleep and observed.available:
        yield _UndatedCondition("Available", "True", "Asleep", "a request will wait while the shards start")
    elif observed.available:
        yield _UndatedCondition("Available", "True", "Serving", "requests are answered")
    elif observed.spec.replicas:
        # After a rollback, the reason for not being Ready is not the reason for an outage.
        own = next((replica.not_ready[1] for replica in observed.staying if replica.not_ready), None)
        why = (own if observed.stored.rollout.failure else problem) or Problem(
            reason="Loading", message="not serving"
        )
        yield _UndatedCondition("Available", "False", *_reason_and_message(why))
    else:
        yield _UndatedCondition("Available", "False", *_reason_and_message(stopped))
    if problem:
        yield _UndatedCondition("Ready", "False", *_reason_and_message(problem))
    elif observed.spec.replicas:
        yield _UndatedCondition("Ready", "True", "Ready", "serving this generation's spec")
    else:
        yield _UndatedCondition("Ready", "True", *_reason_and_message(stopped))
    if observed.keys:
        yield _UndatedCondition("KeysInForce", "False", *_reason_and_message(observed.keys))
    elif observed.spec.security.api_keys_secret_ref:
        yield _UndatedCondition(
            "KeysInForce", "True", "KeysRequired", "every coordinator asks for a key of the Secret"
        )
    if not observed.spec.replicas:
        return
    if observed.source:
        yield _UndatedCondition("SourceReady", "False", *_reason_and_message(observed.source))
    else:
        yield _UndatedCondition("SourceReady", "True", "Pinned", "shards can fetch the pinned revision")
    if observed.update_available:
        message = "the pods stay as an earlier operator made them; set rollout.autoUpdate to replace them"
        yield _UndatedCondition("PodsUpToDate", "False", "UpdateAvailable", message)
    else:
        yield _UndatedCondition(
            "PodsUpToDate", "True", "UpToDate", "new pods get the operator's images and settings"
        )
    yield _encryption(observed)
    if not observed.stored.asleep:
        yield from _caches(observed)
        yield from _memory(observed)
        yield from _gpus(observed)
        yield from _gpu_kernels(observed)
        yield from _node_loss(observed)


def _encryption(observed: ClusterObservation) -> _UndatedCondition:
    if observed.plaintext_source:
        message = (
            "the source may give the model to anyone who reaches it, as it must while pods of an earlier "
            "release remain; set rollout.autoUpdate to replace them"
        )
        return _UndatedCondition("TrafficEncrypted", "False", "PlaintextSource", message)
    if tp_groups := [why for replica in observed.replicas for why in plaintext_tp_groups(replica.report)]:
        return _UndatedCondition("TrafficEncrypted", "False", "PlaintextRanks", "; ".join(tp_groups))
    return _UndatedCondition(
        "TrafficEncrypted", "True", "MutualTLS", "the pods talk to each other under mutual TLS"
    )


def _caches(observed: ClusterObservation) -> Iterator[_UndatedCondition]:
    states = [state for replica in observed.staying for state in replica.report.shards.items()]
    for name, state in states:
        if problem := state.disk_problem:
            yield _UndatedCondition("CacheReady", "False", problem.reason, f"{name}: {problem.message}")
            return
    if states and observed.spec.cache.storage.type != "None":
        yield _UndatedCondition("CacheReady", "True", "Cached", "the shards keep their weights on disk")


def _memory(observed: ClusterObservation) -> Iterator[_UndatedCondition]:
    planned = [replica for replica in observed.staying if replica.report.plan]
    problems = (unreserved_memory(replica.pods, replica.report) for replica in planned)
    if problem := next(filter(None, problems), None):
        yield _UndatedCondition("MemoryReserved", "False", *_reason_and_message(problem))
    elif planned:
        yield _UndatedCondition(
            "MemoryReserved", "True", "WithinRequests", "every shard keeps to its memory request"
        )


def _node_loss(observed: ClusterObservation) -> Iterator[_UndatedCondition]:
    planned = [replica for replica in observed.staying if replica.report.plan]
    # A node is fatal only if no replica could do without it.
    needed = [replica.report.unsurvivable for replica in planned]
    if fatal := [node for node in (needed[0] if needed else ()) if all(node in nodes for nodes in needed)]:
        message = f"the other shards cannot hold the model without {' or '.join(fatal)}"
        yield _UndatedCondition("SurvivesNodeLoss", "False", "NoStandbyPlan", message)
    elif planned:
        message = "the shards on any one node can be lost; with a coordinator's, its open connections are too"
        yield _UndatedCondition("SurvivesNodeLoss", "True", "StandbyPlansReady", message)


def _gpus(observed: ClusterObservation) -> Iterator[_UndatedCondition]:
    groups = {group.name for group in observed.spec.shards if group.wants_gpu}
    shards = [pod for replica in observed.staying for pod in replica.pods if pod.role == "shard"]
    pods = [pod for pod in shards if pod.group in groups and not pod.leaving]
    states = {name: state for replica in observed.staying for name, state in replica.report.shards.items()}
    if without := [pod for pod in pods if pod.name in states and not states[pod.name].capabilities.gpus]:
        message = (
            f"{', '.join(f'{pod.name} of group {pod.group}' for pod in without)} asked for a GPU, found none "
            "and will use the CPU; check the node's driver and that the shard image is the CUDA or ROCm build"
        )
        yield _UndatedCondition("GPUsFound", "False", "NoGPUFound", message)
    elif pods and all(pod.name in states for pod in pods):
        yield _UndatedCondition("GPUsFound", "True", "Found", "every shard that asked for a GPU has one")
    elif groups:
        yield _UndatedCondition("GPUsFound", "Unknown", "WaitingForShards", "not every shard has answered")


def _gpu_kernels(observed: ClusterObservation) -> Iterator[_UndatedCondition]:
    shards = [shard for replica in observed.staying for shard in replica.report.shards.items()]
    for name, state in shards:
        if why := state.capabilities.fallback:
            message = f"{name} runs plain torch, which is slow: {why.message}"
            yield _UndatedCondition("GPUKernels", "False", why.reason, message)
            return
    if any(state.capabilities.backend == "triton" for _, state in shards):
        yield _UndatedCondition("GPUKernels", "True", "Supported", "every GPU has fast kernels")


def _reason_and_message(problem: Problem) -> tuple[str, str]:
    return problem.reason, problem.message


def _dated(condition: _UndatedCondition, resource: Document, now: str) -> Condition:
    """Dates a condition, and keeps its last time and message where it can, so that the status stays put."""
    generation, message = resource["metadata"]["generation"], condition.message
    earlier = resource.get("status", {}).get("conditions", ())
    last: Document = next((c for c in earlier if (c["type"], c["status"]) == condition[:2]), {})
    same_cause = (last.get("reason"), last.get("observedGeneration")) == (condition.reason, generation)
    if (
        same_cause
        and condition.reason in _REASONS_WITH_DRIFTING_FIGURES
        and _without_figures(last["message"]) == _without_figures(message)
    ):
        message = last["message"]
    return Condition(
        type=condition.type,
        status=condition.status,
        reason=condition.reason,
        message=message,
        observed_generation=generation,
        last_transition_time=last.get("lastTransitionTime", now),
    )


def _without_figures(message: str) -> str:
    return re.sub(r"\b\d[\d.,]*( [KMGTP]?i?B)?", "", message)
