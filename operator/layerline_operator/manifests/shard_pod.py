"""Builds the shard pods, which hold the layers."""

from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.rpc.ports import HEALTH_PORT, SHARD_PORT
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.shards import ShardGroup
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import REPLICA_LABEL, ROLE_LABEL, ClusterRef
from layerline_operator.manifests.base_pod import (
    TLS_MOUNT,
    OperatorConfig,
    node_spread,
    pod_spec,
    ports,
    probes,
    with_certificates,
    with_placement,
)
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.shard_storage import shard_storage


def shard_body(
    cluster: ClusterRef, spec: InferenceClusterSpec, group: ShardGroup, config: OperatorConfig
) -> Document:
    """Returns the body of a group's pods, without the labels and the owner that `pod_template` adds."""
    storage = shard_storage(spec, group)
    devices = ["--gpu", *["--device=cpu"] * group.cpu_offload] if group.wants_gpu else []
    arguments = [f"--port={SHARD_PORT}", f"--health-port={HEALTH_PORT}", f"--tls-dir={TLS_MOUNT}", *devices]
    container = {
        "ports": ports(shard=SHARD_PORT, health=HEALTH_PORT),
        # The kubelet fills this in from the pod as it was admitted, with a LimitRange's defaults.
        "env": [
            {"name": REQUEST_VARIABLE, "valueFrom": {"resourceFieldRef": {"resource": "requests.memory"}}}
        ],
        **probes(SHARD_PORT, ready_seconds=2),
    }
    spread = node_spread(cluster.selector | {ROLE_LABEL: "shard"}) | {"matchLabelKeys": [REPLICA_LABEL]}
    base = overlay(
        pod_spec("shard", [*arguments, *storage.arguments], config),
        {"containers": [{"name": "shard", **container}], "topologySpreadConstraints": [spread]},
    )
    base = overlay(base, with_certificates(cluster, "shard"))
    if group.wants_gpu:
        base = overlay(base, _for_gpus(group, config))
    return with_placement(overlay(base, storage.pod_spec), "shard", storage.placement)


def _for_gpus(group: ShardGroup, config: OperatorConfig) -> Document:
    """Returns the patch for a pod with GPUs. NCCL needs more shared memory than a container's 64 MB."""
    # AMD's device plugin mounts the devices by itself, and its nodes do not have NVIDIA's runtime.
    rocm = config.rocm_shard if any(name.startswith("amd.com/") for name in group.gpus) else None
    container = {
        "name": "shard",
        "image": rocm or config.gpu_shard or config.shard,
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    volume = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}
    runtime = {"runtimeClassName": config.gpu_runtime_class} if config.gpu_runtime_class and not rocm else {}
    return {"containers": [container], "volumes": [volume], **runtime}
