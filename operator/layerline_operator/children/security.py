"""Applies `spec.security`: certificates, keys and the NetworkPolicy."""

from layerline.errors import Problem
from layerline.spec.security import Security
from layerline_operator.children.certificate_rotation import CertificateRotator
from layerline_operator.children.client import ChildClient
from layerline_operator.children.key_enforcement import KEYS_PENDING, KeyEnforcer
from layerline_operator.kube.client import KubeClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.key_mounts import wanted_secrets
from layerline_operator.manifests.network_policy import network_policy

_UNCONFIRMED = Problem(reason=KEYS_PENDING, message="the coordinators have not been asked yet")


class SecurityReconciler:
    """Reconciles one resource's `spec.security`.

    It comes first in a reconcile and needs no other section, so that no mistake elsewhere in the spec can
    hold it back. `keys_pending` says why the spec's keys may not be in force yet.
    """

    def __init__(
        self, kube: KubeClient, cluster: ClusterRef, children: ChildClient, operator_namespace: str
    ) -> None:
        self._cluster = cluster
        self._children = children
        self._operator_namespace = operator_namespace
        self._rotator = CertificateRotator(cluster, children)
        self._keys = KeyEnforcer(kube, cluster, children)
        self.keys_pending: Problem | None = None

    async def apply(self, security: Security) -> None:
        """Applies the section. From then on, the calling task calls pods as this resource's operator."""
        # This stands if the API server refuses something before every coordinator has the keys.
        self.keys_pending = _UNCONFIRMED if wanted_secrets(security) else None
        try:
            await self._rotator.reconcile(security)
        finally:
            self.keys_pending = await self._keys.enforce(security)
        if (wanted := security.network_policy).enabled:
            await self._children.ensure(network_policy(self._cluster, wanted, self._operator_namespace))
        else:
            await self._children.ensure_absent("NetworkPolicy", self._cluster.network_policy)
