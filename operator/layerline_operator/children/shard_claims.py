"""Manages the PersistentVolumeClaims of the storage type `ClaimPerShard`."""

import asyncio
import math
import time
import uuid
from collections import Counter
from collections.abc import Collection
from datetime import datetime

from layerline.spec.cluster import GROUP, InferenceClusterSpec
from layerline_operator.kube.client import Document, KubeClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import UNSCHEDULABLE, WRITE_OFF_SECONDS
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.shard_storage import CLAIM_KIND_LABEL, VOLUME, claim_kind

_CLAIM = "PersistentVolumeClaim"
_INHERITED_ANNOTATION = f"{GROUP}/inherited-claim"
_CLEANUP_INTERVAL_SECONDS = 5.0
_SCHEDULING_SECONDS = 15.0
_ATTACHING_SECONDS = 600.0  # This is long, because under an older kubelet a slow image pull looks the same.


class ShardClaims:
    """Gives each shard pod a claim, which belongs to the resource and passes to the pod's replacement.

    A disk cache only saves time. So a claim that keeps a replacement from starting is given up for an empty
    one.
    """

    def __init__(self, kube: KubeClient, cluster: ClusterRef) -> None:
        self._kube = kube
        self._cluster = cluster
        self._cleaned_at = -math.inf
        self._may_have_some = True
        self._creating = asyncio.Lock()

    async def create_pod(self, pod: Document, avoid_nodes: Collection[str]) -> Document:
        """Creates a pod of any role, with a claim if it asks for one.

        Pods are created one at a time, or two replicas could find the same claim free.
        """
        async with self._creating:
            return await self._kube.create(await self._attach(pod, avoid_nodes))

    async def _attach(self, pod: Document, avoid_nodes: Collection[str]) -> Document:
        """Returns the pod with a free or a new claim in place of its claim template, if it has one."""
        template = _volume(pod).get("ephemeral", {}).get("volumeClaimTemplate", {})
        if not (kind := template.get("metadata", {}).get("labels", {}).get(CLAIM_KIND_LABEL)):
            return pod
        self._may_have_some = True
        pods = await self._owned("Pod")
        leaving = {_claim_of(other) for other in pods if _is_leaving(other)}
        taken = {_claim_of(p) for p in pods if not _is_leaving(p) or p["spec"].get("nodeName") in avoid_nodes}
        free = [c for c in await self._claims() if _kind(c) == kind and _name(c) not in taken]
        # The disk cache is safe to share, so a terminating pod's claim is free while that pod still serves.
        claim = min(free, key=lambda claim: _name(claim) not in leaving, default=None)
        if claim is None:
            name = f"{_name(pod).rpartition('-')[0]}-weights-{uuid.uuid4().hex[:5]}"
            claim = await self._kube.create(overlay(self._cluster.child("v1", _CLAIM, name), template))
        patch: Document = {
            "spec": {"volumes": [{"name": VOLUME, "persistentVolumeClaim": {"claimName": _name(claim)}}]}
        }
        if claim.get("status", {}).get("phase") == "Bound":
            patch["metadata"] = {"annotations": {_INHERITED_ANNOTATION: _name(claim)}}
        return dict(overlay(pod, patch))

    async def delete_unusable(self, spec: InferenceClusterSpec) -> None:
        """Deletes the claims that the spec has no use for, and any claim that blocks a pod, with that pod."""
        if not self._may_have_some or time.monotonic() - self._cleaned_at < _CLEANUP_INTERVAL_SECONDS:
            return
        self._cleaned_at, namespace = time.monotonic(), self._cluster.namespace
        claims = await self._claims()
        self._may_have_some = bool(claims)
        pods = await self._owned("Pod") if claims else []
        for pod in filter(_is_blocked_by_claim, pods):
            await self._kube.delete(_CLAIM, namespace, _claim_of(pod))
            await self._kube.delete("Pod", namespace, _name(pod), WRITE_OFF_SECONDS)
        wanted, storage = Counter[str](), spec.cache.storage
        if storage.type == "ClaimPerShard":
            wanted.update({claim_kind(storage, group): group.pods * spec.replicas for group in spec.shards})
        used = set(map(_claim_of, pods))
        for claim in sorted(claims, key=lambda claim: _name(claim) not in used):
            wanted[_kind(claim)] -= 1
            if wanted[_kind(claim)] < 0 and _name(claim) not in used:
                await self._kube.delete(_CLAIM, namespace, _name(claim))

    async def _claims(self) -> list[Document]:
        """Returns the claims that are neither terminating nor lost, oldest first."""
        claims = [claim for claim in await self._owned(_CLAIM) if _kind(claim) and not _is_leaving(claim)]
        return sorted(claims, key=lambda claim: (claim["metadata"]["creationTimestamp"], _name(claim)))

    async def _owned(self, kind: str) -> list[Document]:
        found = await self._kube.select(kind, self._cluster.namespace, self._cluster.selector)
        return [body for body in found if self._cluster.owns(body)]


def _name(body: Document) -> str:
    return str(body["metadata"]["name"])


def _kind(claim: Document) -> str:
    return str(claim["metadata"]["labels"].get(CLAIM_KIND_LABEL, ""))


def _volume(pod: Document) -> Document:
    """Returns the disk cache's volume. It tolerates a malformed pod, which the API server will explain."""
    volumes = pod["spec"].get("volumes")
    named = (v for v in volumes if isinstance(v, dict)) if isinstance(volumes, list) else ()
    return next((volume for volume in named if volume.get("name") == VOLUME), {})


def _claim_of(pod: Document) -> str:
    return str(_volume(pod).get("persistentVolumeClaim", {}).get("claimName", ""))


def _is_leaving(body: Document) -> bool:
    return "deletionTimestamp" in body["metadata"] or body.get("status", {}).get("phase") in (
        "Failed",
        "Lost",
    )


def _is_blocked_by_claim(pod: Document) -> bool:
    """Returns whether the pod has waited too long for a claim that it inherited.

    The claim may be bound to a node that the pod cannot run on, or may still be attached to another node.
    """
    status = pod.get("status", {})
    inherited = _INHERITED_ANNOTATION in pod["metadata"].get("annotations", {})
    if not inherited or _is_leaving(pod) or status.get("phase") != "Pending":
        return False
    for condition in status.get("conditions", ()):
        if condition["status"] != "False":
            continue
        waited = time.time() - datetime.fromisoformat(condition["lastTransitionTime"]).timestamp()
        if condition.get("reason") == UNSCHEDULABLE and "volume" in condition.get("message", "").lower():
            return waited > _SCHEDULING_SECONDS
        if condition["type"] == "PodReadyToStartContainers":
            return waited > _ATTACHING_SECONDS
    return False
