"""Builds the coordinator pod, which serves a replica's HTTP API."""

from layerline.rpc.ports import CONTROL_PORT, HEALTH_PORT, HTTP_PORT
from layerline.spec.cluster import InferenceClusterSpec, Observability
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import REPLICA_LABEL, ClusterRef, fingerprint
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
from layerline_operator.manifests.pod_template import PodTemplate, pod_template

_STATE = "/state"


def _tracing(wanted: Observability) -> list[Document]:
    """Returns the OpenTelemetry variables that `spec.observability` calls for."""
    if not wanted.otlp_endpoint:
        return []
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": wanted.otlp_endpoint.replace("$", "$$"),
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": str(wanted.trace_sample_percent / 100),
    }
    return [{"name": name, "value": value} for name, value in variables.items()]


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
        **probes(CONTROL_PORT, ready_seconds=1),
    }
    volumes = [{"name": "state", "emptyDir": {}}]
    pod = overlay(pod_spec("coordinator", arguments, config), {"containers": [container], "volumes": volumes})
    return with_placement(
        overlay(pod, with_certificates(cluster, "coordinator")), "coordinator", spec.coordinator
    )


def coordinator_template(cluster: ClusterRef, body: Document, replica: int) -> PodTemplate:
    """Returns a template whose pods spread away from other replicas' coordinators, but not from their own."""
    others = {"key": REPLICA_LABEL, "operator": "NotIn", "values": [str(replica)]}
    spread = overlay(node_spread(cluster.coordinators), {"labelSelector": {"matchExpressions": [others]}})
    spread_out = overlay({"spec": {"topologySpreadConstraints": [spread]}}, body)
    return pod_template(cluster, "coordinator", "", spread_out, fingerprint(body), replica)
