"""From what one pass found to the resource's status. No I/O, and the same status for the same state."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from layerline.control import Notice, Report
from layerline.control.goal import Phase
from layerline.errors import Problem
from layerline.plan import PAGE_TOKENS
from layerline.quantity import format_bytes
from layerline.sources.status import Activity
from layerline.sources.uri import model_name, parse_uri
from layerline.spec import InferenceClusterSpec
from layerline_operator.kube import Document
from layerline_operator.pods import UNSCHEDULABLE, Pod
from layerline_operator.sources import SOURCE_STARTING
from layerline_operator.status_schema import Condition, HeldLayers, InferenceClusterStatus, ShardStatus

_SOURCE_AT_WORK = get_args(Activity)
# Their messages quote free memory, which is a little different at every look.
_WAVERING = ("ModelDoesNotFit", "WaitingForCapacity")
_ROUTINE = (*_SOURCE_AT_WORK, SOURCE_STARTING, "Loading", "WaitingForShards", "Unreachable", "Updating")


@dataclass(frozen=True)
class Findings:
    spec: InferenceClusterSpec
    pods: Sequence[Pod]
    report: Report
    resolved: bool = True  # spec.model is pinned
    source: Problem | None = None
    refusal: Problem | None = None  # by the API server, or of an edit by the planner
    updating: bool = False  # the coordinator is still to be replaced


class Verdict(NamedTuple):
    type: str
    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str


def build_status(found: Findings, endpoint: str, resource: Document, now: str) -> Document:
    report, plan = found.report, found.report.plan
    phase, problem = _phase(found)
    shards = [pod for pod in found.pods if pod.role == "shard"]
    ready = sum(pod.ready and not pod.leaving and pod.name in report.shards for pod in shards)
    ring = {stage.shard: position for position, stage in enumerate(plan.stages if plan else ())}
    return InferenceClusterStatus(
        observed_generation=resource["metadata"]["generation"],
        phase=phase,
        conditions=[_dated(verdict, resource, now) for verdict in _verdicts(found, problem)],
        endpoint=endpoint,
        model=plan.model.name if plan else model_name(parse_uri(found.spec.model.uri)),
        revision=plan.model.revision if plan else None,
        context=plan.sizing.context if plan else None,
        cache_tokens=plan.sizing.pages * PAGE_TOKENS if plan else None,
        layers=plan.split if plan else None,
        ready_shards=f"{ready}/{sum(group.pods for group in found.spec.shards)}",
        progress=_progress(found),
        shards=[_shard(pod, report) for pod in sorted(shards, key=lambda pod: ring.get(pod.name, len(ring)))],
    ).document()


def halted_status(problem: Problem, endpoint: str, resource: Document, now: str) -> Document:
    """For a resource that the operator cannot act on. What served before may well serve on."""
    verdicts = [Verdict("Available", "Unknown", *_why(problem)), Verdict("Ready", "False", *_why(problem))]
    return InferenceClusterStatus(
        observed_generation=resource["metadata"]["generation"],
        phase="Failed",
        conditions=[_dated(verdict, resource, now) for verdict in verdicts],
        endpoint=endpoint,
    ).document()


def changes(before: Document, after: Document) -> list[Notice]:
    """One Event for each new trouble, and one when it turns Ready."""
    known = {(c["status"], c["reason"]) for c in before.get("conditions", ())}
    notices = {}
    for condition in after["conditions"]:
        reason, fine = condition["reason"], condition["status"] == "True"
        if (condition["status"], reason) in known or reason in _ROUTINE:
            continue
        if condition["type"] == "Ready" or (condition["type"] in ("SourceReady", "GPUsFound") and not fine):
            notices[reason] = Notice(reason, condition["message"], warning=not fine)
    return list(notices.values())


def _phase(found: Findings) -> tuple[Phase, Problem | None]:
    report = found.report
    if found.refusal:
        return "Failed", found.refusal
    source = None if found.resolved else found.source
    if source and source.reason not in (*_SOURCE_AT_WORK, SOURCE_STARTING):
        return "Pending" if source.reason == UNSCHEDULABLE else "Failed", source
    if report.phase == "Failed":
        return "Failed", report.problem
    serving_pods = [pod for pod in found.pods if pod.role != "source" and not pod.leaving]
    if stuck := next((pod.problem for pod in serving_pods if pod.problem), None):
        return "Pending" if report.phase == "Ready" else report.phase, stuck
    if source:
        return "Pending" if source.reason == SOURCE_STARTING else "Loading", source
    if report.phase != "Ready":
        return report.phase, report.problem
    if found.updating:
        return "Pending", Problem(reason="Updating", message="the coordinator is being replaced")
    # So that whoever waits for Ready finds the Service and the disruption budget ready too.
    if unready := [pod.name for pod in serving_pods if not pod.ready]:
        return "Loading", Problem(reason="Loading", message=f"waiting for {', '.join(unready)} to turn ready")
    return "Ready", None


def _verdicts(found: Findings, problem: Problem | None) -> Iterator[Verdict]:
    report = found.report
    if report.serving:
        yield Verdict("Available", "True", "Serving", "requests are answered")
    else:
        yield Verdict(
            "Available", "False", *_why(problem or Problem(reason="Loading", message="not serving"))
        )
    if problem:
        yield Verdict("Ready", "False", *_why(problem))
    else:
        yield Verdict("Ready", "True", "Ready", "serving this generation's spec")
    if found.source:
        yield Verdict("SourceReady", "False", *_why(found.source))
    else:
        yield Verdict("SourceReady", "True", "Pinned", "shards can fetch the pinned revision")
    yield from _gpus(found)
    if report.plan and report.unsurvivable:
        message = f"the other shards cannot hold the model without {' or '.join(report.unsurvivable)}"
        yield Verdict("SurvivesNodeLoss", "False", "NoStandbyPlan", message)
    elif report.plan:
        message = "the shards on any one node can be lost; with the coordinator's, open connections are too"
        yield Verdict("SurvivesNodeLoss", "True", "StandbyPlansReady", message)


def _gpus(found: Findings) -> Iterator[Verdict]:
    groups = {group.name for group in found.spec.shards if group.wants_gpu}
    pods = [pod for pod in found.pods if pod.role == "shard" and pod.group in groups and not pod.leaving]
    states = found.report.shards
    if without := [pod for pod in pods if pod.name in states and not states[pod.name].capabilities.gpus]:
        message = (
            f"{', '.join(f'{pod.name} of group {pod.group}' for pod in without)} asked for a GPU, found none "
            "and will use the CPU; check the node's driver and that the shard image is the CUDA build"
        )
        yield Verdict("GPUsFound", "False", "NoGPUFound", message)
    elif pods and all(pod.name in states for pod in pods):
        yield Verdict("GPUsFound", "True", "Found", "every shard that asked for a GPU has one")
    elif groups:
        yield Verdict("GPUsFound", "Unknown", "WaitingForShards", "not every shard has answered")


def _progress(found: Findings) -> str | None:
    if found.source and found.source.reason in _SOURCE_AT_WORK:
        return found.source.message
    progress = found.report.progress
    return f"loading layers: {progress.percent}%" if found.report.busy and progress.total else None


def _shard(pod: Pod, report: Report) -> ShardStatus:
    state = report.shards.get(pod.name)
    stage = next((s for s in report.plan.stages if s.shard == pod.name), None) if report.plan else None
    device = None
    if state:
        gpus = state.capabilities.gpus
        device = gpus[0].name if gpus else f"cpu ({state.capabilities.instruction_set})"
    return ShardStatus(
        pod=pod.name,
        group=pod.group,
        node=pod.node,
        device=device,
        layers=HeldLayers(start=stage.layers.start, end=stage.layers.end) if stage and stage.layers else None,
        planned_memory=format_bytes(stage.memory.total) if stage and stage.memory else None,
        total_memory=format_bytes(state.memory.limit) if state else None,
        health=report.health.get(pod.name),
    )


def _why(problem: Problem) -> tuple[str, str]:
    return problem.reason, problem.message


def _dated(verdict: Verdict, resource: Document, now: str) -> Condition:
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
