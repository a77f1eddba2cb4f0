"""Builds the PodDisruptionBudget over a resource's shards and coordinators."""

from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ROLE_LABEL, ClusterRef


def disruption_budget(cluster: ClusterRef, min_available: int) -> Document:
    """Returns the budget. It never protects a pod that is not Ready, so such a pod cannot block a drain."""
    serving = {"key": ROLE_LABEL, "operator": "In", "values": ["shard", "coordinator"]}
    spec = {
        "minAvailable": min_available,
        "selector": {"matchLabels": cluster.selector, "matchExpressions": [serving]},
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return cluster.child("policy/v1", "PodDisruptionBudget", cluster.name) | {"spec": spec}
