"""Enlarges a shard pod's default storage by the n-gram tables that it may have to keep."""

from dataclasses import replace

from layerline.models.profile import ModelProfile
from layerline.quantity import parse_bytes
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.shards import ShardGroup
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.pod_template import PodTemplate
from layerline_operator.manifests.shard_storage import EPHEMERAL, MODELS_ON_DISK, OTHER_EPHEMERAL_BYTES

_GRAIN = 1 << 30
_SIZE_FLAG = "--cache-size="


def table_key(group: str) -> str:
    """Returns the key of a group's room for tables among the chosen requests. No group is named so."""
    return f"{group}/tables"


def has_default_storage(spec: InferenceClusterSpec, group: ShardGroup) -> bool:
    """Returns whether the spec leaves it to the operator how much disk the group's pods have."""
    storage = spec.cache.storage
    return storage.type in (None, "EmptyDir") and storage.size is None and not _names_disk(group)


def room_for_tables(group: ShardGroup, profile: ModelProfile) -> int:
    """Returns the bytes to add to the group's default storage.

    After a loss, any pod may be given any layer that the group is not pinned away from.
    """
    layers = range(len(profile.layers))
    needed = profile.disk_bytes(layers[group.pin.start : group.pin.end] if group.pin else layers)
    needed *= min(profile.ranks, max(1, sum(group.gpus.values())))  # A pod may hold several ranks.
    return -(-needed // _GRAIN) * _GRAIN


def _names_disk(group: ShardGroup) -> bool:
    """Returns whether the group's resources, or those in its pod template, have an amount of disk."""
    amounts: list[object] = [group.resources.requests, group.resources.limits] if group.resources else []
    if isinstance(patched := group.shard_container.get("resources"), dict):
        amounts += patched.values()
    return any(isinstance(own, dict) and EPHEMERAL in own for own in amounts)


def with_room_for_tables(template: PodTemplate, size: int) -> PodTemplate:
    """Adds `size` to the pod's request for disk, and to its cache's limit. It becomes part of the version."""
    if not size:
        return template
    shard = next(one for one in template.body["spec"]["containers"] if one["name"] == "shard")
    requested = parse_bytes(
        shard.get("resources", {}).get("requests", {}).get(EPHEMERAL, OTHER_EPHEMERAL_BYTES)
    )
    arguments = [
        f"{_SIZE_FLAG}{parse_bytes(one.removeprefix(_SIZE_FLAG)) + MODELS_ON_DISK * size}"
        if isinstance(one, str) and one.startswith(_SIZE_FLAG)
        else one
        for one in shard.get("args", [])
    ]
    container = {
        "name": "shard",
        "args": arguments,
        "resources": {"requests": {EPHEMERAL: str(requested + size)}},
    }
    body = overlay(template.body, {"spec": {"containers": [container]}})
    return replace(template, version=f"{template.version}-t{size // _GRAIN}", body=body)
