"""One InferenceCluster, and the names and labels by which its children are known."""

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
SOURCE_TLS_ANNOTATION = f"{GROUP}/source-tls"  # on a pod that can serve or read a model under mutual TLS


@dataclass(frozen=True)
class ClusterRef:
    namespace: str
    name: str
    uid: str

    @property
    def reference(self) -> Document:
        return {"apiVersion": f"{GROUP}/{VERSION}", "kind": KIND, "name": self.name, "uid": self.uid}

    @property
    def selector(self) -> dict[str, str]:
        return {CLUSTER_LABEL: self.name}

    @property
    def coordinators(self) -> dict[str, str]:
        return self.selector | {ROLE_LABEL: "coordinator"}

    @property
    def network_policy(self) -> str:
        return f"{self.name}-pods"

    def tls_secret(self, role: str) -> str:
        return f"{self.name}-{role}-tls"

    def child_metadata(self) -> Document:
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
        return {"apiVersion": api_version, "kind": kind, "metadata": self.child_metadata() | {"name": name}}

    def owns(self, child: Document) -> bool:
        return any(owner["uid"] == self.uid for owner in child["metadata"].get("ownerReferences", ()))


def fingerprint(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]
