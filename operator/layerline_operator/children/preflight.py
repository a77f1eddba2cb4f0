"""Chooses memory requests and checks that the model opens and fits, before a replica's pods are touched."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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
from layerline.spec.pod_resources import ShardResources, asks_for_gpu, shard_resources
from layerline.spec.shards import ShardGroup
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
from layerline_operator.manifests.pod_template import PodTemplate
from layerline_operator.manifests.table_storage import has_default_storage, room_for_tables, table_key
from layerline_operator.memo import memoize_last
from layerline_operator.policy.pod_forecast import (
    AdmittedGroup,
    ProbedPod,
    check_startable,
    forecast_pods,
    probed_pods,
)
from layerline_operator.policy.replica_goal import ReplicaGoal
from layerline_operator.state.records import StoredCluster, StoredReplica
from layerline_operator.state.replica_template import COORDINATOR, ReplicaTemplate

OpenModel = Callable[[ModelLocation], Awaitable[ModelProfile]]
KnownProfile = Callable[[ModelLocation], ModelProfile | None]  # It does not wait for a model to be read.


@dataclass(frozen=True)
class PreflightResult:
    """The pods that a replica is to create, and how far it may go towards its template."""

    templates: Mapping[str, PodTemplate]  # These are by group, and have the requests that have been chosen.
    requests: Mapping[str, int]  # These are the chosen bytes, by group.
    unsized: Sequence[str]  # These groups' pods must wait for a request to be chosen.
    intent: str  # This is the intent to give the control loop.
    cleared: bool = False  # Pods that work may be retired.
    opening: bool = False  # The coordinator is still reading the model.
    refusal: Problem | None = None  # This says why the template cannot work.
    # Until the model has been accepted, each group that asks for GPUs may have only so many pods.
    most_pods: Mapping[str, int] = field(default_factory=dict)

    def creatable(self, group: ShardGroup, missing: int) -> int:
        """Returns how many of a group's missing pods may be created now."""
        withheld = group.pods - self.most_pods.get(group.name, group.pods)
        return 0 if group.name in self.unsized else max(0, min(missing, missing - withheld))


@dataclass(frozen=True)
class _Inputs:
    """What one reconcile knows of a replica and its template."""

    goal: ReplicaGoal
    record: StoredReplica
    pods: Sequence[Pod]
    report: Report

    @property
    def replica_template(self) -> ReplicaTemplate:
        return self.goal.template

    @property
    def stored(self) -> StoredCluster:
        return self.goal.stored

    @property
    def model(self) -> ModelLocation | None:
        return self.goal.model_of(self.replica_template)

    @property
    def known(self) -> list[ProbedPod]:
        """The shard pods that have answered, each with the group that it was created from."""
        groups = {
            (group.name, fingerprint(replica_template.bodies[group.name])): group
            for replica_template in self.stored.blueprints.values()
            for group in replica_template.spec.shards
        }
        kills = self.record.oom_kills
        pods = [
            (pod, groups.get((pod.group, body_version(pod.version))), len(kills.get(pod.name, ())))
            for pod in self.pods
        ]
        return probed_pods(pods, self.report.shards)


