"""Elects the one operator pod that may act, by means of a Kubernetes Lease."""

import asyncio
import contextlib
import logging
import time
from datetime import UTC, datetime

from layerline_operator.kube.client import ApiDown, ApiRefusal, Document, KubeClient

log = logging.getLogger(__name__)
LEASE_NAME = "layerline-operator"


class Lease:
    """One operator process's claim on the Lease.

    Expiry is judged by how long this process has seen the Lease unchanged, so clock skew between nodes does
    no harm.
    """

    def __init__(self, kube: KubeClient, namespace: str, identity: str, seconds: float = 15.0) -> None:
        self._kube = kube
        self._namespace = namespace
        self._identity = identity
        self._seconds = seconds
        self._seen: tuple[Document | None, float] = (None, 0.0)
        self._renewed_at = 0.0

    async def acquire(self) -> None:
        """Returns once this process holds the Lease."""
        while not await self._claim():
            await asyncio.sleep(self._seconds / 15)

    async def keep(self) -> None:
        """Keeps renewing the Lease. If that fails, it returns well before another process may take over."""
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(self._renewed_at + self._seconds * 2 / 3 - time.monotonic()):
                    await asyncio.sleep(self._seconds / 6)
                    await self._claim()

    async def release(self) -> None:
        """Gives the Lease up if this process holds it, so that a successor need not wait for it to expire."""
        with contextlib.suppress(ApiDown, ApiRefusal):
            lease = await self._kube.get("Lease", self._namespace, LEASE_NAME)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.replace(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})

    async def _claim(self) -> bool:
        """Tries once to take or renew the Lease, and returns whether this process now holds it."""
        started = time.monotonic()
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": max(1, round(self._seconds)),
            "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        try:
            lease = await self._kube.get("Lease", self._namespace, LEASE_NAME)
            if lease is None:
                metadata = {"name": LEASE_NAME, "namespace": self._namespace}
                await self._kube.create(
                    {
                        "apiVersion": "coordination.k8s.io/v1",
                        "kind": "Lease",
                        "metadata": metadata,
                        "spec": spec,
                    }
                )
            elif self._is_claimable(lease["spec"]):
                await self._kube.replace(lease | {"spec": spec})
            else:
                return False
        except (ApiDown, ApiRefusal) as error:
            log.warning("cannot claim the lease: %s", error)
            return False
        self._renewed_at = started
        return True

    def _is_claimable(self, spec: Document) -> bool:
        if spec != self._seen[0]:
            self._seen = (spec, time.monotonic())
        expired = time.monotonic() - self._seen[1] > self._seconds
        return expired or spec.get("holderIdentity") in (None, "", self._identity)
