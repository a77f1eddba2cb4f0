"""What must hold of a simulated cluster, always or once it is at rest. `clients` checks the tokens."""

import asyncio
import json

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.shard_requests import Caller
from layerline.spec.cluster import KIND, parse_spec
from layerline_coordinator.kv_cache.page_pool import PagePool
from simulation.fakes.layer_caches import Pools

_OPERATOR_FAULTS = ("OperatorError", "InvalidSpec", "StateUnreadable")


class Invariants:
    """Checks each write to the API server, each directive and each report of a control loop as it happens."""

    def __init__(self, cluster):
        self._cluster = cluster
        # For each replica and model, this has an intent and the context that was promised under it.
        self._promises = {}

    def check_directive(self, replica, directive):
        version = self._cluster.version_of(directive.plan.model.revision)
        for plan in (directive.plan, *directive.standbys):
            layers = [layer for stage in plan.stages for layer in stage.layers.indices]
            assert layers == list(range(len(version.profile.layers))), "the layers are not covered once"
            assert plan.sizing.context >= self._promises[replica, version.content][1], "the context dropped"

    def check_report(self, report):
        problem = report.problem
        assert not problem or problem.reason != "InternalError", problem.message
        self.check_steps_in_flight()

    def check_steps_in_flight(self):
        for pod in self._cluster.pods("coordinator"):
            if pod.running and (revisions := pod.process.coordinator.revisions):
                state, scheduler = pod.process.coordinator.describe(), revisions[0].engine.scheduler
                if state.phase == "Serving" and not state.changing_to:
                    assert scheduler.in_flight or not scheduler.running, (
                        "requests run, but no step is in flight"
                    )

    def check_write(self, body, removed):
        if body["kind"] == KIND:
            self._check_status()
        elif body["kind"] == "ConfigMap" and not removed:
            replica = body["metadata"]["name"].rpartition("-")[2]
            if replica.isdecimal() and (decision := json.loads(body["data"]["state.json"])["decision"]):
                self._note_promise(int(replica), decision)

    def _check_status(self):
        """The operator must report no fault of its own, and Ready must mean that the latest spec serves."""
        cluster = self._cluster
        for condition in cluster.status.get("conditions", ()):
            assert condition["reason"] not in _OPERATOR_FAULTS, condition["message"]
        if cluster.phase != "Ready":
            return
        for pod in cluster.pods("shard") + cluster.pods("coordinator"):
            assert pod.leaving or cluster.image(pod.role) in (None, pod.container["image"]), (
                f"it is Ready, but {pod} has the wrong image"
            )
        for pod in cluster.pods("coordinator"):
            if pod.running and not pod.leaving and (version := pod.process.served_version):
                assert version == cluster.requested_version, f"it is Ready, but {pod} serves the wrong model"

    def _note_promise(self, replica, decision):
        target = decision["target"]
        key = replica, target["model"]["content"]
        if decision["intent"] != self._promises.get(key, (None,))[0]:
            # Until the user's change is made, a recovery may keep either the old context or the new.
            pods = [pod for pod in self._cluster.pods("coordinator", replica) if pod.process]
            serving = filter(None, (pod.process.coordinator.describe().plan for pod in pods))
            contexts = [target["sizing"]["context"], *(plan.sizing.context for plan in serving)]
            self._promises[key] = decision["intent"], min(contexts)


async def check_at_rest(cluster):
    """Checks that a converged cluster serves, that nothing more changes, and that nothing is left over."""

    def snapshot():
        states = [pod.process.coordinator.describe() for pod in cluster.pods("coordinator")]
        return [(state.plan, state.epoch) for state in states], cluster.stored_state()

    before = snapshot()
    await cluster.clients.complete([1, 2, 3], 3)
    await asyncio.sleep(6)
    assert snapshot() == before, "the plan changes after Ready"
    assert not cluster.report.busy
    coordinators = cluster.pods("coordinator")
    assert len(coordinators) == cluster.spec.get("replicas", 1), f"the coordinators are {coordinators}"
    assert len(cluster.pods("source")) == 1 and not cluster.pods("puller"), "a pod is left over"
    assert {pod.replica for pod in cluster.pods()} == {pod.replica for pod in coordinators}
    for pod in coordinators:
        _check_no_leaks(pod.process.coordinator, cluster.pods("shard", pod.replica))


def _check_no_leaks(coordinator, shard_pods):
    plan, pools = coordinator.describe().plan, coordinator.served.engine.scheduler.pools
    for group, size in zip(CacheGroup, Pools.of(plan.sizing), strict=True):
        pool = pools.get(group, PagePool())
        assert pool.num_free == pool.size == size, f"pages leak in the page pool of {group.name}"
    for pod in shard_pods:
        shard, layers = pod.process, plan.layers_of(pod.name)
        wanted = [(plan.model.revision, layer) for layer in (layers.indices if layers else ())]
        assert shard.layers == wanted, f"{pod.name} has stray layers"
        for loaded in shard.models.values():
            for layer, cache in loaded.kv.items():
                assert cache.keys() <= pools[loaded.group_of(layer)].cached, f"pages leak on {pod.name}"
        assert shard.describe(Caller()).phase == ("Serving" if layers else "Standby")


def _percent_passed_on(pod):
    return sum(share.percent for share in pod.process.coordinator.traffic.routing.shares)


async def watch_rollouts(cluster, *, availability):
    """Checks, until the run ends, that rollouts keep to `spec.rollout`: to its canary and to its surge.

    With `availability`, it also checks `maxUnavailable`, which holds only while no pod fails.
    """
    policy, promoted, replica_counts = parse_spec(cluster.spec).rollout, {cluster.first_version}, set()
    while True:
        replica_counts.add(cluster.spec["replicas"])
        ready = [pod for pod in cluster.pods("coordinator") if pod.running and pod.process.ready]
        if policy.canary:
            if cluster.spec["rollout"]["canary"].get("promoted", 0) == cluster.rollout_number:
                promoted.add(cluster.requested_version)
            # The canary of an earlier edit may stay for a while, and must then pass every request on.
            answering = [pod for pod in ready if _percent_passed_on(pod) < 100]
            for version in {pod.process.served_version for pod in answering} - promoted:
                replicas = {pod.replica for pod in answering if pod.process.served_version == version}
                assert len(replicas) == 1, f"version {version.number} is served beyond its canary"
        if len(replica_counts) == 1:  # Scaling up again does not wait for a replica that drains.
            replicas = {pod.replica for pod in cluster.pods("shard") + cluster.pods("coordinator")}
            assert len(replicas) <= max(replica_counts) + policy.max_surge, "the surge is too large"
        if availability:
            available = {pod.replica for pod in ready if not pod.process.coordinator.would_hold}
            assert len(available) >= min(replica_counts) - policy.effective_max_unavailable, (
                "too many replicas are unavailable"
            )
        await asyncio.sleep(0.25)
