"""Pins each model to the revision that its source first resolved, so that all pods load the same bytes."""

from collections.abc import Collection, Mapping

from layerline.sources.status import SourceStatus
from layerline.spec.model import Model
from layerline_operator.kube.pods import Pod
from layerline_operator.state.records import ModelPin


def differs_from_pin(pod: Pod, status: SourceStatus, pins: Mapping[str, ModelPin]) -> bool:
    """Returns whether a source serves another revision than its model is pinned to.

    The pod that first resolved a revision was not told it, so after a restart it may resolve another.
    """
    pin = pins.get(pod.group)
    return bool(pin and status.location and status.location.content != pin.location.content)


def updated_pins(
    pins: Mapping[str, ModelPin],
    wanted: Mapping[str, Model],
    statuses: Mapping[Pod, SourceStatus],
    in_use: Collection[str],
) -> dict[str, ModelPin]:
    """Returns the pins to store, by model identity. `in_use` are the contents that replicas still need.

    A pin's URL follows its source pod, but its content never changes. A pin is dropped once it is neither
    wanted nor in use.
    """
    models = {key: pin.model for key, pin in pins.items()} | dict(wanted)
    locations = {key: pin.location for key, pin in pins.items()} | {
        pod.group: status.location
        for pod, status in statuses.items()
        if status.location and pod.group in models and not differs_from_pin(pod, status, pins)
    }
    digests = {key: pin.stated_digest for key, pin in pins.items()} | {
        pod.group: status.stated_digest
        for pod, status in statuses.items()
        if status.stated_digest and not differs_from_pin(pod, status, pins)
    }
    needed = set(in_use) - {locations[key].content for key in wanted if key in locations}
    return {
        key: ModelPin(model=models[key], location=location, stated_digest=digests.get(key, ""))
        for key, location in locations.items()
        if key in wanted or location.content in needed
    }
