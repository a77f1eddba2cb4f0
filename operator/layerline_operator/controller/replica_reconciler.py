"""One pass over a replica's pods: create what is missing, tick the loop, retire what is not wanted."""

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
_RETRY_SECONDS = 300.0


class ReplicaReconciler:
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
        self._pullers = ImagePrePuller(cluster, children, config)
        self._pods: Sequence[Pod] = ()
        self._last_retry: int | None = None  # the spec's `rollout.retry`
        self._retries, self._unrejected_at = 0, time.monotonic()
        self.coordinators = CoordinatorPods(self._save_decision)
        self._loop = ControlLoop(self.coordinators, stored.decision, in_thread)
        self._preflight = Preflight(index, cluster, children, self._loop.profile)
        self._drain = ReplicaDrain(children, self.coordinators)
        self._rollout_monitor = RolloutMonitor(self._versions)
        self.report = Report("Pending")
        self.asked_shards = False  # in the last pass; otherwise their silence means nothing

    @property
    def models(self) -> list[ModelLocation]:
        """Those that it serves, or may have to."""
        decision, plan = self._stored.decision, self.report.plan
        return [*(decision.models if decision else ()), *([plan.model] if plan else ())]

    async def close(self) -> None:
        self._rollout_monitor.stop()
        await self.coordinators.close()

    async def observe(self, blueprint: ReplicaTemplate, security: Security, pods: Sequence[Pod]) -> None:
        self._pods, decision = pods, self._stored.decision
        await self.coordinators.observe(
            self._of("coordinator"),
            blueprint.coordinator(self._cluster, self._index, security).version,
            upgrading=bool(self.report.upgrading or (decision and decision.incoming)),
        )

    async def reconcile(self, orders: ReplicaGoal) -> tuple[ReplicaObservation, RolloutObservation]:
        """After `observe`."""
        blueprint, shards = orders.template, self._of("shard")
        groups = blueprint.spec.shards
        clearance = await self._review(orders)
        templates = clearance.templates
        coordinator = blueprint.coordinator(self._cluster, self._index, orders.spec.security)
        roster = PodDiff({g.name: DesiredGroup(g.pods, templates[g.name].version) for g in groups}, shards)
        refused = orders.can_roll_back and clearance.refusal is not None
        refusals = {} if refused else await self._staff(orders, roster, clearance, coordinator)
        await self._note_oom_kills(shards)
        await self.coordinators.route(orders.routing)
        report, reached = await self._tick(orders, clearance, complete=roster.complete)
        if clearance.cleared:
            clearance = await self._review(orders)  # the shards may just have answered for the first time

        await self._children.retire_all(await self.coordinators.hand_over(self._of("coordinator")))
        fatal_refusal = clearance.refusal if orders.can_roll_back else None
        if orders.state.retiring:
            peer = orders.peers.get(report.plan.model.revision) if report.plan else None
            await self._drain.advance(self._pods, peer, orders.upgrade_policy.drain_limit)
        elif orders.stored.asleep:
            await self._children.retire_all(shards if report.asleep else ())
        elif not fatal_refusal:
            await self._replace_outdated(orders, roster, clearance, refusals)

        versions = self._versions(blueprint, orders.spec.security)
        coordinators = [pod.version for pod in self._of("coordinator") if not pod.leaving]
        found = ReplicaObservation(
            index=self._index,
            groups=groups,
            pods=self._pods,
            report=report,
            outdated=[pod for pod in self._pods if pod.role != "puller" and pod.version not in versions],
            coordinator=driven.name if (driven := self.coordinators.active) else None,
            refusal=clearance.refusal or next(iter(refusals.values()), None),
            behind=not reached or coordinators != [coordinator.version],
            asleep=orders.stored.asleep,
        )
        seen = self._rollout_monitor.observe(orders, found, self.coordinators.serving_address)
        return found, replace(seen, failure=fatal_refusal) if fatal_refusal else seen

    async def _review(self, orders: ReplicaGoal) -> PreflightResult:
        """Stores the memory requests that it chooses, so that no restart or release can change them."""
        blueprint, stored = orders.template, orders.stored
        if orders.state.retiring:
            return self._preflight.recorded(blueprint, self._stored)
        retry, self._last_retry = self._last_retry, orders.spec.rollout.retry
        if retry not in (None, self._last_retry) and not self._stored.decision:
            # A first rollout cannot fail, so only this has it see a LimitRange that was raised.
            await self._save(self._stored.model_copy(update={"memory_requests": {}}))
        clearance = await self._preflight.review(
            blueprint, stored, self._stored, self._of("shard"), self.report
        )
        chosen = self._stored.memory_requests | {blueprint.intent: dict(clearance.requests)}
        # Those of a rollout that failed are dropped, so that another try sees a LimitRange that was raised.
        intents = {stored.blueprints[key].intent for key in (orders.state.blueprint, stored.stable) if key}
        kept = {intent: requests for intent, requests in chosen.items() if requests and intent in intents}
        if kept != self._stored.memory_requests:
            await self._save(self._stored.model_copy(update={"memory_requests": kept}))
        return clearance

    def _versions(self, blueprint: ReplicaTemplate, security: Security) -> set[str]:
        templates = self._preflight.recorded(blueprint, self._stored).templates
        return blueprint.versions(security) | {template.version for template in templates.values()}

    def _of(self, role: str) -> list[Pod]:
        return [pod for pod in self._pods if pod.role == role]

    async def _staff(
        self, orders: ReplicaGoal, roster: PodDiff, clearance: PreflightResult, coordinator: PodTemplate
    ) -> dict[str, Problem]:
        """Returns the API server's refusals, by group."""
        if orders.state.retiring:
            return {}
        missing = {} if orders.stored.asleep else roster.missing
        sized = [group for group in missing if group not in clearance.unsized]
        needed = [clearance.templates[group] for group in sized for _ in range(missing[group])]
        if not any(pod.version == coordinator.version and not pod.leaving for pod in self._of("coordinator")):
            needed.append(coordinator)
        refusals = {}
        for template in needed:
            avoided = self._lost_pods.suspect_nodes(time.monotonic())
            if refusal := await self._children.create(template, avoided):
                refusals[template.group] = refusal
        return refusals

    async def _tick(
        self, orders: ReplicaGoal, clearance: PreflightResult, *, complete: bool
    ) -> tuple[Report, bool]:
        """The loop's report, and whether the blueprint's model is the only one left."""
        blueprint, pins, decision = orders.template, orders.stored.pins, self._stored.decision
        self.asked_shards = False
        if orders.state.retiring and all(pod.leaving for pod in self._pods):
            return self.report, False
        # A pin's URL is stale until its source answers, as after a time with no replicas.
        if (pin := pins.get(blueprint.model)) and (decision or blueprint.model in orders.fetchable):
            goal = self._goal(orders, blueprint.served(pin.location), clearance.intent, complete=complete)
            if clearance.opening or clearance.refusal:
                goal = goal.model_copy(update={"paused": True})
        elif decision:
            # An edit came before anything had settled. What serves is looked after until it is resolved.
            goal = self._goal(orders, decision.target.model, decision.intent, complete=False)
        else:
            return self.report, False
        report, self.asked_shards = await self._loop.tick(goal), True
        self.report = report = replace(report, serving=report.serving or self.coordinators.predecessor_serves)
        # A rejection on trial ends the rollout. One that lasts bars the way back, which must be tried again.
        overdue = time.monotonic() - self._unrejected_at >= _RETRY_SECONDS
        if overdue or not report.rejection:
            self._retries += bool(report.rejection)
            self._unrejected_at = time.monotonic()
        for notice in report.events:
            several = len(orders.stored.replicas) > 1
            message = f"replica {self._index}: {notice.message}" if several else notice.message
            await self._children.record_event(replace(notice, message=message))
        serves = report.plan is not None and report.plan.model.revision == goal.model.revision
        return report, serves and pin is not None and not report.upgrading

    def _goal(
        self, orders: ReplicaGoal, model: ModelLocation, intent: str, *, complete: bool
    ) -> DesiredState:
        spec, rolled, stored = orders.spec, orders.template.spec, orders.stored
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
            for pod in sorted(self._of("shard"), key=lambda pod: order.get(pod.group, len(order)))
        )
        engine_options, api = self._settings(spec)
        return DesiredState(
            model=model,
            members=members,
            spares={group.name: group.spares for group in rolled.shards},
            limits=rolled.planner_limits(),
            patience=spec.timeouts(),
            shortcuts=engine_options,
            api=api,
            rebalancing=spec.rebalancing(),
            intent=intent,
            complete=complete,
            sources=tuple(
                pin.location for pin in stored.pins.values() if pin.location.content != model.content
            ),
            upgrades=orders.upgrade_policy,
            paused=orders.frozen or orders.state.retiring or self.coordinators.handing_over,
            attempt=f"{stored.rollout.number}.{spec.rollout.retry}.{self._retries}",
            asleep=stored.asleep,
        )

    def _settings(self, spec: InferenceClusterSpec) -> tuple[EngineOptions, ApiSettings]:
        """Leaves out what an earlier release's coordinator would drop, or it would never seem to obey."""
        options, api, driven = spec.engine_options(), spec.api_settings(), self.coordinators.active
        if driven and not self.coordinators.states[driven].source_tls:  # all came with one release
            options = options.model_copy(update={"prefill_threads": None, "decode_threads": None})
            api = api.model_copy(update={"allowed_hosts": ()})
        return options, api

    async def _replace_outdated(
        self,
        orders: ReplicaGoal,
        roster: PodDiff,
        clearance: PreflightResult,
        refusals: Mapping[str, Problem],
    ) -> None:
        report, templates = self.report, clearance.templates
        at_stake = self._of("shard") if report.serving else []
        pulled = await self._pullers.pull(at_stake, templates, self._of("puller"))
        pins, model = orders.stored.pins, orders.template.model
        # With no source to fetch them from, the layers that a shard holds may be the last copy.
        served = report.plan.model.content if report.plan and report.serving else None
        fetchable = any(
            pins[key].location.content == served if served else key == model for key in orders.fetchable
        )
        safe = (
            pulled
            and clearance.cleared
            and model in pins
            and fetchable
            and not (report.rejection or orders.frozen)
        )
        # The coordinator goes first, so that a bad operator image stops short of every shard.
        hold = self.coordinators.handing_over or (report.plan is not None and not safe)
        for pod in roster.to_retire(replace(report, busy=report.busy or hold), refusals):
            await self._children.retire(pod)
            await self._children.record_event(Event("Retiring", f"{pod.name} no longer matches the spec"))

    async def _note_oom_kills(self, shards: Sequence[Pod]) -> None:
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
