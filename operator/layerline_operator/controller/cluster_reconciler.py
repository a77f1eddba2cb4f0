"""Reconciles one resource: its sources, its replicas, its rollout, its Service and its disruption budget."""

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
    """Brings one resource's children to its spec, a step at each reconcile.

    It owns the resource's `StoredCluster`, and saves each change to that before acting on it, so that an
    operator which restarts goes on from the same point.
    """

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
        # The two are called with different arguments in each reconcile, so each needs its own cache.
        self._build_template = memoize_last(build_replica_template)
        self._build_fresh_template = memoize_last(build_replica_template)
        self._plaintext_readers = PlaintextReaders()
        self._budget = DisruptionBudget()
        self._idle_timer = IdleTimer()
        self._replicas: dict[int, ReplicaReconciler] = {}

    async def close(self) -> None:
        for replica in self._replicas.values():
            await replica.close()

    async def reconcile(self, spec: InferenceClusterSpec, now: str) -> ClusterObservation:
        """Takes the next steps, and returns what the status is built from.

        It raises `LayerlineError` if the spec is not allowed, or the stored state cannot be read or saved.
        """
        self._config.restrictions.check(spec)
        before = self._stored.replicas
        observed = await self._reconcile_once(spec, now)
        after = observed.stored.replicas.items()
        # What was observed of a replica under its previous template must not be reported of this generation.
        if any(index in before and before[index].blueprint != state.blueprint for index, state in after):
            return await self._reconcile_once(spec, now)
        return observed

    async def _reconcile_once(self, spec: InferenceClusterSpec, now: str) -> ClusterObservation:
        update = self._config.auto_update if spec.rollout.auto_update is None else spec.rollout.auto_update
        earlier = [] if update else rollout.templates_to_reuse(self._stored)
        template = self._build_template(self._cluster, spec, self._config, earlier)
        listed = await self._children.pods()
        prepull_pods = [pod for pod in listed if pod.role == "puller"]
        pods = await self._children.delete_dead_pods(
            [pod for pod in listed if pod not in prepull_pods], self._lost_pods
        )
        await self._save(
            _with_adopted_replicas(rollout.begin(self._stored, spec, template, now), pods + prepull_pods)
        )
        await self._observe(spec, pods + prepull_pods)

        refusal = await self._reconcile_sources(spec, update=update)
        source, problem = await self._check_source(spec)
        goals = self._replica_goals(spec, rollout.current_strategy(self._stored, spec, source))
        results = await _gather_all(replica.reconcile(goals[i]) for i, replica in self._replicas.items())
        replicas = [replica for replica, _ in results]
        await self._write_off_lost_pods(spec, pods)
        await self._advance_rollout(
            spec, source, {replica.index: progress for replica, progress in results}, now
        )
        await self._children.claims.delete_unusable(spec)
        desired = self._stored.desired
        fresh = self._build_fresh_template(self._cluster, desired.spec, self._config)
        return ClusterObservation(
            spec=spec,
            stored=self._stored,
            strategy=rollout.current_strategy(self._stored, spec, source),
            replicas=replicas,
            source=problem,
            source_progress=self._sources.progress(desired.model),
            keys=self._key_problem(),
            plaintext_source=self._sources.in_plaintext,
            refusal=await self._ensure_service_and_budget(spec, replicas) or refusal,
            update_available=desired.bodies != fresh.bodies,
        )

    def _key_problem(self) -> Problem | None:
        """Returns the first problem that a coordinator reports with its keys."""
        states = (
            state for replica in self._replicas.values() for state in replica.coordinators.states.values()
        )
        if problem := next(filter(None, (state.key_problem for state in states)), None):
            message = f"a Secret in spec.security is missing or unusable: {problem.message}"
            return Problem(reason=problem.reason, message=message)
        return None

    async def _observe(self, spec: InferenceClusterSpec, pods: Sequence[Pod]) -> None:
        """Gives each stored replica a reconciler, and asks the coordinators and sources for their states."""
        stored = self._stored
        for index in self._replicas.keys() - stored.replicas.keys():
            await self._replicas.pop(index).close()
        for index in sorted(stored.replicas.keys() - self._replicas.keys()):
            record = await self._store.load_replica(index)
            self._replicas[index] = ReplicaReconciler(
                index, self._cluster, self._children, self._config, self._lost_pods, record
            )
        calls = [
            replica.observe(
                stored.blueprints[stored.replicas[index].blueprint],
                spec.security,
                [pod for pod in pods if pod.role != "source" and pod.replica == index],
            )
            for index, replica in self._replicas.items()
        ]
        for replica in self._replicas.values():
            self._plaintext_readers.learn(pods, replica.report.shards)
            self._plaintext_readers.learn(
                pods, {pod.name: state for pod, state in replica.coordinators.states.items()}
            )
        sources = [pod for pod in pods if pod.role == "source"]
        plaintext = self._plaintext_readers.remain(stored.blueprints.values(), pods, spec.security)
        await _gather_all([self._sources.observe(sources, plaintext=plaintext), *calls])

    async def _reconcile_sources(self, spec: InferenceClusterSpec, *, update: bool) -> Problem | None:
        """Updates the pins, and keeps a source pod for each model in use. It returns any refusal of a pod."""
        stored = self._stored
        keys = [stored.stable, *(state.blueprint for state in stored.replicas.values())]
        # The desired template comes last, since it has the user's latest word on a token or the source's
        # placement.
        templates = [*(stored.blueprints[key] for key in keys if key), stored.desired]
        wanted = {template.model: template.spec.model for template in templates}
        in_use = [model.content for replica in self._replicas.values() for model in replica.models]
        pins = updated_pins(stored.pins, wanted, self._sources.statuses, in_use)
        await self._save(stored.model_copy(update={"pins": pins}))
        models = {key: pin.model for key, pin in pins.items()} | wanted
        return await self._sources.ensure_pods(
            models if spec.replicas or stored.replicas else {}, pins, update=update
        )

    async def _check_source(self, spec: InferenceClusterSpec) -> tuple[rollout.SourceState, Problem | None]:
        """Returns the state of the latest rollout's model, and why the desired model cannot be fetched.

        It also records the model's revision, or fails the rollout if its source has stalled.
        """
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

    def _replica_goals(self, spec: InferenceClusterSpec, strategy: RolloutStrategy) -> dict[int, ReplicaGoal]:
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
                state=state,
                routing=routing[index],
                frozen=strategy.frozen and state.blueprint != strategy.baseline,
                fetchable=fetchable,
                peers=peers,
            )
            for index, state in stored.replicas.items()
        }

    async def _advance_rollout(
        self,
        spec: InferenceClusterSpec,
        source: rollout.SourceState,
        progress: dict[int, rollout.RolloutObservation],
        now: str,
    ) -> None:
        """Stores the rollout's next state and whether the resource is idle.

        It forgets replicas that are gone.
        """
        stored = rollout.advance(self._stored, spec, source, progress, now)
        for index in [index for index, replica in progress.items() if replica.gone]:
            await self._store.forget_replica(index)
            await self._replicas.pop(index).close()
        asleep = self._idle_timer.asleep(
            stored,
            spec.service.idle_timeout_seconds,
            [state for replica in self._replicas.values() for state in replica.coordinators.states.values()],
            settled=all(replica.settled for replica in progress.values()),
            now=time.monotonic(),
        )
        await self._save(stored.model_copy(update={"asleep": asleep}))

    async def _save(self, stored: StoredCluster) -> None:
        """Stores a new state, and records the Events that the change calls for."""
        await self._store.save(stored)
        before, self._stored = self._stored, stored
        for event in rollout.transition_events(before, stored):
            await self._children.record_event(event)

    async def _write_off_lost_pods(self, spec: InferenceClusterSpec, pods: Sequence[Pod]) -> None:
        """Deletes the pods that have been silent for too long, so that the next reconcile replaces them."""
        responsive = {pod.name for pod in self._sources.statuses}
        for replica in self._replicas.values():
            responsive |= responsive_pods(list(replica.coordinators.states), replica.report)
        asked = [pod for pod in pods if pod.role != "shard" or self._replicas[pod.replica].asked_shards]
        for pod in self._lost_pods.lost(asked, responsive, spec.recovery.detection_seconds, time.monotonic()):
            await self._children.write_off(pod)
            message = f"{pod.name} on {pod.node} does not answer and is given up"
            await self._children.record_event(Event("Replacing", message, warning=True))

    async def _ensure_service_and_budget(
        self, spec: InferenceClusterSpec, replicas: Sequence[ReplicaObservation]
    ) -> Problem | None:
        """Applies the Service and the PodDisruptionBudget, and returns the first refusal of either."""
        stored, wanted, counted = self._stored, 0, []
        for observed in replicas:
            state = stored.replicas.get(observed.index)
            pods = [pod for pod in observed.pods if pod.role != "puller"]
            counted += pods
            if state and state.opened and not (state.retiring or stored.asleep):
                wanted += 1 + sum(group.pods for group in observed.groups)
            else:
                wanted += sum(pod.ready and not pod.leaving for pod in pods)
        loading = any(observed.report.busy for observed in replicas)
        min_available = self._budget.min_available(wanted, counted, loading=loading, now=time.monotonic())
        problem = None
        for body in (service(self._cluster, spec.service), disruption_budget(self._cluster, min_available)):
            try:
                await self._children.ensure(body)
            except LayerlineError as error:
                problem = problem or error.problem
        return problem


def _with_adopted_replicas(stored: StoredCluster, pods: Sequence[Pod]) -> StoredCluster:
    """Adds a replica for pods that belong to none on record, such as those that outlived their ConfigMap."""
    state = ReplicaState(blueprint=stored.stable or stored.rollout.blueprint, opened=True)
    adopted = {pod.replica: state for pod in pods if pod.role != "source"}
    return stored.model_copy(update={"replicas": dict(sorted((adopted | stored.replicas).items()))})


async def _gather_all(calls: Iterable[Awaitable[ResultT]]) -> list[ResultT]:
    """Runs the calls at once.

    It raises only when all have ended, so that none runs on into the next reconcile.
    """
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return cast(list[ResultT], results)
