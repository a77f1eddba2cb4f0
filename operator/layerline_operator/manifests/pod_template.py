"""Turns a pod's body into a versioned template, from which the resource's pods are created."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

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
from layerline_operator.manifests.overlay import overlay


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
