"""Builds the Service in front of a resource's coordinators."""

from layerline.rpc.ports import HTTP_PORT
from layerline.spec.service import Service
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.overlay import overlay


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
