"""Issues a resource's certificates into Secrets, and rotates them so that any two pods can always talk.

A rotation has three steps, and each waits until the pods have its files: trust the new authority too,
show its certificates, and trust the old one no more.
"""

import asyncio
import base64
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

from layerline.control.report import Event
from layerline.errors import LayerlineError
from layerline.record import Record
from layerline.rpc import tls
from layerline.rpc.certificate_authority import VALIDITY, issue
from layerline.rpc.clients import CoordinatorClient, describe_shard
from layerline.rpc.ports import CONTROL_PORT, SHARD_PORT
from layerline.rpc.tls import Certificates, Role
from layerline.spec.security import Security
from layerline_operator.children.client import ChildClient
from layerline_operator.children.source_pods import ask_source
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod

_KEY = "certificates.json"
_POD_ROLES: tuple[Role, ...] = ("shard", "coordinator", "source")
# A kubelet updates a mounted Secret within two minutes. A pod that takes this long is not waited for.
_PATIENCE = timedelta(minutes=15)


class CertificateSet(Record):
    """The certificates that one authority has signed."""

    issued: datetime
    request: int  # the value of `security.rotation` that it answers
    roles: dict[Role, Certificates]
    # Kept apart, since an operator that is rolled back would refuse a role that it does not know.
    source: Certificates | None = None

    def of(self, role: Role) -> Certificates:
        """An authority that signed for no source cannot now, so until the next one it shows a shard's."""
        return (self.source or self.roles["shard"]) if role == "source" else self.roles[role]


class CertificateRecord(Record):
    version: Literal[1] = 1
    shown: CertificateSet
    also_trusted: CertificateSet | None = None
    step: Literal["Trusting", "Showing", "Distrusting"] | None = None

    def of(self, role: Role) -> Certificates:
        trusted = filter(None, (self.shown, self.also_trusted))
        authorities = "".join(generation.of(role).authorities for generation in trusted)
        return self.shown.of(role).model_copy(update={"authorities": authorities})

    def following(self) -> "CertificateRecord":
        if self.step == "Trusting" and self.also_trusted:
            return CertificateRecord(shown=self.also_trusted, also_trusted=self.shown, step="Showing")
        return CertificateRecord(shown=self.shown, step="Distrusting" if self.step == "Showing" else None)


class CertificateRotator:
    def __init__(self, cluster: ClusterRef, children: ChildClient) -> None:
        self._cluster = cluster
        self._children = children
        self._name = f"{cluster.name}-certificates"
        self._keyring: CertificateRecord | None = None
        self._own: Certificates | None = None
        self._published: tuple[CertificateRecord, datetime] | None = (
            None  # and since when the Secrets have had it
        )

    async def keep(self, wanted: Security, now: datetime | None = None) -> None:
        """Before any pod is made or called. The calling task then calls as this resource's operator."""
        now = now or datetime.now(UTC)
        tls.use_in_task(lambda: self._own)
        before = self._keyring or await self._load() or self._afresh(wanted, now)
        since = await self._adopt(before, now)
        keyring = await self._advanced(before, wanted, now, overdue=now - since >= _PATIENCE)
        if keyring != before:
            await self._adopt(keyring, now)
        if not before.step and keyring.step:
            await self._children.record_event(
                Event("RotatingCertificates", "a new authority is being brought in")
            )
        elif before.step and not keyring.step:
            await self._children.record_event(
                Event("RotatedCertificates", "the old authority is not trusted")
            )

    async def _advanced(
        self, keyring: CertificateRecord, wanted: Security, now: datetime, *, overdue: bool
    ) -> CertificateRecord:
        age = now - keyring.shown.issued
        if age >= VALIDITY:  # no pod can be reached, so there is nothing to overlap with
            return self._afresh(wanted, now)
        if keyring.step:
            arrived = overdue or await _all_have(keyring, await self._children.pods())
            return keyring.following() if arrived else keyring
        if age >= timedelta(days=wanted.rotation_days) or wanted.rotation != keyring.shown.request:
            new = self._afresh(wanted, now).shown
            return CertificateRecord(shown=keyring.shown, also_trusted=new, step="Trusting")
        return keyring

    def _afresh(self, wanted: Security, now: datetime) -> CertificateRecord:
        roles = issue(f"{self._cluster.namespace}/{self._cluster.name}", now)
        source = roles.pop("source")
        return CertificateRecord(
            shown=CertificateSet(issued=now, request=wanted.rotation, roles=roles, source=source)
        )

    async def _load(self) -> CertificateRecord | None:
        body = await self._children.read("Secret", self._name)
        try:
            return (
                CertificateRecord.model_validate_json(base64.b64decode(body["data"][_KEY])) if body else None
            )
        except (KeyError, ValueError):
            raise LayerlineError(
                "StateUnreadable",
                f"this release cannot read the Secret {self._name}; go back to the release that wrote it, or "
                "delete it and the resource's pods",
            ) from None

    async def _adopt(self, keyring: CertificateRecord, now: datetime) -> datetime:
        """Returns since when the pods' Secrets have had it."""
        # The record first, so that no pod is given what a restarted operator would not know of.
        await self._write(self._name, {_KEY: keyring.model_dump_json()})
        self._keyring, self._own = keyring, keyring.of("operator")
        for role in _POD_ROLES:
            await self._write(self._cluster.tls_secret(role), keyring.of(role).files())
        if not self._published or self._published[0] != keyring:
            self._published = keyring, now
        return self._published[1]

    async def _write(self, name: str, files: dict[str, str]) -> None:
        data = {key: base64.b64encode(text.encode()).decode() for key, text in files.items()}
        await self._children.ensure(self._cluster.child("v1", "Secret", name) | {"data": data})


async def _all_have(keyring: CertificateRecord, pods: Sequence[Pod]) -> bool:
    """A pod that is on a node and does not answer yet may have been given the files of the step before."""
    mounting = [pod for pod in pods if pod.node and (pod.role != "source" or pod.source_tls)]
    asked = [(role, pod) for role in _POD_ROLES for pod in mounting if pod.role == role]
    held = await asyncio.gather(*(_held_by(pod) for _, pod in asked))
    return held == [keyring.of(role).fingerprint for role, _ in asked]


async def _held_by(pod: Pod) -> str | None:
    if not (address := pod.address(SHARD_PORT if pod.role == "shard" else CONTROL_PORT)):
        return None
    if pod.role == "source":
        status = await ask_source(pod)
        return status.certificates if status else None
    try:
        if pod.role == "shard":
            return (await describe_shard(address)).certificates
        async with CoordinatorClient(address) as client:
            return (await client.describe()).certificates
    except LayerlineError:
        return None
