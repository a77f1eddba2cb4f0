"""Reads and writes one resource's child objects and Events, and writes only what has changed."""

import contextlib
import logging
import random
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

from layerline.control.report import Event
from layerline.errors import LayerlineError, Problem
from layerline.spec.cluster import GROUP
from layerline_operator.children.shard_claims import ShardClaims
from layerline_operator.kube.client import FIELD_MANAGER, ApiDown, ApiRefusal, Document, KubeClient
from layerline_operator.kube.cluster_ref import ClusterRef, fingerprint
from layerline_operator.kube.list_freshness import ListFreshness
from layerline_operator.kube.pods import WRITE_OFF_SECONDS, Pod, read_pod
from layerline_operator.manifests.overlay import overlay
from layerline_operator.manifests.pod_template import PodTemplate
from layerline_operator.policy.lost_pods import LostPodDetector

log = logging.getLogger(__name__)
_APPLIED_ANNOTATION = f"{GROUP}/applied"
_ABSENT = (None, 0.0)
_SUFFIX_LETTERS = "bcdfghjklmnpqrstvwxz2456789"
_RECHECK_SECONDS = 30.0
_MAX_BACKOFF_SECONDS = 30.0
_BACKOFF_RESET_SECONDS = 120.0


@dataclass(frozen=True)
class _Backoff:
    """Delays the next attempt to create a pod, after like pods were refused or have failed."""

    problem: Problem
    version: str
    num_failures: int
    time: float

    @property
    def retry_at(self) -> float:
        return self.time + min(2.0 ** min(self.num_failures - 1, 10) - 1, _MAX_BACKOFF_SECONDS)


