"""From a seed, this makes a cluster, its clients and a schedule of faults, and runs them to convergence."""

import asyncio
import random
from dataclasses import dataclass

from layerline.protocol.plan import PAGE_TOKENS
from simulation import faults
from simulation.clock import now
from simulation.cluster import ClusterConfig, shard_group, simulate
from simulation.fakes import model
from simulation.fakes.kubelet import CRASHING_IMAGE, MISSING_IMAGE
from simulation.fakes.model import LAYER_BYTES, MIB
from simulation.invariants import check_at_rest, watch_rollouts

# A shard needs this much beside its layers: for its process, headroom, workspace, embedding and head.
_OVERHEAD_BYTES = 235 * MIB
# A pod's failure can make a rollout of a good spec fail for these reasons.
_FAULT_REASONS = (
    "UpgradeInterrupted",
    "ModelDoesNotFit",
    "ProgressDeadlineExceeded",
    "CrashLoop",
    "SourceUnavailable",
)


@dataclass
class RandomConfig(ClusterConfig):
    """A random cluster, with what the faults must know so as to make only edits that can work."""

    min_count: int = 1  # With so many pods in the first group, the model still fits.
    affordable_tokens: int = 0  # A KV pool of this size fits even then.
    roomy: bool = False  # Any one shard could hold everything, and the KV pool is never full.


def run_faults(seed, *, upgrading=False, ranks=1, kind=None):
    """Runs random faults on one replica, optionally during model upgrades. Returns the log of the run.

    `kind` is one of `model.KINDS`, in place of the seed's.
    """
    rng = random.Random(seed)
    config, planned = _random_config(rng, ranks, kind or _kind_of(seed)), rng.random() < 0.3
    kinds = faults.PLANNED if planned else faults.PLANNED + 2 * (faults.POD_FAULTS + faults.OPERATOR_FAULTS)
    first = None
    if upgrading:
        first = rng.choice([faults.upgrade_model, faults.upgrade_model, faults.upgrade_to_bad_model])
        kinds += faults.MODEL_EDITS * (1 if planned else 2)

    async def scenario(cluster):
        struck = await _strike(cluster, rng, first, kinds, max_gap=8)
        if not upgrading:
            _check_costs(cluster, struck)

    return _run(config, scenario, seed)


def run_rollout(seed):
    """Runs a rollout across replicas, with more edits and faults of the operator. Returns the run's log.

    In half of the seeds, pods fail too. The others must also keep to `maxUnavailable`.
    """
    rng = random.Random(seed)
    strategy = rng.choice([{}, {}, {"maxSurge": 1}, {"maxSurge": 1, "maxUnavailable": 1}])
    canary = {"canary": {"percent": rng.choice([10, 50])}} if rng.random() < 0.5 else {}
    count, layers = rng.choice([1, 2, 2]), 4
    memory = _memory_for(layers / count * rng.choice([1, 2.5]), 128 * (64 << 10))
    spec = {"replicas": rng.choice([2, 2, 3]), "shards": [shard_group("a", count, memory)]}
    spec |= {"limits": {"maxTotalTokens": 96}, "rollout": strategy | canary}
    profile = model.profile(layers, 128, 64 << 10, kind=_kind_of(seed))
    config, planned = RandomConfig(_for_windows(spec, profile), profile), rng.random() < 0.5
    kinds = faults.ROLLOUT_EDITS + 2 * (faults.restart_operator, *faults.OPERATOR_FAULTS)
    if not planned:
        kinds += (*faults.POD_FAULTS, faults.evict, faults.evict_coordinator)

    async def scenario(cluster):
        cluster.spawn(watch_rollouts(cluster, availability=planned))
        await _strike(cluster, rng, rng.choice(faults.ROLLOUT_STARTS), kinds, max_gap=12)

    return _run(config, scenario, seed)


