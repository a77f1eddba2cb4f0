"""Pins each model to the revision that its source first resolved, so that all pods load the same bytes."""

from collections.abc import Collection, Mapping

from layerline.sources.status import SourceStatus
from layerline.spec.model import Model
from layerline_operator.kube.pods import Pod
from layerline_operator.state.records import ModelPin


def differs_from_pin(pod: Pod, status: SourceStatus, pins: Mapping[str, ModelPin]) -> bool:
    """The pod that found a revision was not told it, so after a restart it may find another."""
    pin = pins.get(pod.group)
    return bool(pin and status.location and status.location.content != pin.location.content)


def updated_pins(
    pins: Mapping[str, ModelPin],
    wanted: Mapping[str, Model],
    statuses: Mapping[Pod, SourceStatus],
    in_use: Collection[str],
) -> dict[str, ModelPin]:
    """A pin's URL follows its source pod and its content never changes. `in_use` are contents."""
    models = {key: pin.model for key, pin in pins.items()} | dict(wanted)
    locations = {key: pin.location for key, pin in pins.items()} | {
        pod.group: status.location
        for pod, status in statuses.items()
        if status.location and pod.group in models and not differs_from_pin(pod, status, pins)
    }
    needed = set(in_use) - {locations[key].content for key in wanted if key in locations}
    return {
        key: ModelPin(model=models[key], location=location)
        for key, location in locations.items()
        if key in wanted or location.content in needed
    }
