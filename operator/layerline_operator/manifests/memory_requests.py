"""How a shard pod learns its memory request, and gets one if its spec sets none. No I/O."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from layerline.control.report import Report
from layerline.errors import Problem
from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.protocol.plan import pod_of
from layerline.quantity import format_bytes
from layerline.spec.pod_resources import shard_resources
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.pod_templates import PodTemplate

# A request that an edit leaves too large is kept up to this factor, since a new one replaces the pods.
_EXCESS_FOR_SAME_MODEL = 2.0
_EXCESS_FOR_NEW_MODEL = 1.1


def plans_within_request(template: PodTemplate) -> bool:
    """False for the pods of a release that planned by the limit, which stay so until they are updated."""
    match template.body:
        case {"spec": {"containers": [{"env": list(variables)}, *_]}}:
            return any(isinstance(one, dict) and one.get("name") == REQUEST_VARIABLE for one in variables)
    return False


def lacks_request(template: PodTemplate) -> bool:
    return plans_within_request(template) and shard_resources(template.body["spec"]).request is None


def with_requests(
    templates: Mapping[str, PodTemplate], requests: Mapping[str, int]
) -> dict[str, PodTemplate]:
    """Gives each template that lacks a request the chosen one, which becomes part of its version."""
    return {
        group: _requesting(template, requests[group])
        if group in requests and lacks_request(template)
        else template
        for group, template in templates.items()
    }


def body_version(version: str) -> str:
    """A pod's version without its chosen request."""
    return version.partition("-")[0]


def stable_request(needed: int, present: int | None, *, same_model: bool) -> int:
    """Keeps the `present` request while it is enough and not far too much."""
    excess = _EXCESS_FOR_SAME_MODEL if same_model else _EXCESS_FOR_NEW_MODEL
    return present if present and needed <= present <= excess * needed else needed


def unreserved_memory(pods: Sequence[Pod], report: Report) -> Problem | None:
    """Names a shard that counts on memory which the scheduler may give to another pod."""
    stages = report.plan.stages if report.plan else ()
    for pod in (pod for pod in pods if pod.role == "shard" and not pod.leaving):
        states = {name: state for name, state in report.shards.items() if pod_of(name) == pod.name}
        on_cpu = {name for name, state in states.items() if not state.capabilities.gpus}
        planned = sum(
            stage.memory.total for stage in stages for name in stage.names if name in on_cpu and stage.memory
        )
        update = "set rollout.autoUpdate to have it replaced by a pod that plans within its request"
        if not (request := pod.resources.request):
            message = f"{pod.name} has no memory request, so it is evicted first; {update}"
            return Problem(reason="NoMemoryRequest", message=message)
        # A shard that keeps to its request reports that as its memory, even if an earlier plan was larger.
        if planned > request and any(states[name].memory.limit > request for name in on_cpu):
            message = (
                f"{pod.name} is planned with {format_bytes(planned)} but requests {format_bytes(request)}; "
                f"raise the memory request of the group {pod.group}, or {update}"
            )
            return Problem(reason="PlannedAboveRequest", message=message)
        if sum(state.memory.host_used for state in states.values()) > request:
            message = (
                f"{pod.name} takes more host memory for its GPUs than the {format_bytes(request)} that it "
                f"requests; raise the memory request of the group {pod.group}"
            )
            return Problem(reason="HostMemoryAboveRequest", message=message)
    return None


def _requesting(template: PodTemplate, request: int) -> PodTemplate:
    amount = str(request) if request % (1 << 20) else f"{request >> 20}Mi"
    container = {"name": "shard", "resources": {"requests": {"memory": amount}}}
    body = overlay(template.body, {"spec": {"containers": [container]}})
    return replace(template, version=f"{template.version}-{request}", body=body)
