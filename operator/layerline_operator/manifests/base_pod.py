"""Builds the parts that the pods of every role have in common."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerline.logs import LogFormat
from layerline.protocol.directive import UNLIMITED_DRAIN_SECONDS
from layerline.rpc.health import READY_SERVICE
from layerline.rpc.ports import HEALTH_PORT
from layerline.spec.common import Placement
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import SOURCE_TLS_ANNOTATION, ClusterRef, Role
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.restrictions import Restrictions

# This is where the volume named cache is mounted, the only place that every container can write to.
CACHE_MOUNT = "/cache"
TLS_MOUNT = "/layerline-tls"  # A user's pod template is unlikely to choose this path.


@dataclass(frozen=True)
class OperatorConfig:
    """The administrator's settings, which apply to every resource. `operator` and `shard` are images."""

    operator: str
    shard: str
    pull_policy: str | None = None
    pull_secrets: Sequence[str] = ()
    # This says whether new images and settings replace a resource's running pods, unless its spec decides.
    auto_update: bool = False
    gpu_shard: str | None = None  # This image replaces `shard` for a group that asks for a GPU.
    gpu_runtime_class: str | None = None
    rocm_shard: str | None = None  # This image replaces both of those for a group that asks for AMD's GPUs.
    log_format: LogFormat = "text"
    restrictions: Restrictions = Restrictions()  # noqa: RUF009  (it is frozen)
    operator_namespace: str = "default"  # The operator's own pods run in this namespace.


def pod_spec(role: Role, arguments: Sequence[str], config: OperatorConfig) -> Document:
    """Returns the spec of an unprivileged pod with one container, which runs `layerline ROLE ARGUMENTS`."""
    environment = {
        "HOME": CACHE_MOUNT,
        "TMPDIR": CACHE_MOUNT,
        "LAYERLINE_CACHE_DIR": f"{CACHE_MOUNT}/layerline",
        "HF_HOME": f"{CACHE_MOUNT}/huggingface",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    if config.log_format != "text":
        environment["LAYERLINE_LOG_FORMAT"] = config.log_format
    container = {
        "name": role,
        "image": config.shard if role == "shard" else config.operator,
        "imagePullPolicy": config.pull_policy,
        # The kubelet would expand $(NAME) in a URI, and with it the token.
        "args": [argument.replace("$", "$$") for argument in (role, "--host=0.0.0.0", *arguments)],
        "env": [{"name": name, "value": value} for name, value in environment.items()],
        "volumeMounts": [{"name": "cache", "mountPath": CACHE_MOUNT}],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    return {
        "containers": [container],
        "volumes": [{"name": "cache", "emptyDir": {}}],
        "imagePullSecrets": [{"name": name} for name in config.pull_secrets],
        "automountServiceAccountToken": False,
        # A Service named layerline would otherwise set LAYERLINE_PORT, which is a flag.
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        # This is only an upper bound. A pod exits as soon as its layers have moved or its streams have ended.
        "terminationGracePeriodSeconds": UNLIMITED_DRAIN_SECONDS,
    }


def with_certificates(cluster: ClusterRef, role: Role) -> Document:
    """Returns a patch for a pod's spec that mounts the certificates of its role."""
    mount = {"name": "layerline-tls", "mountPath": TLS_MOUNT, "readOnly": True}
    volume = {"name": "layerline-tls", "secret": {"secretName": cluster.tls_secret(role)}}
    return {"containers": [{"name": role, "volumeMounts": [mount]}], "volumes": [volume]}


def ports(**numbers: int) -> list[Document]:
    return [{"name": name, "containerPort": number} for name, number in numbers.items()]


def with_placement(spec: Document, role: Role, placement: Placement) -> Document:
    """Returns a pod's body: `spec` with the user's resources, scheduling constraints and pod template."""
    if placement.resources:
        # The user's resources replace the defaults whole, since a default request could exceed their limit.
        spec = spec | {"containers": [spec["containers"][0] | {"resources": placement.resources.document()}]}
    spec = spec | {
        "nodeSelector": placement.node_selector,
        "tolerations": [toleration.document() for toleration in placement.tolerations],
    }
    metadata = {"annotations": {"kubectl.kubernetes.io/default-container": role}}
    body = overlay({"metadata": metadata, "spec": spec}, placement.pod_template)
    # The annotation is added last, since a pod without it would make the source accept plain HTTP.
    return dict(overlay(body, {"metadata": {"annotations": {SOURCE_TLS_ANNOTATION: "true"}}}))


def node_spread(labels: dict[str, str]) -> Document:
    """Returns a constraint that prefers to put the pods with these labels on different nodes."""
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
    }


def probes(port: int, ready_seconds: int) -> Document:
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
