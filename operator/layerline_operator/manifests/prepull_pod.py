"""Builds the pod that pulls a new shard image onto a node in advance."""

from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.base_pod import OperatorConfig, pod_spec
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.pod_template import PodTemplate, pod_template

_NEEDED_TO_PULL = ("imagePullSecrets", "serviceAccountName", "tolerations")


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
