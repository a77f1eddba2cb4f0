"""The pods, the Service and the disruption budget of an InferenceCluster. No I/O."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from layerline.planner.memory_model import REQUEST_VARIABLE
from layerline.rpc.health import READY_SERVICE
from layerline.rpc.ports import CONTROL_PORT, HEALTH_PORT, HTTP_PORT, SHARD_PORT
from layerline.spec.cluster import InferenceClusterSpec, Observability
from layerline.spec.model import Model
from layerline.spec.service import Service
from layerline.spec.shards import ShardGroup
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import (
    AVOIDS_ANNOTATION,
    GROUP_LABEL,
    REPLICA_LABEL,
    ROLE_LABEL,
    TEMPLATE_ANNOTATION,
    ClusterRef,
    Role,
    fingerprint,
)
from layerline_operator.manifests.base_pod import (
    TLS_MOUNT,
    OperatorConfig,
    pod_spec,
    ports,
    with_certificates,
    with_placement,
)
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.shard_storage import shard_storage
from layerline_operator.manifests.source_pod import model_identity, source_body

_STATE = "/state"
_NEEDED_TO_PULL = ("imagePullSecrets", "serviceAccountName", "tolerations")


@dataclass(frozen=True)
class PodTemplate:
    """What the pods of one role, group and replica are created from.

    A pod of another `version` is outdated.
    """

    role: Role
    group: str  # This is a shard's group, a source's model identity, or empty.
    replica: int
    prefix: str
    version: str
    body: Document

    @property
    def image(self) -> str | None:
        match self.body:
            case {"spec": {"containers": [{"image": str(image)}, *_]}}:
                return image
        return None  # The user's pod template is malformed, which the API server will explain.

    def pod(self, suffix: str, avoid_nodes: Collection[str] = ()) -> Document:
        """Returns a pod that is named with `suffix`, and that cannot be scheduled on `avoid_nodes`."""
        annotations = {TEMPLATE_ANNOTATION: self.version}
        body = self.body
        if avoid_nodes:
            annotations[AVOIDS_ANNOTATION] = ",".join(sorted(avoid_nodes))
            body = _with_nodes_excluded(body, sorted(avoid_nodes))
        metadata = {"name": f"{self.prefix}-{suffix}", "annotations": annotations}
        return dict(overlay(body, {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}))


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
        **_probes(SHARD_PORT, ready_seconds=2),
    }
    spread = _spread(cluster.selector | {ROLE_LABEL: "shard"}) | {"matchLabelKeys": [REPLICA_LABEL]}
    base = overlay(
        pod_spec("shard", [*arguments, *storage.arguments], config),
        {"containers": [{"name": "shard", **container}], "topologySpreadConstraints": [spread]},
    )
    base = overlay(base, with_certificates(cluster, "shard"))
    if group.wants_gpu:
        base = overlay(base, _for_gpus(config))
    return with_placement(overlay(base, storage.pod_spec), "shard", storage.placement)


def _tracing(wanted: Observability) -> list[Document]:
    if not wanted.otlp_endpoint:
        return []
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": wanted.otlp_endpoint.replace("$", "$$"),
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": str(wanted.trace_sample_percent / 100),
    }
    return [{"name": name, "value": value} for name, value in variables.items()]


def _for_gpus(config: OperatorConfig) -> Document:
    """Returns the patch for a pod with GPUs. NCCL needs more shared memory than a container's 64 MB."""
    container = {
        "name": "shard",
        "image": config.gpu_shard or config.shard,
        "volumeMounts": [{"name": "shared-memory", "mountPath": "/dev/shm"}],
    }
    volume = {"name": "shared-memory", "emptyDir": {"medium": "Memory"}}
    runtime = {"runtimeClassName": config.gpu_runtime_class} if config.gpu_runtime_class else {}
    return {"containers": [container], "volumes": [volume], **runtime}


def coordinator_body(cluster: ClusterRef, spec: InferenceClusterSpec, config: OperatorConfig) -> Document:
    """Returns the body of a coordinator pod, without the Secrets of `spec.security`."""
    arguments = [
        f"--port={HTTP_PORT}",
        f"--control-port={CONTROL_PORT}",
        f"--health-port={HEALTH_PORT}",
        f"--state-file={_STATE}/directive.json",
        f"--tls-dir={TLS_MOUNT}",
    ]
    container = {
        "name": "coordinator",
        "ports": ports(http=HTTP_PORT, control=CONTROL_PORT, health=HEALTH_PORT),
        "resources": {"requests": {"cpu": "100m", "memory": "512Mi"}},
        "env": _tracing(spec.observability),
        "volumeMounts": [{"name": "state", "mountPath": _STATE}],
        **_probes(CONTROL_PORT, ready_seconds=1),
    }
    volumes = [{"name": "state", "emptyDir": {}}]
    pod = overlay(pod_spec("coordinator", arguments, config), {"containers": [container], "volumes": volumes})
    return with_placement(
        overlay(pod, with_certificates(cluster, "coordinator")), "coordinator", spec.coordinator
    )


