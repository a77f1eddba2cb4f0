"""Chooses the volume and the flags for a shard pod's disk cache."""

from dataclasses import dataclass, field

from layerline.errors import LayerlineError
from layerline.quantity import parse_bytes
from layerline.spec.cluster import GROUP, InferenceClusterSpec
from layerline.spec.common import Resources
from layerline.spec.runtime import Storage as StorageSpec
from layerline.spec.shards import ShardGroup
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import fingerprint

VOLUME = "weights"
# Claims with the same value of this label are interchangeable.
CLAIM_KIND_LABEL = f"{GROUP}/claim-kind"
_MOUNT = "/weights"
EPHEMERAL = "ephemeral-storage"
_SHARD_GROUP_ID = 65532
# The kubelet evicts below 15% of all blocks, and the shard does not count the 5% that root keeps.
NODE_KEEP_FREE_PERCENT = 16
# Logs and temporary files count against the same request and limit.
OTHER_EPHEMERAL_BYTES = 128 << 20
# A shard's layers fit in its memory. Its disk holds the serving model's, the next one's and the last one's.
MODELS_ON_DISK = 3


@dataclass(frozen=True)
class ShardStorage:
    """What `spec.cache.storage` adds to the pods of one shard group."""

    placement: ShardGroup  # This is the group, with its request for disk space added.
    arguments: tuple[str, ...] = ()  # These are passed to `layerline shard`.
    # This is merged over the pod's spec, and the user's pod template is merged over both.
    pod_spec: Document = field(default_factory=dict)


def shard_storage(spec: InferenceClusterSpec, group: ShardGroup) -> ShardStorage:
    """Returns the storage for a group's pods. An edit that changes the result replaces those pods."""
    wanted = spec.cache.storage
    if wanted.type == "None":
        return ShardStorage(group, ("--no-cache",))
    size = None if wanted.size is None else parse_bytes(wanted.size)
    on_claim = wanted.type in ("ClaimPerShard", "SharedClaim")
    pod_spec: Document = {
        "containers": [{"name": "shard", "volumeMounts": [{"name": VOLUME, "mountPath": _MOUNT}]}],
        "volumes": [{"name": VOLUME} | _volume(wanted, group)],
    }
    if on_claim:
        # A new volume belongs to root, so the shard could not write to it without a group.
        pod_spec["securityContext"] = {"fsGroup": _SHARD_GROUP_ID, "fsGroupChangePolicy": "OnRootMismatch"}
    elif wanted.type != "HostPath":
        group, size = _on_empty_dir(group, size)
    keep_free = wanted.keep_free_percent
    if keep_free is None:
        keep_free = 0 if on_claim else NODE_KEEP_FREE_PERCENT
    arguments = [f"--cache-dir={_MOUNT}", f"--cache-keep-free={keep_free}"]
    if size is not None:
        arguments.append(f"--cache-size={size}")
    return ShardStorage(group, tuple(arguments), pod_spec)


def claim_kind(wanted: StorageSpec, group: ShardGroup) -> str:
    """Returns the value of `CLAIM_KIND_LABEL` for the claims that this group's pods can use."""
    return fingerprint([group.name, parse_bytes(wanted.size or 0), wanted.storage_class_name])


def _volume(wanted: StorageSpec, group: ShardGroup) -> Document:
    if wanted.type == "SharedClaim":
        return {"persistentVolumeClaim": {"claimName": wanted.claim_name}}
    if wanted.type == "HostPath":
        # The folder must exist, because one that the kubelet created would belong to root.
        return {"hostPath": {"path": wanted.path, "type": "Directory"}}
    if wanted.type == "ClaimPerShard":
        # This only describes the claim. `ShardClaims` replaces it with a claim that outlives the pod.
        claim: Document = {
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": wanted.size}},
        }
        if wanted.storage_class_name:
            claim["storageClassName"] = wanted.storage_class_name
        labels = {CLAIM_KIND_LABEL: claim_kind(wanted, group)}
        return {"ephemeral": {"volumeClaimTemplate": {"metadata": {"labels": labels}, "spec": claim}}}
    # There is no sizeLimit, since the kubelet enforces that by eviction. The shard keeps to the size by
    # itself.
    return {"emptyDir": {}}


def _on_empty_dir(group: ShardGroup, size: int | None) -> tuple[ShardGroup, int | None]:
    """Returns the group with a request for ephemeral storage, and the most bytes that its cache may take."""
    resources = group.resources or Resources()
    amounts = resources.requests | resources.limits
    memory = _bytes(amounts.get("memory"))
    if (requested := size or memory) and EPHEMERAL not in amounts:
        requests = resources.requests | {EPHEMERAL: requested + OTHER_EPHEMERAL_BYTES}
        group = group.model_copy(update={"resources": resources.model_copy(update={"requests": requests})})
    if size is None and not group.wants_gpu and (most := _bytes(resources.limits.get("memory"))):
        size = MODELS_ON_DISK * most
    if limit := _bytes(resources.limits.get(EPHEMERAL)):
        size = min(size or limit, max(0, limit - OTHER_EPHEMERAL_BYTES))
    return group, size


def _bytes(quantity: int | str | None) -> int | None:
    try:
        return None if quantity is None else parse_bytes(quantity)
    except LayerlineError:  # The quantity is one such as 512m, which Kubernetes takes for half a byte.
        return None
