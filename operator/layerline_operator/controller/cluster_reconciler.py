"""One pass over a resource: take in an edit, see to the sources and each replica, and move the rollout on."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import TypeVar, cast

from layerline.control.report import Event
from layerline.errors import LayerlineError, Problem
from layerline.spec.cluster import InferenceClusterSpec
from layerline_operator.children.client import ChildClient
from layerline_operator.children.source_pods import SourcePods
from layerline_operator.children.state_store import StateStore
from layerline_operator.controller.replica_reconciler import ReplicaReconciler
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.disruption_budget import disruption_budget
from layerline_operator.manifests.service import service
from layerline_operator.memo import memoize_last
from layerline_operator.policy import rollout
from layerline_operator.policy.canary_routing import routes
from layerline_operator.policy.disruption_budget import DisruptionBudget
from layerline_operator.policy.idle_timeout import IdleTimer
from layerline_operator.policy.lost_pods import LostPodDetector, responsive_pods
from layerline_operator.policy.model_pins import updated_pins
from layerline_operator.policy.observations import ClusterObservation, ReplicaObservation
from layerline_operator.policy.plaintext_readers import PlaintextReaders
from layerline_operator.policy.replica_goal import ReplicaGoal
from layerline_operator.policy.rolling_update import RolloutStrategy
from layerline_operator.policy.source_readiness import SOURCE_WORKING
from layerline_operator.state.records import ReplicaState, StoredCluster
from layerline_operator.state.replica_template import build_replica_template

ResultT = TypeVar("ResultT")


class ClusterReconciler:
    def __init__(
        self, cluster: ClusterRef, children: ChildClient, config: OperatorConfig, stored: StoredCluster
    ) -> None:
        self._cluster = cluster
        self._children = children
        self._config = config
        self._store = StateStore(cluster, children)
        self._stored = stored
        self._lost_pods = LostPodDetector()
        self._sources = SourcePods(cluster, children, config, self._lost_pods)
        self._draft, self._draft_afresh = (
            memoize_last(build_replica_template),
            memoize_last(build_replica_template),
        )
        self._readers = PlaintextReaders()
        self._budget = DisruptionBudget()
        self._idleness = IdleTimer()
        self._replicas: dict[int, ReplicaReconciler] = {}

    async def close(self) -> None:
        for replica in self._replicas.values():
            await replica.close()

    async def reconcile(self, spec: InferenceClusterSpec, now: str) -> ClusterObservation:
        self._config.restrictions.check(spec)
        before = self._stored.replicas
        found = await self._pass(spec, now)
        slots = found.stored.replicas.items()
        # What was found of a replica under its last blueprint must not be reported of this generation.
        if any(index in before and before[index].blueprint != slot.blueprint for index, slot in slots):
            return await self._pass(spec, now)
        return found

    async def _pass(self, spec: InferenceClusterSpec, now: str) -> ClusterObservation:
        update = self._config.auto_update if spec.rollout.auto_update is None else spec.rollout.auto_update
        earlier = [] if update else rollout.templates_to_reuse(self._stored)
        blueprint = self._draft(self._cluster, spec, self._config, earlier)
        listed = await self._children.pods()
        pullers = [pod for pod in listed if pod.role == "puller"]
        pods = await self._children.delete_dead_pods(
            [pod for pod in listed if pod not in pullers], self._lost_pods
        )
        await self._save(_adopting(rollout.begin(self._stored, spec, blueprint, now), pods + pullers))
        await self._observe(spec, pods + pullers)

        refusal = await self._keep_sources(spec, update=update)
        source, problem = await self._judge_source(spec)
        orders = self._orders(spec, rollout.current_strategy(self._stored, spec, source))
        results = await _together(replica.reconcile(orders[i]) for i, replica in self._replicas.items())
        replicas = [found for found, _ in results]
        await self._replace_lost(spec, pods)
        await self._advance(spec, source, {found.index: seen for found, seen in results}, now)
        await self._children.claims.delete_unusable(spec)
        aim = self._stored.desired
        return ClusterObservation(
            spec=spec,
            stored=self._stored,
            strategy=rollout.current_strategy(self._stored, spec, source),
            replicas=replicas,
            source=problem,
            keys=self._key_problem(),
            plaintext_source=self._sources.in_plaintext,
            refusal=await self._keep_others(spec, replicas) or refusal,
            update_available=aim.bodies != self._draft_afresh(self._cluster, aim.spec, self._config).bodies,
        )

    def _key_problem(self) -> Problem | None:
        states = (
            state for replica in self._replicas.values() for state in replica.coordinators.states.values()
        )
        if problem := next(filter(None, (state.key_problem for state in states)), None):
            message = f"a Secret in spec.security is missing or unusable: {problem.message}"
            return Problem(reason=problem.reason, message=message)
        return None

    async def _observe(self, spec: InferenceClusterSpec, pods: Sequence[Pod]) -> None:
        stored = self._stored
        for index in self._replicas.keys() - stored.replicas.keys():
            await self._replicas.pop(index).close()
        for index in sorted(stored.replicas.keys() - self._replicas.keys()):
            record = await self._store.load_replica(index)
            self._replicas[index] = ReplicaReconciler(
                index, self._cluster, self._children, self._config, self._lost_pods, record
            )
        looks = [
            replica.observe(
                stored.blueprints[stored.replicas[index].blueprint],
                spec.security,
                [pod for pod in pods if pod.role != "source" and pod.replica == index],
            )
            for index, replica in self._replicas.items()
        ]
        for replica in self._replicas.values():
            self._readers.learn(pods, replica.report.shards)
            self._readers.learn(pods, {pod.name: state for pod, state in replica.coordinators.states.items()})
        sources = [pod for pod in pods if pod.role == "source"]
        plaintext = self._readers.remain(stored.blueprints.values(), pods, spec.security)
        await _together([self._sources.observe(sources, plaintext=plaintext), *looks])

    async def _keep_sources(self, spec: InferenceClusterSpec, *, update: bool) -> Problem | None:
        stored = self._stored
        keys = [stored.stable, *(slot.blueprint for slot in stored.replicas.values())]
        # The aim is last, since it has the user's latest word on a token or on the source's placement.
        blueprints = [*(stored.blueprints[key] for key in keys if key), stored.desired]
        wanted = {blueprint.model: blueprint.spec.model for blueprint in blueprints}
        in_use = [model.content for replica in self._replicas.values() for model in replica.models]
        pins = updated_pins(stored.pins, wanted, self._sources.statuses, in_use)
        await self._save(stored.model_copy(update={"pins": pins}))
        models = {key: pin.model for key, pin in pins.items()} | wanted
        return await self._sources.ensure_pods(
            models if spec.replicas or stored.replicas else {}, pins, update=update
        )

    async def _judge_source(self, spec: InferenceClusterSpec) -> tuple[rollout.SourceState, Problem | None]:
        """Where the latest rollout's model stands, and why the model that is aimed at cannot be fetched."""
        stored, overdue = self._stored, None
        if pin := stored.pins.get(stored.target.model):
            await self._save(rollout.resolve(stored, stored.target.served(pin.location).revision))
        elif spec.replicas and not stored.rollout.failure:
            seconds = spec.rollout.progress_deadline_seconds
            if overdue := self._sources.overdue(stored.target.model, stored.rollout.number, seconds):
                await self._save(rollout.fail(stored, overdue))
        problem = self._sources.problem(self._stored.desired.model, stored.pins)
        if overdue and not self._stored.rollout.failure:
            problem = overdue
        if pin:
            return "Pinned", problem
        return "Working" if problem and problem.reason in SOURCE_WORKING else "Broken", problem

    def _orders(self, spec: InferenceClusterSpec, strategy: RolloutStrategy) -> dict[int, ReplicaGoal]:
        stored, replicas = self._stored, self._replicas
        serving = {i: address for i, r in replicas.items() if (address := r.coordinators.serving_address)}
        routing = routes(stored, spec, serving)
        peers = {
            plan.model.revision: address
            for index, address in serving.items()
            if routing[index].open
            and stored.replicas[index].arrived
            and (plan := replicas[index].report.plan)
        }
        fetchable = [key for key in stored.pins if self._sources.problem(key, stored.pins) is None]
        return {
            index: ReplicaGoal(
                spec=spec,
                stored=stored,
                state=slot,
                routing=routing[index],
                frozen=strategy.frozen and slot.blueprint != strategy.baseline,
                fetchable=fetchable,
                peers=peers,
            )
            for index, slot in stored.replicas.items()
        }

    async def _advance(
        self,
        spec: InferenceClusterSpec,
        source: rollout.SourceState,
        seen: dict[int, rollout.RolloutObservation],
        now: str,
    ) -> None:
        stored = rollout.advance(self._stored, spec, source, seen, now)
        for index in [index for index, sighting in seen.items() if sighting.gone]:
            await self._store.forget_replica(index)
            await self._replicas.pop(index).close()
        asleep = self._idleness.asleep(
            stored,
            spec.service.idle_timeout_seconds,
            [state for replica in self._replicas.values() for state in replica.coordinators.states.values()],
            settled=all(sighting.settled for sighting in seen.values()),
            now=time.monotonic(),
        )
        await self._save(stored.model_copy(update={"asleep": asleep}))

    async def _save(self, stored: StoredCluster) -> None:
        await self._store.save(stored)
        before, self._stored = self._stored, stored
        for notice in rollout.transition_events(before, stored):
            await self._children.record_event(notice)

    async def _replace_lost(self, spec: InferenceClusterSpec, pods: Sequence[Pod]) -> None:
        heard = {pod.name for pod in self._sources.statuses}
        for replica in self._replicas.values():
            heard |= responsive_pods(list(replica.coordinators.states), replica.report)
        asked = [pod for pod in pods if pod.role != "shard" or self._replicas[pod.replica].asked_shards]
        for pod in self._lost_pods.lost(asked, heard, spec.recovery.detection_seconds, time.monotonic()):
            await self._children.write_off(pod)
            message = f"{pod.name} on {pod.node} does not answer and is given up"
            await self._children.record_event(Event("Replacing", message, warning=True))

    async def _keep_others(
        self, spec: InferenceClusterSpec, replicas: Sequence[ReplicaObservation]
    ) -> Problem | None:
        stored, wanted, counted = self._stored, 0, []
        for found in replicas:
            slot, pods = stored.replicas.get(found.index), [pod for pod in found.pods if pod.role != "puller"]
            counted += pods
            if slot and slot.opened and not (slot.retiring or stored.asleep):
                wanted += 1 + sum(group.pods for group in found.groups)
            else:
                wanted += sum(pod.ready and not pod.leaving for pod in pods)
        loading = any(found.report.busy for found in replicas)
        least = self._budget.min_available(wanted, counted, loading=loading, now=time.monotonic())
        problem = None
        for body in (
            service(self._cluster, spec.service),
            disruption_budget(self._cluster, least),
        ):
            try:
                await self._children.ensure(body)
            except LayerlineError as error:
                problem = problem or error.problem
        return problem


def _adopting(stored: StoredCluster, pods: Sequence[Pod]) -> StoredCluster:
    """Pods of a replica that is not on record are from an earlier release, or outlived its ConfigMap."""
    slot = ReplicaState(blueprint=stored.stable or stored.rollout.blueprint, opened=True)
    found = {pod.replica: slot for pod in pods if pod.role != "source"}
    return stored.model_copy(update={"replicas": dict(sorted((found | stored.replicas).items()))})


async def _together(calls: Iterable[Awaitable[ResultT]]) -> list[ResultT]:
    """Raises only when all have ended, so that none runs on into the next pass."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[ResultT], results)