class Preflight:
    """Judges one replica's template by the pods that the replica will end up with.

    It judges again whenever another pod answers, so a GPU's size counts as soon as it is known.
    """

    def __init__(
        self,
        index: int,
        cluster: ClusterRef,
        children: ChildClient,
        open_model: OpenModel,
        known_profile: KnownProfile,
    ) -> None:
        self._index = index
        self._cluster = cluster
        self._children = children
        self._open_model, self._known_profile = open_model, known_profile
        self._prepare = memoize_last(_prepare)
        self._admitted: dict[str, ShardResources] = {}  # The keys are pod templates' versions.
        self._last_check: tuple[object, Problem | None] = (None, None)

    def recorded(self, replica_template: ReplicaTemplate, record: StoredReplica) -> PreflightResult:
        """Returns the result for the requests on record, without choosing or checking anything."""
        return self._prepared(replica_template, record.memory_requests.get(replica_template.intent, {}))

    async def review(
        self, goal: ReplicaGoal, record: StoredReplica, pods: Sequence[Pod], report: Report
    ) -> PreflightResult:
        """Chooses the requests that are missing, and checks the fit. `pods` are the replica's shard pods.

        The caller must store the requests before it creates a pod with one.
        """
        inputs, replica_template = _Inputs(goal, record, pods, report), goal.template
        requests = dict(record.memory_requests.get(replica_template.intent, {}))
        cleared, opening, refusal = False, False, None
        most_pods = self._most_gpu_pods(inputs)
        try:
            if most_pods and await self._profile(inputs):
                most_pods = {}
            await self._resize_for_integrated_gpus(inputs, requests)
            if self._prepared(replica_template, requests).unsized:
                await self._choose_requests(
                    inputs, replica_template.shards(self._cluster, self._index), requests
                )
            prepared = self._prepared(replica_template, requests)
            cleared = not prepared.unsized and await self._check_fit(inputs, prepared)
        except TimeoutError:
            opening = True
        except LayerlineError as error:
            refusal = error.problem
        self._choose_room_for_tables(inputs, requests)
        prepared = self._prepared(replica_template, requests)
        return replace(prepared, cleared=cleared, opening=opening, refusal=refusal, most_pods=most_pods)

    def _most_gpu_pods(self, inputs: _Inputs) -> dict[str, int]:
        """Returns how many pods each group with GPUs may have until a coordinator accepts the model.

        There is no bound if one has done so before. Otherwise only the model that serves keeps its own pods.
        """
        decision, model, stable = inputs.record.decision, inputs.model, inputs.goal.stable
        accepted = {*inputs.goal.peers, *(one.revision for one in (decision.models if decision else ()))}
        if model and model.revision in accepted:
            return {}
        serving = {g.name: g.pods for g in stable.spec.shards} if stable and decision else {}
        return {
            name: serving[name] if stable and name in serving and stable.bodies[name] == body else 0
            for name, body in inputs.replica_template.bodies.items()
            if name != COORDINATOR and asks_for_gpu(body["spec"])
        }

    def _prepared(self, replica_template: ReplicaTemplate, requests: Mapping[str, int]) -> PreflightResult:
        return self._prepare(replica_template, self._cluster, self._index, dict(requests))

    async def _resize_for_integrated_gpus(self, inputs: _Inputs, requests: dict[str, int]) -> None:
        """Chooses a group's request again if it was for discrete GPUs, and a pod has integrated ones."""
        replica_template = inputs.replica_template
        found = [group.name for group in replica_template.spec.shards if _has_integrated_gpu(group, inputs)]
        if not (
            outdated := [name for name in found if name in requests and _integrated_key(name) not in requests]
        ):
            return
        chosen = {key: size for key, size in requests.items() if key not in outdated}
        await self._choose_requests(inputs, replica_template.shards(self._cluster, self._index), chosen)
        requests.update(chosen)

    async def _choose_requests(
        self, inputs: _Inputs, bare: Mapping[str, PodTemplate], requests: dict[str, int]
    ) -> None:
        """Adds to `requests` those that can be chosen by now. `bare` are the templates without any."""
        spec = inputs.replica_template.spec
        unsized = [g for g in spec.shards if g.name not in requests and lacks_request(bare[g.name])]
        for group in unsized:
            if group.gpus and not (group.cpu_offload or _has_integrated_gpu(group, inputs)):
                needed = HOST_BYTES_PER_GPU * sum(group.gpus.values())
                requests[group.name] = await self._admissible(needed, bare[group.name], inputs)
        if all(group.name in requests for group in unsized) or not (profile := await self._profile(inputs)):
            return
        groups = await self._admitted_groups(inputs, with_requests(bare, requests))
        pods, _ = forecast_pods(groups, inputs.known, profile.ranks)
        unknown = any(pod.memory and gpu.capacity >= UNKNOWN_CAPACITY for pod in pods for gpu in pod.gpus)
        if unknown and {pod.version for pod in inputs.pods} <= {group.template.version for group in groups}:
            return  # No pod has to make way for those with GPUs, so they will soon report their sizes.
        profile = profile.under(inputs.goal.spec.engine_options())
        needs = await in_thread(
            partial(choose_requests, profile, pods, inputs.goal.limits, spec.limits.max_input_tokens)
        )
        stable = inputs.goal.stable
        present = inputs.record.memory_requests.get(stable.intent, {}) if stable else {}
        same_model = stable is not None and stable.model == inputs.replica_template.model
        for name, needed in needs.items():
            request = stable_request(needed, present.get(name), same_model=same_model)
            requests[name] = await self._admissible(request, bare[name], inputs)
        requests |= {_integrated_key(pod.group): 1 for pod in pods if pod.integrated and pod.group in needs}

    def _choose_room_for_tables(self, inputs: _Inputs, requests: dict[str, int]) -> None:
        """Sets it in `requests`. Until the model has been read, that is the room which the pods have.

        A new model never takes room away, because the old one must go on serving while pods are replaced.
        """
        spec, stable = inputs.replica_template.spec, inputs.goal.stable
        present = inputs.record.memory_requests.get(stable.intent, {}) if stable else {}
        profile = self._known_profile(inputs.model) if inputs.model else None
        keeps = not (profile and stable and stable.model == inputs.replica_template.model)
        for group in filter(partial(has_default_storage, spec), spec.shards):
            key, needed = table_key(group.name), room_for_tables(group, profile) if profile else 0
            if room := max(needed, requests.get(key, present.get(key, 0) if keeps else 0)):
                requests[key] = room

    async def _check_fit(self, inputs: _Inputs, prepared: PreflightResult) -> bool:
        """Returns True if the model fits, and False while it is not known. It raises if it would not fit."""
        replica_template, decision, plan = inputs.replica_template, inputs.record.decision, inputs.report.plan
        intent, templates = prepared.intent, prepared.templates
        # A rollback is never blocked, and a spec that has been planned with already needs no forecast.
        if inputs.stored.stable in (None, replica_template.id) or (decision and decision.intent == intent):
            return True
        staying = {pod.name for pod in inputs.pods if not pod.leaving}
        answered = {name for name in inputs.report.shards if pod_of(name) in staying}
        key = (inputs.stored.rollout.number, replica_template.id, answered)
        if self._last_check[0] != key:
            if not (profile := await self._profile(inputs)):
                return False
            groups, known = await self._admitted_groups(inputs, templates), inputs.known
            pods, successors = forecast_pods(groups, known, profile.ranks)
            pipeline = [
                _successor_of(rank.name, successors) for rank in shards_in(plan.stages if plan else ())
            ]
            try:
                check_startable(groups, known)
                limits = replica_template.spec.planner_limits()
                await in_thread(partial(check_fit, profile, devices_of(pods), limits, pipeline))
                self._last_check = key, None
            except LayerlineError as error:
                self._last_check = key, _with_hint(error.problem, groups)
        if problem := self._last_check[1]:
            raise LayerlineError(problem.reason, problem.message)
        return True

    async def _profile(self, inputs: _Inputs) -> ModelProfile | None:
        """Returns the model's profile, or None if it cannot be opened, which the control loop will report."""
        try:
            return await self._open_model(model) if (model := inputs.model) else None
        except LayerlineError:
            return None

    async def _admitted_groups(
        self, inputs: _Inputs, templates: Mapping[str, PodTemplate]
    ) -> list[AdmittedGroup]:
        """Returns each group with the resources that a dry run shows the API server to give its pods."""
        groups, versions = [], {template.version for template in templates.values()}
        self._admitted = {version: found for version, found in self._admitted.items() if version in versions}
        for group in inputs.replica_template.spec.shards:
            template = templates[group.name]
            if template.version not in self._admitted:
                admitted = await self._children.dry_run(template)
                self._admitted[template.version] = shard_resources((admitted or template.body)["spec"])
            resources = self._admitted[template.version]
            unsized = replace(resources, request=None)
            groups.append(AdmittedGroup(group, template, unsized if lacks_request(template) else resources))
        return groups

    async def _admissible(self, request: int, template: PodTemplate, inputs: _Inputs) -> int:
        """Keeps a request between the default and the limit that a LimitRange would give the pod."""
        bounds = shard_resources(template.body["spec"])
        if admitted := await self._children.dry_run(template):
            bounds = shard_resources(admitted["spec"])
        elif bounds.limit is None:
            # A full quota refuses the dry run too, but today's pods show the namespace's default limit.
            defaulted = [k.pod for k in inputs.known if k.made_from and not k.made_from.shard_resources.limit]
            bounds = ShardResources(limit=next((pod.resources.limit for pod in defaulted), None))
        request = max(request, bounds.request or 0)
        return min(request, bounds.limit or request)