class ChildClient:
    """The operator's access to one resource's children, with a cache that keeps it quiet at rest.

    Any call may raise `ApiDown` or `ApiRefusal`. `interval_factor` returns the factor by which the time
    between re-reads is lengthened.
    """

    def __init__(
        self, kube: KubeClient, cluster: ClusterRef, interval_factor: Callable[[], float] = lambda: 1.0
    ) -> None:
        self._kube = kube
        self._interval_factor = interval_factor
        self._cluster = cluster
        # This holds each child as it was last ensured, and when, by kind and name.
        self._checked: dict[tuple[str, str], tuple[Document | None, float]] = {}
        self._backoffs: dict[tuple[int, str, str], _Backoff] = {}
        self.claims = ShardClaims(kube, cluster)
        self.freshness = ListFreshness()
        self._pods: list[Pod] = []
        self._listed_at: float | None = None

    def invalidate_pods(self) -> None:
        """Makes the next call of `pods` list them again."""
        self._listed_at = None

    async def pods(self) -> list[Pod]:
        """Returns the resource's pods, oldest first, less those that are written off.

        After any change they are listed from the API server, since a watch's cache may lack a pod that was
        just created.
        """
        if self._listed_at is None or self._is_due(self._listed_at):
            self._listed_at = time.monotonic()
            try:
                bodies = await self._list_pods()
            except BaseException:
                self.invalidate_pods()
                raise
            pods = [read_pod(body) for body in bodies if self._cluster.owns(body)]
            self._pods = sorted(pods, key=lambda pod: (pod.created, pod.name))
        return [pod for pod in self._pods if not pod.written_off]

    async def create(self, template: PodTemplate, avoid_nodes: Collection[str] = ()) -> Problem | None:
        """Creates a pod. If the API server refuses it, this returns why, and backs further attempts off."""
        backoff = self._backoffs.get(_backoff_key(template))
        if backoff and backoff.version == template.version and time.monotonic() < backoff.retry_at:
            return backoff.problem
        pod = template.pod("".join(random.choices(_SUFFIX_LETTERS, k=5)), avoid_nodes)
        num_unknown_writes, created = self.freshness.num_unknown_writes, {}
        try:
            created = await self.claims.create_pod(pod, avoid_nodes)
        except ApiRefusal as refusal:
            why = str(refusal).replace(pod["metadata"]["name"], f"{template.prefix}-*")
            problem = Problem(reason="PodRefused", message=f"the API server refused a pod: {why}")
            self._back_off(template, problem)
            return problem
        finally:
            self.freshness.created(_version(created), num_unknown_writes)
            self.invalidate_pods()
        return None

    async def dry_run(self, template: PodTemplate) -> Document | None:
        """Returns the pod as the API server would admit it, or None if it would be refused."""
        try:
            return await self._kube.dry_run(template.pod("rehearsal"))
        except ApiRefusal:
            return None

    async def retire(self, pod: Pod) -> None:
        """Deletes a pod gracefully, so that it serves on until its work has moved."""
        # A pod that is still starting has no work, and its container's first process would ignore the signal.
        await self._delete(pod, None if pod.started else WRITE_OFF_SECONDS)

    async def retire_all(self, pods: Sequence[Pod]) -> None:
        """Retires those of the pods that are not terminating already."""
        for pod in pods:
            if not pod.leaving:
                await self.retire(pod)

    async def write_off(self, pod: Pod) -> None:
        """Deletes a pod without grace. From then on `pods` leaves it out, even if its node never confirms."""
        if pod.ended and pod.problem and not pod.leaving:
            # A kubelet that refuses one pod refuses its replacement as fast as it can be made.
            self._back_off(pod, pod.problem)
        await self._delete(pod, WRITE_OFF_SECONDS)

    async def delete_dead_pods(self, pods: Sequence[Pod], lost_pods: LostPodDetector) -> list[Pod]:
        """Deletes the pods that will never run, and returns the rest."""
        rest = []
        for pod in pods:
            if pod.ended:
                await self.write_off(pod)
                if pod.problem and not pod.leaving:
                    await self.record_event(Event("Replacing", pod.problem.message, warning=True))
            elif pod.avoids_nodes and pod.unschedulable:
                lost_pods.drop_suspicions()  # A suspect node is better than none.
                await self.write_off(pod)
            else:
                rest.append(pod)
        return rest

    async def ensure(self, body: Document) -> None:
        """Creates or updates a child that has a fixed name, unless it matches `body` already.

        It raises `LayerlineError` if the API server refuses, or if somebody else's object has that name.
        """
        kind, name = body["kind"], body["metadata"]["name"]
        known, checked_at = self._checked.get((kind, name), _ABSENT)
        if known == body and not self._is_due(checked_at):
            return
        # The annotation changes when a field is to be removed, which a comparison of the wanted fields would
        # miss.
        marked = overlay(body, {"metadata": {"annotations": {_APPLIED_ANNOTATION: fingerprint(body)}}})
        self._checked.pop((kind, name), None)
        try:
            if not _contains(await self.read(kind, name), marked):
                await self._kube.apply(marked)
        except ApiRefusal as refusal:
            raise LayerlineError("ApiRefused", f"the API server refused a {kind}: {refusal}") from None
        self._checked[kind, name] = (body, time.monotonic())

    async def read(self, kind: str, name: str) -> Document | None:
        """Returns the child, or None. It raises `LayerlineError` if somebody else's object has that name."""
        body = await self._kube.get(kind, self._cluster.namespace, name)
        if body and not self._cluster.owns(body):
            raise LayerlineError(
                "NameTaken",
                f"a {kind} named {name} exists and is not this resource's; remove it or rename this",
            )
        return body

    async def remove(self, kind: str, name: str) -> None:
        self._checked.pop((kind, name), None)
        if await self.read(kind, name):
            await self._kube.delete(kind, self._cluster.namespace, name)

    async def ensure_absent(self, kind: str, name: str) -> None:
        """Deletes the child if it exists. It looks only once, and spares a user's own object of that name."""
        if self._checked.get((kind, name)) != _ABSENT:
            body = await self._kube.get(kind, self._cluster.namespace, name)
            if body and self._cluster.owns(body):
                await self._kube.delete(kind, self._cluster.namespace, name)
            self._checked[kind, name] = _ABSENT

    async def record_event(self, event: Event) -> None:
        """Logs an Event and tries to record it on the resource. It never fails."""
        cluster, now = self._cluster, datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        log.info("%s/%s: %s: %s", cluster.namespace, cluster.name, event.reason, event.message)
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"namespace": cluster.namespace, "name": f"{cluster.name}.{time.time_ns():x}"},
            "involvedObject": cluster.reference | {"namespace": cluster.namespace},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": FIELD_MANAGER},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        with contextlib.suppress(ApiDown, ApiRefusal):  # The log has the Event in any case.
            await self._kube.create(body)

    async def _delete(self, pod: Pod, grace_seconds: int | None) -> None:
        try:
            await self._kube.delete("Pod", self._cluster.namespace, pod.name, grace_seconds)
        finally:
            self.freshness.note_unknown_write()
            self.invalidate_pods()

    async def _list_pods(self) -> list[Document]:
        """Lists the pods from the API server's cache if that is fresh enough, and otherwise consistently."""
        select = partial(self._kube.select, "Pod", self._cluster.namespace, self._cluster.selector)
        if min_version := self.freshness.min_version:
            try:
                bodies = await select(min_version)
            except ApiRefusal:  # The API server's cache is behind.
                self.freshness.note_unknown_write()
            else:
                for body in bodies:  # Otherwise another API server's cache could later show older pods.
                    self.freshness.note_version(_version(body))
                return bodies
        return await select()

    def _is_due(self, checked_at: float) -> bool:
        return time.monotonic() - checked_at >= _RECHECK_SECONDS * self._interval_factor()

    def _back_off(self, pod: Pod | PodTemplate, problem: Problem) -> None:
        last, version, now = self._backoffs.get(_backoff_key(pod)), pod.version, time.monotonic()
        earlier = (
            last.num_failures
            if last and last.version == version and now - last.time < _BACKOFF_RESET_SECONDS
            else 0
        )
        self._backoffs[_backoff_key(pod)] = _Backoff(problem, version, earlier + 1, now)


def _version(body: Document) -> str:
    return str(body.get("metadata", {}).get("resourceVersion", ""))


def _backoff_key(pod: Pod | PodTemplate) -> tuple[int, str, str]:
    """Returns what the pods that share a back-off have in common."""
    return pod.replica, pod.role, pod.group


def _contains(found: Any, wanted: Any) -> bool:
    """Returns whether `found` has all of `wanted`. It may have more, such as defaults and others' labels."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(_contains(found.get(key), wanted[key]) for key in wanted)
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_contains, found, wanted))
    return bool(found == wanted)
