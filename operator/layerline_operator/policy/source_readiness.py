"""Says why a model cannot be fetched from its source pod at present."""

from collections.abc import Mapping, Sequence
from typing import get_args

from layerline.errors import Problem
from layerline.sources.status import Activity, SourceStatus
from layerline_operator.kube.pods import Pod
from layerline_operator.policy.model_pins import differs_from_pin
from layerline_operator.state.records import ModelPin

SOURCE_STARTING = "SourceStarting"
# These reasons say that a source is still at work, and not that something is wrong.
SOURCE_WORKING = (SOURCE_STARTING, *get_args(Activity))


def source_problem(
    identity: str, pods: Sequence[Pod], statuses: Mapping[Pod, SourceStatus], pins: Mapping[str, ModelPin]
) -> Problem | None:
    """Returns why the model with this identity cannot be fetched, or None if it can."""
    pod = next((pod for pod in pods if pod.group == identity and not pod.leaving), None)
    if pod is None or pod not in statuses:
        return (pod and pod.problem) or Problem(reason=SOURCE_STARTING, message="waiting for the source pod")
    status = statuses[pod]
    if status.location and differs_from_pin(pod, status, pins):
        message = f"the source has revision {status.location.content}, not {pins[identity].location.content}"
        return Problem(reason="ModelChanged", message=message)
    if status.location or status.problem:
        return status.problem
    percent = f": {status.progress.percent}%" if status.progress.total else ""
    return Problem(reason=status.activity, message=f"{status.activity.lower()} the model{percent}")
