"""Issues a resource's certificates into Secrets, and rotates them so that any two pods can always talk.

A rotation has three steps, and each waits until the pods have its files. The pods first trust the new
authority too, then present its certificates, and finally stop trusting the old authority.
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
_STEP_TIMEOUT = timedelta(minutes=15)


class CertificateSet(Record):
    """The certificates that one authority has signed."""

    issued: datetime
    request: int  # This is the value of `security.rotation` that the set was issued for.
    roles: dict[Role, Certificates]
    # This is kept out of `roles`, since an operator that is rolled back would refuse a role that it does not
    # know.
    source: Certificates | None = None

    def of(self, role: Role) -> Certificates:
        """Returns a role's certificates.

        An authority that signed none for sources cannot do so now, so a source presents a shard's until the
        next rotation.
        """
        return (self.source or self.roles["shard"]) if role == "source" else self.roles[role]


class CertificateRecord(Record):
    """The stored state of a rotation: which certificates the pods present, and which others they trust."""

    version: Literal[1] = 1
    shown: CertificateSet
    also_trusted: CertificateSet | None = None
    step: Literal["Trusting", "Showing", "Distrusting"] | None = None

    def of(self, role: Role) -> Certificates:
        """Returns the certificate that a role presents, with every authority that it must trust."""
        trusted = filter(None, (self.shown, self.also_trusted))
        authorities = "".join(certificate_set.of(role).authorities for certificate_set in trusted)
        return self.shown.of(role).model_copy(update={"authorities": authorities})

    def next_step(self) -> "CertificateRecord":
        """Returns the record for the step of the rotation after this one."""
        if self.step == "Trusting" and self.also_trusted:
            return CertificateRecord(shown=self.also_trusted, also_trusted=self.shown, step="Showing")
        return CertificateRecord(shown=self.shown, step="Distrusting" if self.step == "Showing" else None)


class CertificateRotator:
    """Keeps one resource's certificates issued, published in its Secrets, and rotated in time."""

    def __init__(self, cluster: ClusterRef, children: ChildClient) -> None:
        self._cluster = cluster
        self._children = children
        self._name = f"{cluster.name}-certificates"
        self._record: CertificateRecord | None = None
        self._operator_certificates: Certificates | None = None
        # This is the record that the pods' Secrets hold, and the time since which they have held it.
        self._published: tuple[CertificateRecord, datetime] | None = None

    async def reconcile(self, wanted: Security, now: datetime | None = None) -> None:
        """Publishes the certificates, and takes a rotation's next step if that is due.

        It must run before any pod is created or called. From then on, the calling task presents the
        certificate of this resource's operator.
        """
        now = now or datetime.now(UTC)
        tls.use_in_task(lambda: self._operator_certificates)
        before = self._record or await self._load() or self._issue(wanted, now)
        since = await self._publish(before, now)
        record = await self._advanced(before, wanted, now, overdue=now - since >= _STEP_TIMEOUT)
        if record != before:
            await self._publish(record, now)
        if not before.step and record.step:
            await self._children.record_event(
                Event("RotatingCertificates", "a new authority is being brought in")
            )
        elif before.step and not record.step:
            await self._children.record_event(
                Event("RotatedCertificates", "the old authority is not trusted")
            )

    async def _advanced(
        self, record: CertificateRecord, wanted: Security, now: datetime, *, overdue: bool
    ) -> CertificateRecord:
        """Returns the record that should now be published. With `overdue`, it waits for no pod."""
        age = now - record.shown.issued
        if age >= VALIDITY:  # No pod can be reached any more, so there is nothing to overlap with.
            return self._issue(wanted, now)
        if record.step:
            arrived = overdue or await _all_have(record, await self._children.pods())
            return record.next_step() if arrived else record
        if age >= timedelta(days=wanted.rotation_days) or wanted.rotation != record.shown.request:
            new = self._issue(wanted, now).shown
            return CertificateRecord(shown=record.shown, also_trusted=new, step="Trusting")
        return record

    def _issue(self, wanted: Security, now: datetime) -> CertificateRecord:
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

    async def _publish(self, record: CertificateRecord, now: datetime) -> datetime:
        """Writes the record and the pods' Secrets, and returns since when the Secrets have matched it."""
        # The record goes first, so that no pod gets what a restarted operator would not know of.
        await self._write(self._name, {_KEY: record.model_dump_json()})
        self._record, self._operator_certificates = record, record.of("operator")
        for role in _POD_ROLES:
            await self._write(self._cluster.tls_secret(role), record.of(role).files())
        if not self._published or self._published[0] != record:
            self._published = record, now
        return self._published[1]

    async def _write(self, name: str, files: dict[str, str]) -> None:
        data = {key: base64.b64encode(text.encode()).decode() for key, text in files.items()}
        await self._children.ensure(self._cluster.child("v1", "Secret", name) | {"data": data})


async def _all_have(record: CertificateRecord, pods: Sequence[Pod]) -> bool:
    """Returns whether every pod that is on a node has the files of this step.

    A pod that does not answer yet counts as lacking them, since it may have mounted those of the step before.
    """
    mounting = [pod for pod in pods if pod.node and (pod.role != "source" or pod.source_tls)]
    asked = [(role, pod) for role in _POD_ROLES for pod in mounting if pod.role == role]
    held = await asyncio.gather(*(_fingerprint_on(pod) for _, pod in asked))
    return held == [record.of(role).fingerprint for role, _ in asked]


async def _fingerprint_on(pod: Pod) -> str | None:
    """Returns the fingerprint of the certificates that the pod uses, or None if it does not answer."""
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
