"""From what one pass found to the resource's status. No I/O, and the same status for the same state."""

import json

from layerline.control.report import Report
from layerline.errors import Problem
from layerline.protocol.plan import PAGE_TOKENS, pod_of, shards_in
from layerline.quantity import format_bytes
from layerline.sources.uri import model_name, parse_uri
from layerline_operator.kube.client import Document
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.kube.pods import Pod
from layerline_operator.manifests.pod_templates import endpoint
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
)


def build_status(found: ClusterObservation, cluster: ClusterRef, resource: Document, now: str) -> Document:
    spec, report = found.spec, _representative(found)
    plan = report.plan
    ready = sum(
        pod.ready and not pod.leaving and pod.name in replica.report.shards
        for replica in found.staying
        for pod in replica.pods
    )
    wanted = 0 if found.stored.asleep else spec.replicas * sum(group.pods for group in spec.shards)
    return InferenceClusterStatus(
        observed_generation=resource["metadata"]["generation"],
        phase=_phase(found),
        conditions=build_conditions(found, resource, now),
        endpoint=endpoint(cluster),
        selector=_selector(cluster),
        replicas=len(found.stored.replicas),
        ready_replicas=found.available,
        model=plan.model.name if plan else model_name(parse_uri(spec.model.uri)),
        revision=plan.model.revision if plan else None,
        target_revision=found.stored.rollout.revision,
        notes=list(report.notes) or None,
        rollout=_rollout(found),
        history=_history(found),
        context=plan.sizing.context if plan else None,
        cache_tokens=plan.sizing.pages * PAGE_TOKENS if plan else None,
        layers=plan.split if plan and not found.stored.asleep else None,
        ready_shards=f"{ready}/{wanted}",
        progress=_progress(found),
        replica_statuses=[_replica(r, found) for r in found.replicas if r.index in found.stored.replicas],
        shards=[shard for replica in found.replicas for shard in _shards(replica)],
    ).document()


def halted_status(problem: Problem, cluster: ClusterRef, resource: Document, now: str) -> Document:
    """For a resource that the operator cannot act on. What served before may well serve on."""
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


def _phase(found: ClusterObservation) -> Phase:
    if found.not_ready:
        return found.not_ready[0]
    return "Stopped" if not found.spec.replicas else "Asleep" if found.stored.asleep else "Ready"


def _representative(found: ClusterObservation) -> Report:
    """That of the replica which speaks for all: one that serves, and the old model while any does."""

    def rank(report: Report) -> tuple[bool, bool, bool]:
        plan = report.plan
        return not report.serving, not plan, not plan or plan.model.revision == found.stored.rollout.revision

    return min((replica.report for replica in found.staying), key=rank, default=Report("Pending"))


def _rollout(found: ClusterObservation) -> RolloutStatus:
    upgrade = next(filter(None, (replica.report.upgrading for replica in found.staying)), None)
    undo = undo_patch(found.stored, found.spec)
    return RolloutStatus(
        number=found.stored.rollout.number,
        phase=found.rollout_phase,
        updated_replicas=len(found.updated),
        strategy=None if upgrade is None else "SideBySide" if upgrade.side_by_side else "Swap",
        step=upgrade.step if upgrade else None,
        undo_patch=json.dumps(undo, sort_keys=True) if undo else None,
    )


def _history(found: ClusterObservation) -> list[PastRollout]:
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
        for rollout in found.stored.rollouts
        if rollout.outcome and rollout.ended
    ][:REMEMBERED_ROLLOUTS]


def _progress(found: ClusterObservation) -> str | None:
    if found.source and found.source.reason in SOURCE_WORKING and found.source.reason != SOURCE_STARTING:
        return found.source.message
    loads = (replica.report.progress for replica in found.staying if replica.report.busy)
    return next((f"loading layers: {load.percent}%" for load in loads if load.total), None)


def _replica(replica: ReplicaObservation, found: ClusterObservation) -> ReplicaStatus:
    plan, trouble, rebalanced = replica.report.plan, replica.not_ready, replica.report.rebalanced
    draining = found.stored.replicas[replica.index].retiring
    return ReplicaStatus(
        index=replica.index,
        phase="Draining" if draining else trouble[0] if trouble else "Asleep" if replica.asleep else "Ready",
        reason=trouble[1].reason if trouble and not draining else None,
        updated=replica.index in found.updated,
        revision=plan.model.revision if plan else None,
        layers=plan.split if plan and not replica.asleep else None,
        coordinator=replica.coordinator,
        rebalance=RebalanceStatus(**rebalanced.model_dump()) if rebalanced.request else None,
    )


def _shards(replica: ReplicaObservation) -> list[ShardStatus]:
    plan = replica.report.plan
    ring = [shard.name for shard in shards_in(plan.stages if plan else ())]
    pods = {pod.name: pod for pod in replica.pods if pod.role == "shard"}
    names = [name for name in dict.fromkeys([*ring, *pods, *replica.report.health]) if pod_of(name) in pods]
    return [_shard(name, pods[pod_of(name)], replica.report) for name in names]


def _shard(name: str, pod: Pod, report: Report) -> ShardStatus:
    state = report.shards.get(name)
    stage = next((s for s in report.plan.stages if name in s.names), None) if report.plan else None
    team = stage.names if stage else ()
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
        rank=team.index(name) if len(team) > 1 else None,
        planned_memory=format_bytes(stage.memory.total) if stage and stage.memory else None,
        total_memory=format_bytes(state.memory.limit) if state else None,
        health=report.health.get(name),
    )