def _has_integrated_gpu(group: ShardGroup, inputs: _Inputs) -> bool:
    """Whether one of the group's pods has found a GPU that takes its memory from the pod's."""
    return any(gpu.integrated for one in inputs.known if one.pod.group == group.name for gpu in one.gpus)


def _integrated_key(group: str) -> str:
    """Returns the key among the requests which says that a group's was chosen for integrated GPUs."""
    return f"{group}/integrated"


def _prepare(
    replica_template: ReplicaTemplate, cluster: ClusterRef, replica: int, requests: Mapping[str, int]
) -> PreflightResult:
    templates = with_requests(replica_template.shards(cluster, replica), requests)
    unsized = [group for group, template in templates.items() if lacks_request(template)]
    return PreflightResult(templates, requests, unsized, _intent(replica_template, templates))


def _intent(replica_template: ReplicaTemplate, templates: Mapping[str, PodTemplate]) -> str:
    """Returns the template's intent, changed if its pods have less room than an earlier release's had.

    The control loop chooses the context only for a new intent, and would otherwise wait for the old context
    to fit.
    """
    tighter = {}
    for group in replica_template.spec.shards:
        if plans_within_request(template := templates[group.name]):
            own = shard_resources(template.body["spec"])
            if own.request != own.limit or group.cpu_offload:
                tighter[group.name] = own.request
    return fingerprint([replica_template.intent, tighter]) if tighter else replica_template.intent


def _with_hint(problem: Problem, groups: Sequence[AdmittedGroup]) -> Problem:
    """Points out, if the model does not fit, that some groups' requests are below their limits."""
    below = [g.spec.name for g in groups if g.resources.request != g.resources.limit and not g.spec.gpus]
    if problem.reason != "ModelDoesNotFit" or not below:
        return problem
    hint = f"The pods of {', '.join(below)} plan within their memory request, whatever their limit"
    return Problem(reason=problem.reason, message=f"{problem.message}. {hint}")


def _successor_of(shard: str, successors: Mapping[str, str]) -> str:
    """Returns the name that a shard will have once its pod has been replaced."""
    pod = pod_of(shard)
    return successors.get(pod, pod) + shard.removeprefix(pod)
