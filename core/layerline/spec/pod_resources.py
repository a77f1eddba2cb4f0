"""Reads what a pod's spec gives its shard container, in a manifest or as the API server admitted it."""

import math
import re
from dataclasses import dataclass
from typing import Any

from layerline.quantity import quantity_value
from layerline.spec.common import Resources

GPU_RESOURCE = re.compile(r".+/(gpu|mig-).*")


@dataclass(frozen=True)
class ShardResources:
    """The memory and the cores of one shard container. None means that the pod does not say."""

    request: int | None = None  # the bytes that the scheduler sets aside
    limit: int | None = None
    cores: float | None = None  # the CPU limit


def shard_resources(pod_spec: object, base: Resources | None = None) -> ShardResources:
    """Reads `pod_spec`, merged over `base`. What is malformed counts as unset."""
    shard = container_named("shard", pod_spec)
    requests = (base.requests if base else {}) | _amounts(shard, "requests")
    limits = (base.limits if base else {}) | _amounts(shard, "limits")
    request, limit = _bytes(limits | requests), _bytes(limits)
    if request is None and limit is None and (whole := _requested(_fields(pod_spec))):
        # The pod has resources of its own, and its containers together may not request more.
        limit = whole - sum(_requested(other) or 0 for other in _containers(pod_spec))
    return ShardResources(request, limit, float(quantity_value(limits.get("cpu"))) or None)


def asks_for_gpu(pod_spec: object) -> bool:
    """Whether any container of a pod has a GPU among its limits. A claim on any device counts as one too."""
    limits = (limit for container in _containers(pod_spec) for limit in _amounts(container, "limits").items())
    named = any(GPU_RESOURCE.fullmatch(name) and str(amount) != "0" for name, amount in limits)
    return named or bool(_fields(pod_spec).get("resourceClaims"))


def container_named(name: str, pod_spec: object) -> dict[str, Any]:
    """Returns a container of a pod's spec, or {} if there is none.

    A pod template may have made the spec malformed, which the API server will explain.
    """
    return next((container for container in _containers(pod_spec) if container.get("name") == name), {})


def _containers(pod_spec: object) -> list[dict[str, Any]]:
    listed = _fields(pod_spec).get("containers")
    return [_fields(container) for container in listed] if isinstance(listed, list) else []


def _requested(owner: dict[str, Any]) -> int | None:
    """Returns the memory that a pod or a container requests, which defaults to its limit."""
    return _bytes(_amounts(owner, "limits") | _amounts(owner, "requests"))


def _amounts(owner: dict[str, Any], kind: str) -> dict[str, Any]:
    return _fields(_fields(owner.get("resources")).get(kind))


def _fields(node: object) -> dict[str, Any]:
    return node if isinstance(node, dict) else {}


def _bytes(amounts: dict[str, Any]) -> int | None:
    return math.ceil(quantity_value(amounts.get("memory"))) or None
