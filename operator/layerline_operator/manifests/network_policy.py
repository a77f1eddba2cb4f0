"""Builds the NetworkPolicy of an InferenceCluster."""

from layerline.rpc.ports import HTTP_PORT
from layerline.spec.security import NetworkPolicy
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ClusterRef

_OPERATOR_LABELS = {"app.kubernetes.io/name": "layerline", "app.kubernetes.io/component": "operator"}


def network_policy(cluster: ClusterRef, wanted: NetworkPolicy, operator_namespace: str) -> Document:
    """Returns a policy that admits the resource's pods, the operator and, if wanted, clients of the API.

    The resource's own pods may use any port, since tensor-parallel ranks listen on ports that the system
    picks.
    """
    own = {"matchLabels": cluster.selector}
    operator = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": operator_namespace}},
        "podSelector": {"matchLabels": _OPERATOR_LABELS},
    }
    rules: list[Document] = [{"from": [{"podSelector": own}, operator]}]
    if wanted.admit_all_clients:
        rules.append({"ports": [{"protocol": "TCP", "port": HTTP_PORT}]})
    spec = {"podSelector": own, "policyTypes": ["Ingress"], "ingress": rules}
    return cluster.child("networking.k8s.io/v1", "NetworkPolicy", cluster.network_policy) | {"spec": spec}
