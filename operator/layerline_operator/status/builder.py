"""Builds a resource's status from what one reconcile has observed.

The same state always gives the same status, so that a resource at rest is not written to.
"""

import json

from layerline.control.report import Report
from layerline.errors import Problem
from layerline.protocol.plan import PAGE_TOKENS, pod_of, shards_in
from layerline.quantity import format_bytes
from layerline.sources.uri import model_name, parse_uri
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.service import endpoint
from layerline_operator.policy.observations import ClusterObservation, Phase, ReplicaObservation
from layerline_operator.policy.rollout import REMEMBERED_ROLLOUTS, undo_patch
from layerline_operator.policy.source_readiness import SOURCE_STARTING, SOURCE_WORKING
from layerline_operator.status.conditions import build_conditions, halted_conditions
from layerline_operator.status.schema import (
    HeldLayers,
    InferenceClusterStatus,
    PastRollout,
    RebalanceStatus,
    ReplicaStatus,
    RolloutStatus,
    ShardStatus,
    TransferStatus,
)


def build_status(observed: ClusterObservation, cluster: ClusterRef, resource: Document, now: str) -> Document:
    spec, report = observed.spec, _representative(observed)
    plan = report.plan
    progress, transfer = _progress(observed, resource.get("status", {}))
    ready = sum(
        pod.ready and not pod.leaving and pod.name in replica.report.shards
        for replica in observed.staying
        for pod in replica.pods
    )
    wanted = 0 if observed.stored.asleep else spec.replicas * sum(group.pods for group in spec.shards)
    return InferenceClusterStatus(
        observed_generation=resource["metadata"]["generation"],
        phase=_phase(observed),
        conditions=build_conditions(observed, resource, now),
        endpoint=endpoint(cluster),
        selector=_selector(cluster),
        replicas=len(observed.stored.replicas),
        ready_replicas=observed.available,
        model=plan.model.name if plan else model_name(parse_uri(spec.model.uri)),
        revision=plan.model.revision if plan else None,
        target_revision=observed.stored.rollout.revision,
        notes=list(report.notes) or None,
        rollout=_rollout(observed),
        history=_history(observed),
        context=plan.sizing.context if plan else None,
        cache_tokens=plan.sizing.pages * PAGE_TOKENS if plan else None,
        step_tokens=plan.sizing.step_tokens if plan else None,
        step_rows=plan.sizing.step_rows if plan else None,
        window_cache_tokens=(plan.sizing.window_pages * PAGE_TOKENS or None) if plan else None,
        state_slots=(plan.sizing.state_slots or None) if plan else None,
        layers=plan.split if plan and not observed.stored.asleep else None,
        ready_shards=f"{ready}/{wanted}",
        progress=progress,
        transfer=transfer,
        replica_statuses=[
            _replica(r, observed) for r in observed.replicas if r.index in observed.stored.replicas
        ],
        shards=[shard for replica in observed.replicas for shard in _shards(replica)],
    ).document()


def halted_status(problem: Problem, cluster: ClusterRef, resource: Document, now: str) -> Document:
    """Returns the status of a resource that the operator cannot act on. Its pods may well serve on."""
    return InferenceClusterStatus(
        observed_generation=resource["metadata"]["generation"],
        phase="Failed",
        conditions=halted_conditions(problem, resource, now),
        endpoint=endpoint(cluster),
        selector=_selector(cluster),
        replicas=resource.get("status", {}).get("replicas", 0),
    ).document()


def _selector(cluster: ClusterRef) -> str:
    return ",".join(f"{key}={value}" for key, value in cluster.coordinators.items())


def _phase(observed: ClusterObservation) -> Phase:
    if observed.not_ready:
        return observed.not_ready[0]
    return "Stopped" if not observed.spec.replicas else "Asleep" if observed.stored.asleep else "Ready"


def _representative(observed: ClusterObservation) -> Report:
    """Returns the report that speaks for all replicas.

    It prefers one that serves, and the old model for as long as any replica serves that.
    """

    def rank(report: Report) -> tuple[bool, bool, bool]:
        plan = report.plan
        return (
            not report.serving,
            not plan,
            not plan or plan.model.revision == observed.stored.rollout.revision,
        )

    return min((replica.report for replica in observed.staying), key=rank, default=Report("Pending"))


