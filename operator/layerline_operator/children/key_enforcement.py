"""Puts the spec's keys in force on coordinators that were started with others.

A pod's volumes cannot change, and its successor may be slow to come, or never find a node. Until then the
operator reads the Secret and hands the pod the digests of its keys.
"""

import asyncio
import base64
from http import HTTPStatus

from layerline.errors import UNREACHABLE, LayerlineError, Problem
from layerline.key_files import KEY_NAMES, KeyKind, KeyOverrides, digests_in, is_key_file
from layerline.rpc.clients import CoordinatorClient
from layerline.rpc.ports import CONTROL_PORT
from layerline.spec.security import Security
from layerline_operator.children.client import ChildClient
from layerline_operator.kube.client import ApiRefusal, KubeClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.key_secrets import KeySecret
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.key_mounts import wanted_secrets

KEYS_PENDING = "KeysPending"


class KeyEnforcer:
    """Looks after the keys of all of a resource's coordinators, whatever their replica, template or phase."""

    def __init__(self, kube: KubeClient, cluster: ClusterRef, children: ChildClient) -> None:
        self._kube = kube
        self._cluster = cluster
        self._children = children
        # These are the overrides that each pod has confirmed, and keeps through a restart. None stands for a
        # request that got no reply, and so may have taken effect.
        self._confirmed: dict[str, KeyOverrides | None] = {}

    async def enforce(self, security: Security) -> Problem | None:
        """Gives every coordinator the spec's keys, and returns a problem if some may still lack them."""
        pods = [pod for pod in await self._children.pods() if pod.role == "coordinator" and not pod.ended]
        self._confirmed = {pod.name: self._confirmed[pod.name] for pod in pods if pod.name in self._confirmed}
        wanted = wanted_secrets(security)
        outdated = {pod: {secret.kind for secret in set(wanted) ^ set(pod.key_secrets)} for pod in pods}
        needed = set[KeyKind]().union(*outdated.values())
        digests = {secret.kind: await self._read(secret) for secret in wanted if secret.kind in needed}
        overrides = {
            pod: KeyOverrides(digests={kind: digests.get(kind) for kind in KEY_NAMES if kind in kinds})
            for pod, kinds in outdated.items()
        }
        in_force = await asyncio.gather(*map(self._override, overrides, overrides.values()))
        pending = []
        for pod in (pod for pod, done in zip(overrides, in_force, strict=True) if not done):
            if pod.started:
                pending.append(pod.name)
            else:
                # The pod would otherwise start with the keys that it was created with.
                await self._children.write_off(pod)
        message = f"{', '.join(pending)} may go by the earlier keys until it answers or is replaced"
        return Problem(reason=KEYS_PENDING, message=message) if pending else None

    async def _override(self, pod: Pod, overrides: KeyOverrides) -> bool:
        """Sends a pod its overrides unless it has them, and returns whether it goes by the spec's keys."""
        if self._confirmed.get(pod.name) == overrides:
            return True
        never_needed = not overrides.digests and pod.name not in self._confirmed
        if not (address := pod.address(CONTROL_PORT)) or (never_needed and not pod.started):
            return never_needed
        if not never_needed:
            self._confirmed[pod.name] = None
        try:
            async with CoordinatorClient(address) as client:
                await client.override_keys(overrides)
        except LayerlineError as error:
            # A pod that answers with a failure is of a release that takes no overrides, and so has none.
            if overrides.digests or error.reason == UNREACHABLE:
                return never_needed
        self._confirmed[pod.name] = overrides
        return True

    async def _read(self, secret: KeySecret) -> frozenset[str]:
        """Returns the digests of a Secret's keys.

        A Secret that is missing, forbidden or not text has no keys, and so lets nobody in.
        """
        try:
            body = await self._kube.get("Secret", self._cluster.namespace, secret.name) or {}
            entries = [
                digests_in(base64.b64decode(value), name)
                for name, value in body.get("data", {}).items()
                if (name == secret.entry if secret.entry else is_key_file(name))
            ]
        except ApiRefusal as refusal:
            if refusal.status != HTTPStatus.FORBIDDEN:
                raise  # A passing fault of the API server must not shut every client out.
            return frozenset()
        except LayerlineError:
            return frozenset()
        return frozenset[str]().union(*entries)
