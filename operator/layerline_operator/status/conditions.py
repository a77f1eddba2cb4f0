"""The resource's conditions, and the Events that their changes call for. No I/O."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from layerline.control.report import Event
from layerline.control.tp_groups import plaintext_tp_groups
from layerline.errors import SHARD_BUSY, UNREACHABLE, Problem
from layerline_operator.children.source_pods import SOURCE_WORKING
from layerline_operator.kube.client import Document
from layerline_operator.manifests.memory_requests import unreserved_memory
from layerline_operator.policy.observations import ClusterObservation
from layerline_operator.status.schema import Condition

# Their messages quote free memory or disk space, which is a little different at every look.
_WAVERING = ("ModelDoesNotFit", "WaitingForCapacity", "DiskFull")
_CHANGING = ("Loading", "Updating", "Upgrading", "Draining")
_ROUTINE = (*SOURCE_WORKING, *_CHANGING, "WaitingForShards", UNREACHABLE, SHARD_BUSY)
_WARNED_OF = ("SourceReady", "CacheReady", "MemoryReserved", "GPUsFound", "GPUKernels", "TrafficEncrypted")
_ASKED_FOR = ("RolloutPaused", "AwaitingPromotion")


class _UndatedCondition(NamedTuple):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


def build_conditions(found: ClusterObservation, resource: Document, now: str) -> list[Condition]:
    return [_dated(verdict, resource, now) for verdict in _verdicts(found)]


def halted_conditions(problem: Problem, resource: Document, now: str) -> list[Condition]:
    verdicts = [
        _UndatedCondition("Available", "Unknown", *_why(problem)),
        _UndatedCondition("Ready", "False", *_why(problem)),
    ]
    return [_dated(verdict, resource, now) for verdict in verdicts]


def condition_events(before: Document, after: Document) -> list[Event]:
    """One Event for each new trouble, and one when it turns Ready."""
    known = {(c["status"], c["reason"]) for c in before.get("conditions", ())}
    notices = {}
    for condition in after["conditions"]:
        reason, fine = condition["reason"], condition["status"] == "True"
        if (condition["status"], reason) in known or reason in _ROUTINE:
            continue
        if condition["type"] == "Ready" or (condition["type"] in _WARNED_OF and not fine):
            notices[reason] = Event(
                reason, condition["message"], warning=not fine and reason not in _ASKED_FOR
            )
    return list(notices.values())


def _verdicts(found: ClusterObservation) -> Iterator[_UndatedCondition]:
    stopped = Problem(reason="ScaledToZero", message="spec.replicas is 0")
    problem = found.not_ready[1] if found.not_ready else None
    if found.stored.asleep and found.available:
        yield _UndatedCondition("Available", "True", "Asleep", "a request will wait while the shards start")
    elif found.available:
        yield _UndatedCondition("Available", "True", "Serving", "requests are answered")
    elif found.spec.replicas:
        # After a rollback, the reason for not being Ready is not the reason for an outage.
        own = next((replica.not_ready[1] for replica in found.staying if replica.not_ready), None)
        why = (own if found.stored.rollout.failure else problem) or Problem(
            reason="Loading", message="not serving"
        )
        yield _UndatedCondition("Available", "False", *_why(why))
    else:
        yield _UndatedCondition("Available", "False", *_why(stopped))
    if problem:
        yield _UndatedCondition("Ready", "False", *_why(problem))
    elif found.spec.replicas:
        yield _UndatedCondition("Ready", "True", "Ready", "serving this generation's spec")
    else:
        yield _UndatedCondition("Ready", "True", *_why(stopped))
    if found.keys:
        yield _UndatedCondition("KeysInForce", "False", *_why(found.keys))
    elif found.spec.security.api_keys_secret_ref:
        yield _UndatedCondition(
            "KeysInForce", "True", "KeysRequired", "every coordinator asks for a key of the Secret"
        )
    if not found.spec.replicas:
        return
    if found.source:
        yield _UndatedCondition("SourceReady", "False", *_why(found.source))
    else:
        yield _UndatedCondition("SourceReady", "True", "Pinned", "shards can fetch the pinned revision")
    if found.update_available:
        message = "the pods stay as an earlier operator made them; set rollout.autoUpdate to replace them"
        yield _UndatedCondition("PodsUpToDate", "False", "UpdateAvailable", message)
    else:
        yield _UndatedCondition(
            "PodsUpToDate", "True", "UpToDate", "new pods get the operator's images and settings"
        )
    yield _encryption(found)
    if not found.stored.asleep:
        yield from _caches(found)
        yield from _memory(found)
        yield from _gpus(found)
        yield from _gpu_kernels(found)
        yield from _node_loss(found)


def _encryption(found: ClusterObservation) -> _UndatedCondition:
    if found.plaintext_source:
        message = (
            "the source may give the model to anyone who reaches it, as it must while pods of an earlier "
            "release remain; set rollout.autoUpdate to replace them"
        )
        return _UndatedCondition("TrafficEncrypted", "False", "PlaintextSource", message)
    if teams := [why for replica in found.replicas for why in plaintext_tp_groups(replica.report)]:
        return _UndatedCondition("TrafficEncrypted", "False", "PlaintextRanks", "; ".join(teams))
    return _UndatedCondition(
        "TrafficEncrypted", "True", "MutualTLS", "the pods talk to each other under mutual TLS"
    )


def _caches(found: ClusterObservation) -> Iterator[_UndatedCondition]:
    states = [state for replica in found.staying for state in replica.report.shards.items()]
    for name, state in states:
        if problem := state.disk_problem:
            yield _UndatedCondition("CacheReady", "False", problem.reason, f"{name}: {problem.message}")
            return
    if states and found.spec.cache.storage.type != "None":
        yield _UndatedCondition("CacheReady", "True", "Cached", "the shards keep their weights on disk")


def _memory(found: ClusterObservation) -> Iterator[_UndatedCondition]:
    planned = [replica for replica in found.staying if replica.report.plan]
    problems = (unreserved_memory(replica.pods, replica.report) for replica in planned)
    if problem := next(filter(None, problems), None):
        yield _UndatedCondition("MemoryReserved", "False", *_why(problem))
    elif planned:
        yield _UndatedCondition(
            "MemoryReserved", "True", "WithinRequests", "every shard keeps to its memory request"
        )


def _node_loss(found: ClusterObservation) -> Iterator[_UndatedCondition]:
    planned = [replica for replica in found.staying if replica.report.plan]
    # A node is fatal only if no replica could do without it.
    needed = [replica.report.unsurvivable for replica in planned]
    if fatal := [node for node in (needed[0] if needed else ()) if all(node in nodes for nodes in needed)]:
        message = f"the other shards cannot hold the model without {' or '.join(fatal)}"
        yield _UndatedCondition("SurvivesNodeLoss", "False", "NoStandbyPlan", message)
    elif planned:
        message = "the shards on any one node can be lost; with a coordinator's, its open connections are too"
        yield _UndatedCondition("SurvivesNodeLoss", "True", "StandbyPlansReady", message)


def _gpus(found: ClusterObservation) -> Iterator[_UndatedCondition]:
    groups = {group.name for group in found.spec.shards if group.wants_gpu}
    shards = [pod for replica in found.staying for pod in replica.pods if pod.role == "shard"]
    pods = [pod for pod in shards if pod.group in groups and not pod.leaving]
    states = {name: state for replica in found.staying for name, state in replica.report.shards.items()}
    if without := [pod for pod in pods if pod.name in states and not states[pod.name].capabilities.gpus]:
        message = (
            f"{', '.join(f'{pod.name} of group {pod.group}' for pod in without)} asked for a GPU, found none "
            "and will use the CPU; check the node's driver and that the shard image is the CUDA build"
        )
        yield _UndatedCondition("GPUsFound", "False", "NoGPUFound", message)
    elif pods and all(pod.name in states for pod in pods):
        yield _UndatedCondition("GPUsFound", "True", "Found", "every shard that asked for a GPU has one")
    elif groups:
        yield _UndatedCondition("GPUsFound", "Unknown", "WaitingForShards", "not every shard has answered")


def _gpu_kernels(found: ClusterObservation) -> Iterator[_UndatedCondition]:
    shards = [shard for replica in found.staying for shard in replica.report.shards.items()]
    for name, state in shards:
        if why := state.capabilities.fallback:
            message = f"{name} runs plain torch, which is slow: {why.message}"
            yield _UndatedCondition("GPUKernels", "False", why.reason, message)
            return
    if any(state.capabilities.backend == "triton" for _, state in shards):
        yield _UndatedCondition("GPUKernels", "True", "Supported", "every GPU has fast kernels")


def _why(problem: Problem) -> tuple[str, str]:
    return problem.reason, problem.message


def _dated(verdict: _UndatedCondition, resource: Document, now: str) -> Condition:
    generation, message = resource["metadata"]["generation"], verdict.message
    earlier = resource.get("status", {}).get("conditions", ())
    last: Document = next((c for c in earlier if (c["type"], c["status"]) == verdict[:2]), {})
    same_cause = (last.get("reason"), last.get("observedGeneration")) == (verdict.reason, generation)
    if same_cause and verdict.reason in _WAVERING and _shape(last["message"]) == _shape(message):
        message = last["message"]
    return Condition(
        type=verdict.type,
        status=verdict.status,
        reason=verdict.reason,
        message=message,
        observed_generation=generation,
        last_transition_time=last.get("lastTransitionTime", now),
    )


def _shape(message: str) -> str:
    return re.sub(r"\b\d[\d.,]*( [KMGTP]?i?B)?", "", message)