def _rollout(observed: ClusterObservation) -> RolloutStatus:
    upgrade = next(filter(None, (replica.report.upgrading for replica in observed.staying)), None)
    undo = undo_patch(observed.stored, observed.spec)
    return RolloutStatus(
        number=observed.stored.rollout.number,
        phase=observed.rollout_phase,
        updated_replicas=len(observed.updated),
        strategy=None if upgrade is None else "SideBySide" if upgrade.side_by_side else "Swap",
        step=upgrade.step if upgrade else None,
        undo_patch=json.dumps(undo, sort_keys=True) if undo else None,
    )


def _history(observed: ClusterObservation) -> list[PastRollout]:
    return [
        PastRollout(
            number=rollout.number,
            uri=rollout.uri,
            revision=rollout.revision,
            outcome=rollout.outcome,
            reason=rollout.failure.reason if rollout.failure else None,
            message=rollout.failure.message if rollout.failure else None,
            time=rollout.ended,
        )
        for rollout in observed.stored.rollouts
        if rollout.outcome and rollout.ended
    ][:REMEMBERED_ROLLOUTS]


def _progress(observed: ClusterObservation, before: Document) -> tuple[str | None, TransferStatus | None]:
    """Describes the work that is under way, in words and in figures.

    Both stay as they were `before` until the percentage changes, or each reconcile would write the status.
    """
    source = observed.source
    if source and source.reason in SOURCE_WORKING and source.reason != SOURCE_STARTING:
        what, progress = source.message.partition(":")[0], observed.source_progress
        if not (progress and progress.total):
            return source.message, None
    else:
        loads = (replica.report.progress for replica in observed.staying if replica.report.busy)
        what, progress = "loading layers", next((load for load in loads if load.total), None)
        if not progress:
            return None, None
    if before.get("progress", "").startswith(f"{what}: {progress.percent}% "):
        # A CRD that is not upgraded yet drops the figures.
        figures = before.get("transfer")
        return before["progress"], TransferStatus.model_validate(figures) if figures else None
    return f"{what}: {progress.describe()}", TransferStatus(
        done_bytes=progress.done,
        total_bytes=progress.total,
        bytes_per_second=progress.bytes_per_second,
        seconds_left=progress.seconds_left,
    )


def _replica(replica: ReplicaObservation, observed: ClusterObservation) -> ReplicaStatus:
    plan, not_ready, rebalanced = replica.report.plan, replica.not_ready, replica.report.rebalanced
    draining = observed.stored.replicas[replica.index].retiring
    return ReplicaStatus(
        index=replica.index,
        phase="Draining"
        if draining
        else not_ready[0]
        if not_ready
        else "Asleep"
        if replica.asleep
        else "Ready",
        reason=not_ready[1].reason if not_ready and not draining else None,
        updated=replica.index in observed.updated,
        revision=plan.model.revision if plan else None,
        layers=plan.split if plan and not replica.asleep else None,
        coordinator=replica.coordinator,
        rebalance=RebalanceStatus(**rebalanced.model_dump()) if rebalanced.request else None,
    )


def _shards(replica: ReplicaObservation) -> list[ShardStatus]:
    """Returns the status of a replica's shards, with its stages first, in pipeline order."""
    plan = replica.report.plan
    pipeline = [shard.name for shard in shards_in(plan.stages if plan else ())]
    pods = {pod.name: pod for pod in replica.pods if pod.role == "shard"}
    names = [
        name for name in dict.fromkeys([*pipeline, *pods, *replica.report.health]) if pod_of(name) in pods
    ]
    return [_shard(name, pods[pod_of(name)], replica.report) for name in names]


def _shard(name: str, pod: Pod, report: Report) -> ShardStatus:
    state = report.shards.get(name)
    stage = next((s for s in report.plan.stages if name in s.names), None) if report.plan else None
    ranks, memory = (stage.names, stage.memory) if stage else ((), None)
    device = None
    if state:
        gpus = state.capabilities.gpus
        device = gpus[0].name if gpus else f"cpu ({state.capabilities.instruction_set})"
    return ShardStatus(
        name=name,
        pod=pod.name,
        replica=pod.replica,
        group=pod.group,
        node=pod.node,
        device=device,
        layers=HeldLayers(start=stage.layers.start, end=stage.layers.end) if stage and stage.layers else None,
        rank=ranks.index(name) if len(ranks) > 1 else None,
        planned_memory=format_bytes(memory.total) if memory else None,
        host_experts=list(stage.host_experts) or None if stage else None,
        planned_host_memory=format_bytes(memory.host) if memory and memory.host else None,
        total_memory=format_bytes(state.memory.limit) if state else None,
        health=report.health.get(name),
    )
