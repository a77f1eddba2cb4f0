"""Runs a source pod for each model in use, and asks the pods what they have resolved."""

import asyncio
import time
from collections.abc import Mapping, Sequence

import aiohttp
from pydantic import ValidationError

from layerline.control.rollout_deadline import ProgressTimer
from layerline.errors import Problem
from layerline.protocol.progress import Progress
from layerline.rpc import tls
from layerline.rpc.ports import SOURCE_PORT
from layerline.sources.status import PLAINTEXT_HEADER, STATUS_PATH, SourceStatus
from layerline.spec.model import Model
from layerline_operator.children.client import ChildClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.source_pod import source_template
from layerline_operator.memo import memoize_last
from layerline_operator.policy.lost_pods import LostPodDetector
from layerline_operator.policy.model_pins import differs_from_pin
from layerline_operator.policy.source_readiness import SOURCE_WORKING, source_problem
from layerline_operator.state.records import ModelPin

_TIMEOUT = aiohttp.ClientTimeout(total=3.0)


class SourcePods:
    """One resource's source pods, which all its replicas share."""

    def __init__(
        self, cluster: ClusterRef, children: ChildClient, config: OperatorConfig, lost_pods: LostPodDetector
    ) -> None:
        self._cluster = cluster
        self._children = children
        self._config = config
        self._lost_pods = lost_pods
        self._template = memoize_last(source_template)
        self._pods: Sequence[Pod] = ()
        self._timed_rollout, self._timer = 0, ProgressTimer()
        self._plaintext = False
        # These are the names of the pods that last said they refuse plain HTTP.
        self._tls_only: set[str] = set()
        self.in_plaintext = False  # This says whether any pod may answer a caller that has no certificate.
        self.statuses: dict[Pod, SourceStatus] = {}  # This holds only the pods that answered.

    async def observe(self, pods: Sequence[Pod], *, plaintext: bool = False) -> None:
        """Asks each pod for its status, and tells it in the same request whether to accept plain HTTP."""
        addressed = [pod for pod in pods if pod.ip and not pod.leaving]
        headers = {PLAINTEXT_HEADER: "yes" if plaintext else "no"}
        statuses = await asyncio.gather(*(ask_source(pod, headers) for pod in addressed))
        self._pods, self._plaintext = pods, plaintext
        self.statuses = {pod: status for pod, status in zip(addressed, statuses, strict=True) if status}
        # A pod that is silent may have been told to accept plain HTTP all the same.
        known = set() if plaintext else self._tls_only & {pod.name for pod in pods}
        self._tls_only = known | {pod.name for pod, status in self.statuses.items() if not status.plaintext}
        listening = {pod.name for pod in pods if pod.started or pod in self.statuses or not pod.source_tls}
        self.in_plaintext = plaintext or not listening <= self._tls_only

    async def ensure_pods(
        self, models: Mapping[str, Model], pins: Mapping[str, ModelPin], *, update: bool
    ) -> Problem | None:
        """Keeps one pod for each of `models`, and retires the others.

        With `update`, the pods of an earlier release are replaced. It returns any refusal by the API server.
        """
        kept, refusal = [], None
        for key, model in models.items():
            pinned, digest = (
                (pin.location.content, pin.stated_digest) if (pin := pins.get(key)) else (None, "")
            )
            template = self._template(self._cluster, model, pinned, self._config, digest)
            acceptable = (
                pod for pod in self._pods if self._is_acceptable(pod, template.version, pins, update=update)
            )
            if pod := next(acceptable, None):
                kept.append(pod)
            else:
                avoided = self._lost_pods.suspect_nodes(time.monotonic())
                refusal = await self._children.create(template, avoided) or refusal
        await self._children.retire_all([pod for pod in self._pods if pod not in kept])
        # What a retired pod says is not about the spec.
        self._pods = kept
        self.statuses = {pod: status for pod, status in self.statuses.items() if pod in kept}
        return refusal

    def problem(self, identity: str, pins: Mapping[str, ModelPin]) -> Problem | None:
        """Returns why the model with this identity cannot be fetched, or None if it can."""
        return source_problem(identity, self._pods, self.statuses, pins)

    def progress(self, identity: str) -> Progress | None:
        """Returns how far the source of the model with this identity is, or None if it does not answer."""
        return next((status.progress for pod, status in self.statuses.items() if pod.group == identity), None)

    def overdue(self, identity: str, rollout: int, seconds: int) -> Problem | None:
        """Returns a failure if the source of a model that is not pinned yet has stalled for `seconds`.

        The time starts again with each rollout. A source that says what is wrong has no deadline.
        """
        if self._timed_rollout != rollout:
            self._timed_rollout, self._timer = rollout, ProgressTimer()
        problem = self.problem(identity, {})
        if problem is None or problem.reason not in SOURCE_WORKING:
            self._timer = ProgressTimer()
            return None
        done = [status.progress.done for pod, status in self.statuses.items() if pod.group == identity]
        return self._timer.overdue((problem.reason, *done), problem.message, seconds, time.monotonic())

    def _is_acceptable(self, pod: Pod, version: str, pins: Mapping[str, ModelPin], *, update: bool) -> bool:
        """Returns whether an existing pod can stand in for the template with this version."""
        if pod.leaving or (
            pod in self.statuses and differs_from_pin(pod, self.statuses[pod], pins) and not pod.pinned
        ):
            return False
        if not (pod.source_tls or self._plaintext):
            return False
        same_settings = pod.version.partition("-")[0] == version.partition("-")[0]
        return pod.version == version or (same_settings and not update and not pod.problem)


async def ask_source(pod: Pod, headers: Mapping[str, str] | None = None) -> SourceStatus | None:
    """Returns a source's status, or None if it does not answer.

    Only a pod that was created without certificates is asked in plain HTTP.
    """
    own = tls.source()()
    url = f"{'https' if pod.source_tls else 'http'}://{pod.address(SOURCE_PORT)}{STATUS_PATH}"
    context = tls.context_for(own, server=False) if own else True
    try:
        async with aiohttp.request(
            "GET", url, headers=headers, ssl=context, allow_redirects=False, timeout=_TIMEOUT
        ) as response:
            return SourceStatus.model_validate_json(await response.read())
    except (aiohttp.ClientError, TimeoutError, ValidationError):
        return None