def coordinator_template(cluster: ClusterRef, body: Document, replica: int) -> PodTemplate:
    """Returns a template whose pods spread away from other replicas' coordinators, but not from their own."""
    others = {"key": REPLICA_LABEL, "operator": "NotIn", "values": [str(replica)]}
    spread = overlay(_spread(cluster.coordinators), {"labelSelector": {"matchExpressions": [others]}})
    spread_out = overlay({"spec": {"topologySpreadConstraints": [spread]}}, body)
    return pod_template(cluster, "coordinator", "", spread_out, fingerprint(body), replica)


def source_template(
    cluster: ClusterRef, model: Model, pinned: str | None, config: OperatorConfig
) -> PodTemplate:
    """Returns a source pod's template.

    Its version is a hash of the user's settings, a dash, and a hash of the whole pod.
    """
    # The version leaves out the pin, since the pod that resolved the revision is as good as one that is told
    # it.
    version = f"{fingerprint(model.choices())}-{fingerprint(source_body(cluster, model, None, config))}"
    return pod_template(
        cluster, "source", model_identity(model), source_body(cluster, model, pinned, config), version
    )


def prepull_template(
    cluster: ClusterRef, shard: PodTemplate, node: str, config: OperatorConfig
) -> PodTemplate:
    """Returns the template of a tiny pod that makes a node pull a shard's image, and then exits."""
    wanted = shard.body["spec"]
    limits = {"cpu": "500m", "memory": "128Mi"}
    container = {
        "name": "puller",
        "image": shard.image,
        "imagePullPolicy": wanted["containers"][0].get("imagePullPolicy"),
        "args": ["--help"],
        "resources": {"requests": {"cpu": "1m", "memory": "16Mi"}, "limits": limits},
    }
    spec = overlay(pod_spec("puller", (), config), {"containers": [container]}) | {
        **{key: wanted[key] for key in _NEEDED_TO_PULL if key in wanted},
        "nodeName": node,
        "restartPolicy": "Never",
    }
    return pod_template(cluster, "puller", "", {"spec": spec}, replica=shard.replica)


def pod_template(
    cluster: ClusterRef, role: Role, group: str, body: Document, version: str = "", replica: int = 0
) -> PodTemplate:
    """Adds the resource's labels and ownership to a pod's body. The version defaults to the body's hash."""
    labels = {ROLE_LABEL: role, GROUP_LABEL: group, "app.kubernetes.io/component": role}
    if role != "source":
        labels[REPLICA_LABEL] = str(replica)
    # The metadata is added last, so that no pod template can move a pod to another namespace or owner.
    owned = overlay(body, {"metadata": overlay(cluster.child_metadata(), {"labels": labels})})
    prefix = f"{cluster.name}-{group if role == 'shard' else role}"
    return PodTemplate(role, group, replica, prefix, version or fingerprint(body), owned)


def service(cluster: ClusterRef, wanted: Service) -> Document:
    spec = {
        "type": wanted.type,
        "selector": cluster.coordinators,
        "ports": [{"name": "http", "port": HTTP_PORT, "targetPort": "http", "appProtocol": "http"}],
    }
    patch = {"metadata": {"annotations": wanted.annotations}, "spec": spec}
    return dict(overlay(cluster.child("v1", "Service", cluster.name), patch))


def endpoint(cluster: ClusterRef) -> str:
    """Returns the URL at which the Service is reached inside the cluster."""
    return f"http://{cluster.name}.{cluster.namespace}.svc:{HTTP_PORT}"


def disruption_budget(cluster: ClusterRef, min_available: int) -> Document:
    serving = {"key": ROLE_LABEL, "operator": "In", "values": ["shard", "coordinator"]}
    spec = {
        "minAvailable": min_available,
        "selector": {"matchLabels": cluster.selector, "matchExpressions": [serving]},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return cluster.child("policy/v1", "PodDisruptionBudget", cluster.name) | {"spec": spec}


def _spread(labels: dict[str, str]) -> Document:
    """Returns a constraint that prefers to put the pods with these labels on different nodes."""
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }


def _probes(port: int, ready_seconds: int) -> Document:
    """Returns a container's probes.

    It counts as started once `port` listens, and must answer from then on.
    """
    return {
        "startupProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 300},
        "readinessProbe": {
            "grpc": {"port": HEALTH_PORT, "service": READY_SERVICE},
            "periodSeconds": ready_seconds,
            "timeoutSeconds": 5,
        },
        "livenessProbe": {
            "grpc": {"port": HEALTH_PORT},
            "timeoutSeconds": 10,
            "failureThreshold": 6,
            "terminationGracePeriodSeconds": 1,
        },
    }


def _with_nodes_excluded(body: Document, nodes: Sequence[str]) -> Document:
    path = ("spec", "affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution")
    required: Any = body
    for key in path:
        required = required.get(key, {})
    # Terms are alternatives, so each of the user's gets the exclusions, which take one name each.
    exclusions = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    terms = required.get("nodeSelectorTerms") or [{}]
    patch: Document = {
        "nodeSelectorTerms": [
            term | {"matchFields": term.get("matchFields", []) + exclusions} for term in terms
        ]
    }
    for key in reversed(path):
        patch = {key: patch}
    return dict(overlay(body, patch))
