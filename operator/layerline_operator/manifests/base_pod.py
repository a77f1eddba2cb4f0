"""What the pods of every role are built from. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass

from layerline.logs import LogFormat
from layerline.protocol.directive import UNLIMITED_DRAIN_SECONDS
from layerline.spec.common import Placement
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import SOURCE_TLS_ANNOTATION, ClusterRef, Role
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.restrictions import Restrictions

CACHE_MOUNT = "/cache"  # of the volume named cache, the only place that every container can write to
TLS_MOUNT = "/layerline-tls"  # not a name that a pod template would choose


@dataclass(frozen=True)
class OperatorConfig:
    operator: str
    shard: str
    pull_policy: str | None = None
    pull_secrets: Sequence[str] = ()
    auto_update: bool = False  # whether they replace those that a resource runs, unless it says
    gpu_shard: str | None = None  # in place of `shard`, for a group that asks for a GPU
    gpu_runtime_class: str | None = None
    log_format: LogFormat = "text"
    restrictions: Restrictions = Restrictions()  # noqa: RUF009  (it is frozen)
    operator_namespace: str = "default"  # the namespace of the operator's own pods


def pod_spec(role: Role, arguments: Sequence[str], config: OperatorConfig) -> Document:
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
        # Only a bound: a pod exits as soon as its layers have moved or its streams have ended.
        "terminationGracePeriodSeconds": UNLIMITED_DRAIN_SECONDS,
    }


def with_certificates(cluster: ClusterRef, role: Role) -> Document:
    mount = {"name": "layerline-tls", "mountPath": TLS_MOUNT, "readOnly": True}
    volume = {"name": "layerline-tls", "secret": {"secretName": cluster.tls_secret(role)}}
    return {"containers": [{"name": role, "volumeMounts": [mount]}], "volumes": [volume]}


def ports(**numbers: int) -> list[Document]:
    return [{"name": name, "containerPort": number} for name, number in numbers.items()]


def with_placement(spec: Document, role: Role, placement: Placement) -> Document:
    if placement.resources:
        # Whole, since a default request could exceed the user's limit.
        spec = spec | {"containers": [spec["containers"][0] | {"resources": placement.resources.document()}]}
    spec = spec | {
        "nodeSelector": placement.node_selector,
        "tolerations": [toleration.document() for toleration in placement.tolerations],
    }
    metadata = {"annotations": {"kubectl.kubernetes.io/default-container": role}}
    body = overlay({"metadata": metadata, "spec": spec}, placement.pod_template)
    # Last, since a pod without it would have the source answer in plain text.
    return dict(overlay(body, {"metadata": {"annotations": {SOURCE_TLS_ANNOTATION: "true"}}}))
