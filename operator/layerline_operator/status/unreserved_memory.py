"""Finds the shards that use more memory than they request, for the condition MemoryReserved."""

from collections.abc import Sequence

from layerline.control.report import Report
from layerline.errors import Problem
from layerline.protocol.plan import pod_of
from layerline.quantity import format_bytes
from layerline_operator.kube.pods import Pod


def unreserved_memory(pods: Sequence[Pod], report: Report) -> Problem | None:
    """Returns a problem that names a shard which counts on memory that Kubernetes may give to another pod."""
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
