"""Gives a shard pod the memory request that the operator has chosen, if its spec sets none."""

from collections.abc import Mapping
from dataclasses import replace

from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.spec.pod_resources import shard_resources
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.pod_template import PodTemplate
from layerline_operator.manifests.table_storage import table_key, with_room_for_tables

# A request that an edit leaves too large is kept up to this factor, since a new one replaces the pods.
_EXCESS_FOR_SAME_MODEL = 2.0
_EXCESS_FOR_NEW_MODEL = 1.1


def plans_within_request(template: PodTemplate) -> bool:
    """Returns whether the pod is told its memory request, and so plans within that.

    An earlier release's pods plan by their limit instead, and go on doing so until they are updated.
    """
    match template.body:
        case {"spec": {"containers": [{"env": list(variables)}, *_]}}:
            return any(isinstance(one, dict) and one.get("name") == REQUEST_VARIABLE for one in variables)
    return False


def lacks_request(template: PodTemplate) -> bool:
    """Returns whether the operator has to choose a memory request before it can create this pod."""
    return plans_within_request(template) and shard_resources(template.body["spec"]).request is None


def with_requests(
    templates: Mapping[str, PodTemplate], requests: Mapping[str, int]
) -> dict[str, PodTemplate]:
    """Gives each template that lacks a request the chosen one, which becomes part of its version.

    `requests` may also have room on disk for a group, under its `table_key`.
    """
    sized = {
        group: _requesting(template, requests[group])
        if group in requests and lacks_request(template)
        else template
        for group, template in templates.items()
    }
    return {
        group: with_room_for_tables(own, requests.get(table_key(group), 0)) for group, own in sized.items()
    }


def body_version(version: str) -> str:
    """Returns a pod's version without the suffix for its chosen request."""
    return version.partition("-")[0]


def stable_request(needed: int, present: int | None, *, same_model: bool) -> int:
    """Returns the `present` request while that is enough and not far too much, and otherwise `needed`."""
    excess = _EXCESS_FOR_SAME_MODEL if same_model else _EXCESS_FOR_NEW_MODEL
    return present if present and needed <= present <= excess * needed else needed


def _requesting(template: PodTemplate, request: int) -> PodTemplate:
    amount = str(request) if request % (1 << 20) else f"{request >> 20}Mi"
    container = {"name": "shard", "resources": {"requests": {"memory": amount}}}
    body = overlay(template.body, {"spec": {"containers": [container]}})
    return replace(template, version=f"{template.version}-{request}", body=body)
