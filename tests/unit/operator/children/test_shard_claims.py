"""How the claims of `ClaimPerShard` pass from pod to pod, and when they are deleted."""

import asyncio
import copy
from datetime import UTC, datetime, timedelta

import pytest

from layerline_operator.children.shard_claims import ShardClaims
from support.fake_kube import CLUSTER
from support.operator_inputs import (
    pod_with_storage,
    spec_with_storage,
    weights_volume,
)

PER_SHARD = {"type": "ClaimPerShard", "size": "10Gi"}


class FakeApiServer:
    """Stores pods and claims. A claim binds once a pod has started with it."""

    def __init__(self):
        self.objects = {"Pod": {}, "PersistentVolumeClaim": {}}
        self.pods, self.claims = self.objects.values()

    async def select(self, kind, namespace, labels):
        found = self.objects[kind].values()
        return [copy.deepcopy(body) for body in found if labels.items() <= body["metadata"]["labels"].items()]

    async def create(self, body):
        await asyncio.sleep(0)
        body["metadata"]["creationTimestamp"] = f"{len(self.objects[body['kind']]):04}"
        self.objects[body["kind"]][body["metadata"]["name"]] = body
        return body

    async def delete(self, kind, namespace, name, grace_seconds=None):
        del self.objects[kind][name]

    async def start(self, suffix, storage=PER_SHARD, avoid=()):
        """Starts a pod, and returns the name of its claim.

        Each call uses a new operator, which knows only what the API server does.
        """
        pod = await ShardClaims(self, CLUSTER).create_pod(pod_with_storage(storage, suffix), avoid)
        pod["spec"]["nodeName"], pod["status"] = f"node-{suffix}", {"phase": "Running"}
        name = weights_volume(pod)["persistentVolumeClaim"]["claimName"]
        self.claims[name]["status"] = {"phase": "Bound"}
        return name

    def leave(self, suffix):
        self.pods[f"smol-a-{suffix}"]["metadata"]["deletionTimestamp"] = "now"

    async def delete_unusable(self, storage=PER_SHARD, **fields):
        await ShardClaims(self, CLUSTER).delete_unusable(spec_with_storage(storage, **fields))
        return set(self.claims)


async def test_a_replacement_takes_over_the_claim_of_the_pod_that_leaves():
    api = FakeApiServer()
    first, second, third = [await api.start(suffix) for suffix in "pqr"]
    assert len({first, second, third}) == 3
    assert all(CLUSTER.owns(claim) for claim in api.claims.values())
    assert api.claims[first]["spec"] == {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "10Gi"}},
    }
    del api.pods["smol-a-p"]
    api.leave("r")
    assert [await api.start(suffix) for suffix in "st"] == [third, first]
    assert await api.start("u") not in (first, second, third)


async def test_pods_that_are_made_at_once_get_a_claim_each():
    api = FakeApiServer()
    await api.start("p")
    api.leave("p")
    claims = ShardClaims(api, CLUSTER)
    pods = await asyncio.gather(
        *(claims.create_pod(pod_with_storage(PER_SHARD, suffix), ()) for suffix in "qr")
    )
    assert weights_volume(pods[0]) != weights_volume(pods[1])


async def test_a_claim_of_another_size_or_on_a_node_to_avoid_is_not_taken_over():
    api = FakeApiServer()
    first = await api.start("p")
    api.leave("p")
    assert await api.start("q", PER_SHARD | {"size": "20Gi"}) != first
    assert await api.start("r", avoid=["node-p"]) != first


async def test_claims_go_when_the_spec_has_no_use_for_them():
    api = FakeApiServer()
    first, second, third = [await api.start(suffix) for suffix in "pqr"]
    del api.pods["smol-a-p"], api.pods["smol-a-q"]
    assert await api.delete_unusable(count=1, replicas=3) == {first, second, third}
    assert await api.delete_unusable(count=2) == {first, third}
    assert await api.delete_unusable({}) == {third}
    del api.pods["smol-a-r"]
    assert await api.delete_unusable(replicas=0) == set()


@pytest.mark.parametrize(
    "condition,seconds,given_up",
    [
        ({"reason": "Unschedulable", "message": "didn't match PersistentVolume's node affinity"}, 60, True),
        ({"reason": "Unschedulable", "message": "1 node(s) had volume node affinity conflict"}, 0, False),
        ({"reason": "Unschedulable", "message": "2 Insufficient nvidia.com/gpu"}, 600, False),
        ({"type": "PodReadyToStartContainers"}, 700, True),
        ({"type": "PodReadyToStartContainers"}, 300, False),
    ],
)
async def test_an_inherited_claim_that_holds_a_pod_up_is_given_up(condition, seconds, given_up):
    api = FakeApiServer()
    inherited = await api.start("p")
    del api.pods["smol-a-p"]
    _, new = await api.start("q"), await api.start("r")
    since = (datetime.now(UTC) - timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    stuck = {"type": "PodScheduled", "status": "False", "lastTransitionTime": since} | condition
    for pod in api.pods.values():
        pod["status"] = {"phase": "Pending", "conditions": [stuck]}
    assert await api.delete_unusable(count=2) == ({new} if given_up else {inherited, new})
    assert ("smol-a-q" not in api.pods) == given_up
