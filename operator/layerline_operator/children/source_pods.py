"""Keeps a source pod for each model in use, asks them how they are, and pins what they resolve."""

import asyncio
import time
from collections.abc import Mapping, Sequence

import aiohttp
from pydantic import ValidationError

from layerline.control.rollout_deadline import ProgressTimer
from layerline.errors import Problem
from layerline.rpc import tls
from layerline.rpc.ports import SOURCE_PORT
from layerline.sources.status import PLAINTEXT_HEADER, STATUS_PATH, SourceStatus
from layerline.spec.model import Model
from layerline_operator.children.client import ChildClient
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests import pod_templates
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.memo import memoize_last
from layerline_operator.policy.lost_pods import LostPodDetector
from layerline_operator.policy.model_pins import differs_from_pin
from layerline_operator.policy.source_readiness import SOURCE_WORKING, source_problem
from layerline_operator.state.records import ModelPin

_TIMEOUT = aiohttp.ClientTimeout(total=3.0)


class SourcePods:
    """They are shared by all the replicas."""

    def __init__(
        self, cluster: ClusterRef, children: ChildClient, config: OperatorConfig, lost_pods: LostPodDetector
    ) -> None:
        self._cluster = cluster
        self._children = children
        self._config = config
        self._lost_pods = lost_pods
        self._template = memoize_last(pod_templates.source_template)
        self._pods: Sequence[Pod] = ()
        self._deadline = (0, ProgressTimer())
        self._plaintext = False
        self._tls_only: set[str] = set()  # the names of those that last said so
        self.in_plaintext = False  # whether any may answer a caller that shows no certificate
        self.statuses: dict[Pod, SourceStatus] = {}  # of those that answered

    async def observe(self, pods: Sequence[Pod], *, plaintext: bool = False) -> None:
        """Asks each how it is, and thereby tells it whether some pod needs it to answer plain HTTP."""
        addressed = [pod for pod in pods if pod.ip and not pod.leaving]
        order = {PLAINTEXT_HEADER: "yes" if plaintext else "no"}
        statuses = await asyncio.gather(*(ask_source(pod, order) for pod in addressed))
        self._pods, self._plaintext = pods, plaintext
        self.statuses = {pod: status for pod, status in zip(addressed, statuses, strict=True) if status}
        # One that is silent may have taken the order all the same.
        known = set() if plaintext else self._tls_only & {pod.name for pod in pods}
        self._tls_only = known | {pod.name for pod, status in self.statuses.items() if not status.plaintext}
        listening = {pod.name for pod in pods if pod.started or pod in self.statuses or not pod.source_tls}
        self.in_plaintext = plaintext or not listening <= self._tls_only

    async def ensure_pods(
        self, models: Mapping[str, Model], pins: Mapping[str, ModelPin], *, update: bool
    ) -> Problem | None:
        """With `update`, pods of an earlier release are replaced. Returns a refusal by the API server."""
        kept, refusal = [], None
        for key, model in models.items():
            pinned = pins[key].location.content if key in pins else None
            template = self._template(self._cluster, model, pinned, self._config)
            fit = (pod for pod in self._pods if self._will_do(pod, template.version, pins, update=update))
            if pod := next(fit, None):
                kept.append(pod)
            else:
                avoided = self._lost_pods.suspect_nodes(time.monotonic())
                refusal = await self._children.create(template, avoided) or refusal
        for pod in self._pods:
            if pod not in kept and not pod.leaving:
                await self._children.retire(pod)
        # What a pod on its way out says is not about the spec.
        self._pods = kept
        self.statuses = {pod: status for pod, status in self.statuses.items() if pod in kept}
        return refusal

    def problem(self, identity: str, pins: Mapping[str, ModelPin]) -> Problem | None:
        return source_problem(identity, self._pods, self.statuses, pins)

    def overdue(self, identity: str, rollout: int, seconds: int) -> Problem | None:
        """For a model that is not pinned yet. A source that says what is wrong has no deadline."""
        if self._deadline[0] != rollout:
            self._deadline = (rollout, ProgressTimer())
        problem = self.problem(identity, {})
        if problem is None or problem.reason not in SOURCE_WORKING:
            self._deadline = (rollout, ProgressTimer())
            return None
        done = [status.progress.done for pod, status in self.statuses.items() if pod.group == identity]
        return self._deadline[1].overdue((problem.reason, *done), problem.message, seconds, time.monotonic())

    def _will_do(self, pod: Pod, version: str, pins: Mapping[str, ModelPin], *, update: bool) -> bool:
        if pod.leaving or (
            pod in self.statuses and differs_from_pin(pod, self.statuses[pod], pins) and not pod.pinned
        ):
            return False
        if not (pod.source_tls or self._plaintext):
            return False
        same_settings = pod.version.partition("-")[0] == version.partition("-")[0]
        return pod.version == version or (same_settings and not update and not pod.problem)


async def ask_source(pod: Pod, headers: Mapping[str, str] | None = None) -> SourceStatus | None:
    """None if it does not answer. Only a pod that was made without certificates is asked in plain text."""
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
