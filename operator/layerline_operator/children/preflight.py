"""Settles, before a replica's pods are touched, what its new pods request and whether the model fits."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from layerline.control.planning_thread import in_thread
from layerline.control.report import Report
from layerline.errors import LayerlineError, Problem
from layerline.models.profile import ModelProfile
from layerline.planner.candidate import UNKNOWN_CAPACITY
from layerline.planner.fit_check import check_fit, devices_of
from layerline.planner.memory_requests import HOST_BYTES_PER_GPU, choose_requests
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import pod_of, shards_in
from layerline.spec.pod_resources import ShardResources, shard_resources
from layerline_operator.children.client import ChildClient
from layerline_operator.kube.cluster_ref import ClusterRef, fingerprint
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.memory_requests import (
    body_version,
    lacks_request,
    plans_within_request,
    stable_request,
    with_requests,
)
from layerline_operator.manifests.pod_templates import PodTemplate
from layerline_operator.memo import memoize_last
from layerline_operator.policy.pod_forecast import (
    AdmittedGroup,
    ProbedPod,
    check_startable,
    forecast_pods,
    probed_pods,
)
from layerline_operator.state.records import StoredCluster, StoredReplica
from layerline_operator.state.replica_template import ReplicaTemplate

OpenModel = Callable[[ModelLocation], Awaitable[ModelProfile]]


@dataclass(frozen=True)
class PreflightResult:
    """How far a replica may go towards its blueprint."""

    templates: Mapping[str, PodTemplate]  # by group, with the requests that have been chosen
    requests: Mapping[str, int]
    unsized: Sequence[str]  # the groups whose pods must wait for a request
    intent: str  # for the control loop
    cleared: bool = False  # pods that work may be retired
    opening: bool = False  # the coordinator is still reading the model
    refusal: Problem | None = None


@dataclass(frozen=True)
class _Question:
    """What one pass knows of a replica and its blueprint."""

    blueprint: ReplicaTemplate
    stored: StoredCluster
    record: StoredReplica
    pods: Sequence[Pod]
    report: Report

    @property
    def stable(self) -> ReplicaTemplate | None:
        return self.stored.blueprints.get(self.stored.stable or "")

    @property
    def known(self) -> list[ProbedPod]:
        groups = {
            (group.name, fingerprint(blueprint.bodies[group.name])): group
            for blueprint in self.stored.blueprints.values()
            for group in blueprint.spec.shards
        }
        kills = self.record.oom_kills
        pods = [
            (pod, groups.get((pod.group, body_version(pod.version))), len(kills.get(pod.name, ())))
            for pod in self.pods
        ]
        return probed_pods(pods, self.report.shards)


class Preflight:
    """Judges one replica's blueprint by the pods that it will end with.

    It judges again whenever another pod answers, so a GPU's size counts as soon as it is known.
    """

    def __init__(self, index: int, cluster: ClusterRef, children: ChildClient, open_model: OpenModel) -> None:
        self._index = index
        self._cluster = cluster
        self._children = children
        self._open_model = open_model
        self._prepare = memoize_last(_prepare)
        self._admitted: dict[str, ShardResources] = {}  # by the template's version
        self._verdict: tuple[object, Problem | None] = (None, None)

    def recorded(self, blueprint: ReplicaTemplate, record: StoredReplica) -> PreflightResult:
        """With the requests on record, and nothing chosen or judged."""
        return self._prepared(blueprint, record.memory_requests.get(blueprint.intent, {}))

    async def review(
        self,
        blueprint: ReplicaTemplate,
        stored: StoredCluster,
        record: StoredReplica,
        pods: Sequence[Pod],
        report: Report,
    ) -> PreflightResult:
        """`pods` are the shards'. The caller stores the requests before it creates a pod with one."""
        question = _Question(blueprint, stored, record, pods, report)
        requests = dict(record.memory_requests.get(blueprint.intent, {}))
        cleared, opening, refusal = False, False, None
        try:
            if self._prepared(blueprint, requests).unsized:
                await self._choose(question, blueprint.shards(self._cluster, self._index), requests)
            prepared = self._prepared(blueprint, requests)
            cleared = not prepared.unsized and await self._judge(question, prepared)
        except TimeoutError:
            opening = True
        except LayerlineError as error:
            refusal = error.problem
        return replace(self._prepared(blueprint, requests), cleared=cleared, opening=opening, refusal=refusal)

    def _prepared(self, blueprint: ReplicaTemplate, requests: Mapping[str, int]) -> PreflightResult:
        return self._prepare(blueprint, self._cluster, self._index, dict(requests))

    async def _choose(
        self, question: _Question, bare: Mapping[str, PodTemplate], requests: dict[str, int]
    ) -> None:
        """Adds to `requests` those that can be chosen by now."""
        spec = question.blueprint.spec
        unsized = [g for g in spec.shards if g.name not in requests and lacks_request(bare[g.name])]
        for group in unsized:
            if group.gpus and not group.cpu_offload:
                needed = HOST_BYTES_PER_GPU * sum(group.gpus.values())
                requests[group.name] = await self._admissible(needed, bare[group.name], question)
        if all(group.name in requests for group in unsized) or not (profile := await self._profile(question)):
            return
        groups = await self._wanted(question, with_requests(bare, requests))
        pods, _ = forecast_pods(groups, question.known, profile.ranks)
        unknown = any(pod.memory and gpu.capacity >= UNKNOWN_CAPACITY for pod in pods for gpu in pod.gpus)
        if unknown and {pod.version for pod in question.pods} <= {group.template.version for group in groups}:
            return  # no pod has to make way for those with GPUs, so they will soon say what they hold
        needs = await in_thread(
            partial(choose_requests, profile, pods, spec.planner_limits(), spec.limits.max_input_tokens)
        )
        stable = question.stable
        present = question.record.memory_requests.get(stable.intent, {}) if stable else {}
        same_model = stable is not None and stable.model == question.blueprint.model
        for name, needed in needs.items():
            request = stable_request(needed, present.get(name), same_model=same_model)
            requests[name] = await self._admissible(request, bare[name], question)

    async def _judge(self, question: _Question, prepared: PreflightResult) -> bool:
        """Returns False while the model is not known. Raises if it would not fit."""
        blueprint, decision, plan = question.blueprint, question.record.decision, question.report.plan
        intent, templates = prepared.intent, prepared.templates
        # The way back is never barred, and a spec that has been planned with already needs no forecast.
        if question.stored.stable in (None, blueprint.id) or (decision and decision.intent == intent):
            return True
        staying = {pod.name for pod in question.pods if not pod.leaving}
        heard = {name for name in question.report.shards if pod_of(name) in staying}
        key = (question.stored.rollout.number, blueprint.id, heard)
        if self._verdict[0] != key:
            if not (profile := await self._profile(question)):
                return False
            groups, known = await self._wanted(question, templates), question.known
            pods, successors = forecast_pods(groups, known, profile.ranks)
            ring = [_renamed(rank.name, successors) for rank in shards_in(plan.stages if plan else ())]
            try:
                check_startable(groups, known)
                limits = blueprint.spec.planner_limits()
                await in_thread(partial(check_fit, profile, devices_of(pods), limits, ring))
                self._verdict = key, None
            except LayerlineError as error:
                self._verdict = key, _explained(error.problem, groups)
        if problem := self._verdict[1]:
            raise LayerlineError(problem.reason, problem.message)
        return True

    async def _profile(self, question: _Question) -> ModelProfile | None:
        """None if the model cannot be opened, which the control loop will find too, and report."""
        if not (pin := question.stored.pins.get(question.blueprint.model)):
            return None
        try:
            return await self._open_model(question.blueprint.served(pin.location))
        except LayerlineError:
            return None

    async def _wanted(self, question: _Question, templates: Mapping[str, PodTemplate]) -> list[AdmittedGroup]:
        groups, versions = [], {template.version for template in templates.values()}
        self._admitted = {version: found for version, found in self._admitted.items() if version in versions}
        for group in question.blueprint.spec.shards:
            template = templates[group.name]
            if template.version not in self._admitted:
                admitted = await self._children.dry_run(template)
                self._admitted[template.version] = shard_resources((admitted or template.body)["spec"])
            resources = self._admitted[template.version]
            unsized = replace(resources, request=None)
            groups.append(AdmittedGroup(group, template, unsized if lacks_request(template) else resources))
        return groups

    async def _admissible(self, request: int, template: PodTemplate, question: _Question) -> int:
        """Keeps a request between the default and the limit that a LimitRange would give the pod."""
        bounds = shard_resources(template.body["spec"])
        if admitted := await self._children.dry_run(template):
            bounds = shard_resources(admitted["spec"])
        elif bounds.limit is None:
            # A full quota refuses the rehearsal too, but today's pods show the namespace's default limit.
            defaulted = [
                k.pod for k in question.known if k.made_from and not k.made_from.shard_resources.limit
            ]
            bounds = ShardResources(limit=next((pod.resources.limit for pod in defaulted), None))
        request = max(request, bounds.request or 0)
        return min(request, bounds.limit or request)


