"""Reconciles one replica: it creates missing pods, runs the control loop, and retires unwanted pods."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from layerline.control.decision import Decision
from layerline.control.desired_state import DesiredState, Member
from layerline.control.loop import ControlLoop
from layerline.control.planning_thread import in_thread
from layerline.control.report import Event, Report
from layerline.errors import Problem
from layerline.protocol.api_settings import ApiSettings
from layerline.protocol.directive import EngineOptions
from layerline.protocol.model_location import ModelLocation
from layerline.rpc.ports import SHARD_PORT
from layerline.spec.cluster import InferenceClusterSpec
from layerline.spec.security import Security
from layerline_operator.children.client import ChildClient
from layerline_operator.children.coordinator_pods import CoordinatorPods
from layerline_operator.children.image_prepull import ImagePrePuller
from layerline_operator.children.preflight import Preflight, PreflightResult
from layerline_operator.children.replica_drain import ReplicaDrain
from layerline_operator.children.state_store import StateStore
from layerline_operator.controller.rollout_monitor import RolloutMonitor
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.pod_template import PodTemplate
from layerline_operator.policy.lost_pods import LostPodDetector
from layerline_operator.policy.observations import ReplicaObservation
from layerline_operator.policy.pod_diff import DesiredGroup, PodDiff
from layerline_operator.policy.replica_goal import ReplicaGoal
from layerline_operator.policy.rollout import RolloutObservation
from layerline_operator.state.records import StoredReplica
from layerline_operator.state.replica_template import ReplicaTemplate

_REMEMBERED_OOM_KILLS = 8
_ROLLBACK_RETRY_SECONDS = 300.0


class ReplicaReconciler:
    """Brings one replica's pods and plan to its `ReplicaGoal`, a step at each reconcile.

    The control loop decides where the layers go. This class supplies it with pods, and keeps its decisions in
    the replica's ConfigMap. Each reconcile calls `observe` and then `reconcile`.
    """

    def __init__(
        self,
        index: int,
        cluster: ClusterRef,
        children: ChildClient,
        config: OperatorConfig,
        lost_pods: LostPodDetector,
        stored: StoredReplica,
    ) -> None:
        self._index = index
        self._cluster = cluster
        self._children = children
        self._lost_pods = lost_pods
        self._store = StateStore(cluster, children)
        self._stored = stored
        self._prepuller = ImagePrePuller(cluster, children, config)
        self._pods: Sequence[Pod] = ()
        self._last_retry: int | None = None  # This is `rollout.retry` as it was last seen.
        self._num_retries, self._unrejected_at = 0, time.monotonic()
        self.coordinators = CoordinatorPods(self._save_decision)
        self._loop = ControlLoop(self.coordinators, stored.decision, in_thread)
        self._preflight = Preflight(index, cluster, children, self._loop.profile, self._loop.known_profile)
        self._drain = ReplicaDrain(children, self.coordinators)
        self._rollout_monitor = RolloutMonitor(self._pod_versions)
        self.report = Report("Pending")
        # This says whether the last reconcile asked the shards. If not, their silence means nothing.
        self.asked_shards = False

    @property
    def models(self) -> list[ModelLocation]:
        """The models that the replica serves, or may have to."""
        decision, plan = self._stored.decision, self.report.plan
        return [*(decision.models if decision else ()), *([plan.model] if plan else ())]

    async def close(self) -> None:
        self._rollout_monitor.stop()
        await self.coordinators.close()

    async def observe(self, template: ReplicaTemplate, security: Security, pods: Sequence[Pod]) -> None:
        """Takes note of the replica's pods, and asks its coordinators for their states."""
        self._pods, decision = pods, self._stored.decision
        await self.coordinators.observe(
            self._pods_of("coordinator"),
            template.coordinator(self._cluster, self._index, security).version,
            upgrading=bool(self.report.upgrading or (decision and decision.incoming)),
        )

    async def reconcile(self, goal: ReplicaGoal) -> tuple[ReplicaObservation, RolloutObservation]:
        """Takes the next steps, and returns what the status and the rollout must know of the replica."""
        template, shards = goal.template, self._pods_of("shard")
        groups = template.spec.shards
        preflight = await self._run_preflight(goal)
        coordinator = template.coordinator(self._cluster, self._index, goal.spec.security)
        diff = PodDiff(
            {g.name: DesiredGroup(g.pods, preflight.templates[g.name].version) for g in groups}, shards
        )
        refused = goal.can_roll_back and preflight.refusal is not None
        refusals = {} if refused else await self._create_missing(goal, diff, preflight, coordinator)
        await self._note_oom_kills(shards)
        await self.coordinators.route(goal.routing)
        report, reached = await self._run_control_loop(goal, preflight, complete=diff.complete)
        if preflight.cleared:
            # The shards may just have answered for the first time, which improves the forecast.
            preflight = await self._run_preflight(goal)

        await self._children.retire_all(await self.coordinators.hand_over(self._pods_of("coordinator")))
        fatal_refusal = preflight.refusal if goal.can_roll_back else None
        if goal.state.retiring:
            peer = goal.peers.get(report.plan.model.revision) if report.plan else None
            await self._drain.advance(self._pods, peer, goal.upgrade_policy.drain_limit)
        elif goal.stored.asleep:
            await self._children.retire_all(shards if report.asleep else ())
        elif not fatal_refusal:
            await self._replace_outdated(goal, diff, preflight, refusals)

        versions = self._pod_versions(template, goal.spec.security)
        coordinators = [pod.version for pod in self._pods_of("coordinator") if not pod.leaving]
        observed = ReplicaObservation(
            index=self._index,
            groups=groups,
            pods=self._pods,
            report=report,
            outdated=[pod for pod in self._pods if pod.role != "puller" and pod.version not in versions],
            coordinator=active.name if (active := self.coordinators.active) else None,
            refusal=preflight.refusal or next(iter(refusals.values()), None),
            behind=not reached or coordinators != [coordinator.version],
            asleep=goal.stored.asleep,
        )
        progress = self._rollout_monitor.observe(goal, observed, self.coordinators.serving_address)
        return observed, replace(progress, failure=fatal_refusal) if fatal_refusal else progress

    async def _run_preflight(self, goal: ReplicaGoal) -> PreflightResult:
        """Runs the preflight.

        It stores the memory requests that were chosen, so that no restart or later release can change them.
        """
        template, stored = goal.template, goal.stored
        if goal.state.retiring:
            return self._preflight.recorded(template, self._stored)
        retry, self._last_retry = self._last_retry, goal.spec.rollout.retry
        if retry not in (None, self._last_retry) and not self._stored.decision:
            # A first rollout cannot fail, so only this makes it notice a LimitRange that was raised.
            await self._save(self._stored.model_copy(update={"memory_requests": {}}))
        preflight = await self._preflight.review(goal, self._stored, self._pods_of("shard"), self.report)
        chosen = self._stored.memory_requests | {template.intent: dict(preflight.requests)}
        # A failed rollout's requests are dropped, so that another try notices a LimitRange that was raised.
        intents = {stored.blueprints[key].intent for key in (goal.state.blueprint, stored.stable) if key}
        kept = {intent: requests for intent, requests in chosen.items() if requests and intent in intents}
        if kept != self._stored.memory_requests:
            await self._save(self._stored.model_copy(update={"memory_requests": kept}))
        return preflight

    def _pod_versions(self, template: ReplicaTemplate, security: Security) -> set[str]:
        """Returns the versions of the replica's pods under a template, with and without chosen requests."""
        shards = self._preflight.recorded(template, self._stored).templates
        return template.versions(security) | {shard.version for shard in shards.values()}

    def _pods_of(self, role: str) -> list[Pod]:
        return [pod for pod in self._pods if pod.role == role]

    async def _create_missing(
        self, goal: ReplicaGoal, diff: PodDiff, preflight: PreflightResult, coordinator: PodTemplate
    ) -> dict[str, Problem]:
        """Creates the pods that are missing, and returns the API server's refusals by group."""
        if goal.state.retiring:
            return {}
        missing = {} if goal.stored.asleep else diff.missing
        needed = [
            preflight.templates[group.name]
            for group in goal.template.spec.shards
            for _ in range(preflight.creatable(group, missing.get(group.name, 0)))
        ]
        if not any(
            pod.version == coordinator.version and not pod.leaving for pod in self._pods_of("coordinator")
        ):
            needed.append(coordinator)
        refusals = {}
        for pod_template in needed:
            avoided = self._lost_pods.suspect_nodes(time.monotonic())
            if refusal := await self._children.create(pod_template, avoided):
                refusals[pod_template.group] = refusal
        return refusals

    async def _run_control_loop(
        self, goal: ReplicaGoal, preflight: PreflightResult, *, complete: bool
    ) -> tuple[Report, bool]:
        """Ticks the control loop.

        It returns the report, and whether the template's model is the only one left.
        """
        template, pins, decision = goal.template, goal.stored.pins, self._stored.decision
        self.asked_shards = False
        if goal.state.retiring and all(pod.leaving for pod in self._pods):
            return self.report, False
        # A pin's URL may be stale until its source answers, as after a time with no replicas.
        if (pin := pins.get(template.model)) and (decision or template.model in goal.fetchable):
            desired = self._desired_state(
                goal, template.served(pin.location), preflight.intent, complete=complete
            )
            if preflight.opening or preflight.refusal:
                desired = desired.model_copy(update={"paused": True})
        elif decision:
            # An edit came before anything had settled. The loop keeps its model until the new one is pinned.
            desired = self._desired_state(goal, decision.target.model, decision.intent, complete=False)
        else:
            return self.report, False
        report, self.asked_shards = await self._loop.tick(desired), True
        self.report = report = replace(report, serving=report.serving or self.coordinators.predecessor_serves)
        # The rejection of an unproven model ends its rollout. So a rejection that lasts is blocking a
        # rollback, which must be tried again.
        overdue = time.monotonic() - self._unrejected_at >= _ROLLBACK_RETRY_SECONDS
        if overdue or not report.rejection:
            self._num_retries += bool(report.rejection)
            self._unrejected_at = time.monotonic()
        for event in report.events:
            several = len(goal.stored.replicas) > 1
            message = f"replica {self._index}: {event.message}" if several else event.message
            await self._children.record_event(replace(event, message=message))
        serves = report.plan is not None and report.plan.model.revision == desired.model.revision
        return report, serves and pin is not None and not report.upgrading

    def _desired_state(
        self, goal: ReplicaGoal, model: ModelLocation, intent: str, *, complete: bool
    ) -> DesiredState:
        """Translates the goal and the replica's shard pods into the control loop's input."""
        spec, rolled, stored = goal.spec, goal.template.spec, goal.stored
        groups = {group.name: group for group in rolled.shards}
        order = {name: position for position, name in enumerate(groups)}
        members = tuple(
            Member(
                name=pod.name,
                address=pod.address(SHARD_PORT),
                group=pod.group,
                node=pod.node,
                pin=groups[pod.group].pin if pod.group in groups else None,
                leaving=pod.leaving,
                oom_kills=len(self._stored.oom_kills.get(pod.name, ())),
            )
            for pod in sorted(self._pods_of("shard"), key=lambda pod: order.get(pod.group, len(order)))
        )
        engine_options, api = self._settings(spec)
        return DesiredState(
            model=model,
            members=members,
            spares={group.name: group.spares for group in rolled.shards},
            limits=goal.limits,
            patience=spec.timeouts(),
            shortcuts=engine_options,
            api=api,
            rebalancing=spec.rebalancing(),
            intent=intent,
            complete=complete,
            sources=tuple(
                pin.location for pin in stored.pins.values() if pin.location.content != model.content
            ),
            stable_revision=goal.stable_revision,
            upgrades=goal.upgrade_policy,
            paused=goal.frozen or goal.state.retiring or self.coordinators.handing_over,
            attempt=f"{stored.rollout.number}.{spec.rollout.retry}.{self._num_retries}",
            asleep=stored.asleep,
        )

    def _settings(self, spec: InferenceClusterSpec) -> tuple[EngineOptions, ApiSettings]:
        """Returns the settings for the active coordinator.

        Those that an earlier release's coordinator would drop are left out, or its directive would never
        match the one that was sent.
        """
        options, api, active = spec.engine_options(), spec.api_settings(), self.coordinators.active
        # These settings came in the same release as TLS to the source.
        if active and not self.coordinators.states[active].source_tls:
            options = options.model_copy(update={"prefill_threads": None, "decode_threads": None})
            api = api.model_copy(update={"allowed_hosts": ()})
        return options, api

    async def _replace_outdated(
        self,
        goal: ReplicaGoal,
        diff: PodDiff,
        preflight: PreflightResult,
        refusals: Mapping[str, Problem],
    ) -> None:
        """Retires surplus and outdated shard pods, as far as it is safe for their layers to move."""
        report, templates = self.report, preflight.templates
        serving_shards = self._pods_of("shard") if report.serving else []
        pulled = await self._prepuller.pull(serving_shards, templates, self._pods_of("puller"))
        pins, model = goal.stored.pins, goal.template.model
        # With no source to fetch them from, the layers that a shard holds may be the last copy.
        served = report.plan.model.content if report.plan and report.serving else None
        fetchable = any(
            pins[key].location.content == served if served else key == model for key in goal.fetchable
        )
        safe = (
            pulled
            and preflight.cleared
            and model in pins
            and fetchable
            and not (report.rejection or goal.frozen)
        )
        # The coordinator goes first, so that a bad operator image stops short of every shard.
        hold = self.coordinators.handing_over or (report.plan is not None and not safe)
        for pod in diff.to_retire(replace(report, busy=report.busy or hold), refusals):
            await self._children.retire(pod)
            await self._children.record_event(Event("Retiring", f"{pod.name} no longer matches the spec"))

    async def _note_oom_kills(self, shards: Sequence[Pod]) -> None:
        """Stores each shard pod's OOM kills, since the API server shows only the last two."""
        oom_kills = {
            pod.name: tuple(sorted(kills)[:_REMEMBERED_OOM_KILLS])
            for pod in shards
            if (kills := pod.oom_kills.union(self._stored.oom_kills.get(pod.name, ())))
        }
        await self._save(self._stored.model_copy(update={"oom_kills": oom_kills}))

    async def _save_decision(self, decision: Decision) -> None:
        await self._save(self._stored.model_copy(update={"decision": decision}))

    async def _save(self, stored: StoredReplica) -> None:
        await self._store.save_replica(self._index, stored)
        self._stored = stored
