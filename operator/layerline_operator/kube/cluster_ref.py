"""Identifies one InferenceCluster, and gives the names and labels by which its children are known."""

import hashlib
import json
from dataclasses import dataclass
from typing import Literal

from layerline.spec.cluster import GROUP, KIND, VERSION
from layerline_operator.kube.client import FIELD_MANAGER, Document

Role = Literal["shard", "coordinator", "source", "puller"]

CLUSTER_LABEL = f"{GROUP}/cluster"
ROLE_LABEL = f"{GROUP}/role"
GROUP_LABEL = f"{GROUP}/group"
REPLICA_LABEL = f"{GROUP}/replica"
TEMPLATE_ANNOTATION = f"{GROUP}/template"
AVOIDS_ANNOTATION = f"{GROUP}/avoids-nodes"
# This marks a pod that can serve or read a model under mutual TLS.
SOURCE_TLS_ANNOTATION = f"{GROUP}/source-tls"


@dataclass(frozen=True)
class ClusterRef:
    """The identity of one InferenceCluster. Its UID tells it from an earlier resource of the same name."""

    namespace: str
    name: str
    uid: str

    @property
    def reference(self) -> Document:
        """The fields by which an owner reference or an Event points to the resource."""
        return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": self.name, "uid": self.uid}

    @property
    def selector(self) -> dict[str, str]:
        """The labels that all of its children have."""
        return {CLUSTER_LABEL: self.name}

    @property
    def coordinators(self) -> dict[str, str]:
        """The labels that select its coordinator pods."""
        return self.selector | {ROLE_LABEL: "coordinator"}

    @property
    def network_policy(self) -> str:
        """The name of its NetworkPolicy."""
        return f"{self.name}-pods"

    def tls_secret(self, role: str) -> str:
        """Returns the name of the Secret that holds the certificates for pods of this role."""
        return f"{self.name}-{role}-tls"

    def child_metadata(self) -> Document:
        """Returns the metadata that makes an object this resource's child, to be deleted with it."""
        labels = {
            "app.kubernetes.io/name": "layerline",
            "app.kubernetes.io/instance": self.name,
            "app.kubernetes.io/managed-by": FIELD_MANAGER,
        }
        return {
            "namespace": self.namespace,
            "labels": labels | self.selector,
            "ownerReferences": [self.reference | {"controller": True}],
        }

    def child(self, api_version: str, kind: str, name: str) -> Document:
        """Returns an empty child object, for the caller to add its content to."""
        return {"apiVersion": api_version, "kind": kind, "metadata": self.child_metadata() | {"name": name}}

    def owns(self, child: Document) -> bool:
        return any(owner["uid"] == self.uid for owner in child["metadata"].get("ownerReferences", ()))


def fingerprint(data: object) -> str:
    """Returns a short hash of JSON data. Such hashes are stored, so a change here would replace every pod."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]