def _prepare(
    blueprint: ReplicaTemplate, cluster: ClusterRef, replica: int, requests: Mapping[str, int]
) -> PreflightResult:
    templates = with_requests(blueprint.shards(cluster, replica), requests)
    unsized = [group for group, template in templates.items() if lacks_request(template)]
    return PreflightResult(templates, requests, unsized, _intent(blueprint, templates))


def _intent(blueprint: ReplicaTemplate, templates: Mapping[str, PodTemplate]) -> str:
    """Tells the loop of pods that have less room than an earlier release's pods of the same spec had.

    It chooses the context only for a new intent, and would otherwise wait for the old one to fit.
    """
    tighter = {}
    for group in blueprint.spec.shards:
        if plans_within_request(template := templates[group.name]):
            own = shard_resources(template.body["spec"])
            if own.request != own.limit or group.cpu_offload:
                tighter[group.name] = own.request
    return fingerprint([blueprint.intent, tighter]) if tighter else blueprint.intent


def _explained(problem: Problem, groups: Sequence[AdmittedGroup]) -> Problem:
    below = [g.spec.name for g in groups if g.resources.request != g.resources.limit and not g.spec.gpus]
    if problem.reason != "ModelDoesNotFit" or not below:
        return problem
    hint = f"The pods of {', '.join(below)} plan within their memory request, whatever their limit"
    return Problem(reason=problem.reason, message=f"{problem.message}. {hint}")


def _renamed(shard: str, successors: Mapping[str, str]) -> str:
    pod = pod_of(shard)
    return successors.get(pod, pod) + shard.removeprefix(pod)