def _run(config, scenario, seed):
    async def logged(cluster):
        await scenario(cluster)
        return cluster.log

    config.overlaps, config.mixed_releases = seed % 3 == 1, seed % 7 == 3
    try:
        return simulate(config, logged, seed)
    except Exception as error:
        error.add_note(f"{config.spec}\nrun it again with LAYERLINE_SIMULATION_SEED={seed}")
        raise


def _kind_of(seed):
    """Every other model has only full attention, and the rest take turns among the other kinds."""
    full, *others = model.KINDS
    return others[seed // 2 % len(others)] if seed % 2 else full


def _for_windows(spec, profile):
    """Returns the spec with so few sequences at once that a tiny model's windows get a pool of their own."""
    return spec | {"limits": spec["limits"] | {"maxBatchSize": 3}} if profile.window else spec


def _random_config(rng, ranks, kind):
    """With tensor parallelism, `ranks` shards take the place of each one."""
    layers, tied = rng.randint(4, 9), rng.random() < 0.5
    spec = {"limits": {"maxStepTokens": rng.choice([16, 32, 64])}}
    if rng.random() < 0.7:  # The KV pool is then so small that requests are preempted.
        context, token_bytes, tokens, roomy = 128, 64 << 10, rng.choice([96, 160]), False
        spec["limits"]["maxTotalTokens"] = 96
        spec["cache"] = {"tokens": rng.choice([None, tokens])}
    else:
        context, token_bytes, tokens, roomy = 8192, 2 << 10, 4096, rng.random() < 0.6
    profile = model.profile(layers, context, token_bytes, tied, kind)

    min_count, others = rng.randint(1 + roomy, 3), rng.randint(0, 1)
    share = 2 * layers if roomy else -(-layers // (min_count + others)) * rng.choice([1, 1, 1.2, 1.6, 2])
    memory = _memory_for(share, tokens * token_bytes)
    count, spares = min_count + rng.randint(0, 1), rng.choice([0, 0, 1])
    spec["shards"], speeds = [shard_group("a", count * ranks, memory, spares=spares)], {}
    if others:
        spec["shards"].append(shard_group("b", ranks, int(memory * rng.uniform(1, 1.5))))
        speeds["b"] = rng.choice([0.5, 1, 2])
    # A shared host has an equal share for each pod, even while one pod more is on its way out.
    shared_memory = (min_count + 2 + others + spares) * ranks * memory
    return RandomConfig(
        spec if roomy else _for_windows(spec, profile),
        profile.model_copy(update={"ranks": ranks}),
        num_nodes=rng.randint(2, 4),
        speeds=speeds,
        shared_memory=shared_memory if rng.random() < 0.1 else None,
        min_count=min_count * ranks,
        affordable_tokens=tokens,
        roomy=roomy,
    )


def _memory_for(layers, kv_bytes_per_layer):
    return int(1.02 * (layers * (LAYER_BYTES + kv_bytes_per_layer) + _OVERHEAD_BYTES))


async def _strike(cluster, rng, first, kinds, max_gap):
    """Lets faults strike under load, waits until the cluster has converged, and returns those faults.

    They are `first`, if there is one, and then a few of `kinds`, up to `max_gap` seconds apart.
    """
    cluster.clients.start(rng.randint(1, 5))
    struck = []

    def strike(fault):
        if pods := [pod for pod in cluster.pods() if pod.running and not pod.leaving]:
            pod = rng.choice(pods)
            cluster.note(f"{fault.__name__} {pod}")
            fault(cluster, pod)
            struck.append(fault)

    if first:
        strike(first)
    for _ in range(rng.randint(1, 5)):
        # A fault often comes close behind the last, so that it meets a recovery or a move.
        await asyncio.sleep(rng.uniform(0, rng.choice([0.5, 2, max_gap])))
        strike(rng.choice(kinds))
    await asyncio.sleep(rng.uniform(1, 4))
    await _converge(cluster, disturbed=any(fault in faults.POD_FAULTS for fault in struck))
    return struck


async def _converge(cluster, *, disturbed):
    """Does what the resource's owner would do until it is Ready, and checks that it then stays at rest.

    The clients go on until the last rollout has ended. `disturbed` says that a pod has failed or was cut off.
    """
    # Otherwise the last request's steps could rightly tip a slow shard over the threshold.
    cluster.edit(rebalance={"enabled": False})
    await cluster.until(lambda: _faults_have_passed(cluster), "gets over its faults")
    fits = await _finish_rollouts(cluster, disturbed=disturbed)
    await cluster.clients.stop()
    assert disturbed or not cluster.clients.num_refused_connections, "the Service has no endpoint"
    if not fits:
        await cluster.clients.complete([1, 2, 3], 3)
        return
    await cluster.until_reported(lambda: cluster.phase == "Ready" and _has_all_pods(cluster), "turns Ready")
    await cluster.until_ready()
    await check_at_rest(cluster)
    for pod in cluster.pods("coordinator"):
        plan, tokens = pod.process.coordinator.describe().plan, cluster.spec.get("cache", {}).get("tokens")
        if tokens and not _ran_out_of_memory(cluster):
            assert plan.sizing.pages * PAGE_TOKENS == tokens, "the pool stays shrunk"


async def _finish_rollouts(cluster, *, disturbed):
    """Promotes canaries, undoes a bad edit, and retries a good one that a fault made fail.

    Returns False if a shard has run out of memory and the spec therefore rightly no longer fits.
    """
    for retry in range(1, 6):
        await cluster.until_reported(
            lambda: cluster.rollout_phase in ("Complete", "RolledBack", "Canary"), "ends the rollout"
        )
        phase, reason = cluster.rollout_phase, cluster.condition("Ready")["reason"]
        bad_images = [
            r for r in ("shard", "coordinator") if cluster.image(r) in (MISSING_IMAGE, CRASHING_IMAGE)
        ]
        if cluster.requested_version.flaw or bad_images:
            assert phase == "RolledBack", "a bad edit is not rolled back"
            assert not cluster.version_of(cluster.status["revision"]).flaw, "a bad model serves"
            cluster.request_version(cluster.version_of(cluster.status["revision"]))
            for role in bad_images:
                cluster.set_image(role, None)
        elif phase == "Canary":
            faults.promote_canary(cluster, None)
        elif reason == "ModelDoesNotFit" and _ran_out_of_memory(cluster):
            return False
        elif phase == "RolledBack":
            assert disturbed and reason in _FAULT_REASONS, f"a good edit is rolled back: {reason}"
            cluster.edit(rollout={"retry": retry})
        else:
            return True
    raise AssertionError("a good edit is never rolled out")


def _faults_have_passed(cluster):
    frozen = any(pod.process and pod.process.silent for pod in cluster.pods())
    return (
        cluster.network.healed
        and now() >= cluster.api.flaky_until
        and cluster.operator.alive
        and not (frozen or "paused" in cluster.spec["rollout"])
    )


def _has_all_pods(cluster):
    """A shard that has been set aside for flapping will be taken back, which changes the plan once more."""
    pods, loops = cluster.kubelet.pods.values(), cluster.operator.control_loops
    return len(pods) == len(cluster.api.list("Pod")) and all(
        pod.running and not pod.leaving and not any(loop.has_set_aside(pod.name) for loop in loops)
        for pod in pods
    )


def _ran_out_of_memory(cluster):
    return any(pod.oom_kills for pod in cluster.pods())


def _check_costs(cluster, struck):
    """A single fault must make no survivor load its layers again, and planned ones must recompute no KV."""
    if len(struck) == 1 and struck[0] not in (faults.flap, faults.lose_node):
        assert not cluster.reloads, f"survivors reload {cluster.reloads}"
    if all(fault in faults.PLANNED for fault in struck):
        if cluster.config.roomy:
            assert not cluster.state.counters.recomputed_tokens, "a planned move recomputes"
        if faults.evict not in struck and faults.scale_shards not in struck:
            assert not cluster.num_recompute_steps, "a planned move rebuilds KV"
