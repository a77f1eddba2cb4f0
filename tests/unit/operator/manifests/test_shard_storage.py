import asyncio
import copy
from datetime import UTC, datetime, timedelta

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.model_location import ModelOptions
from layerline.spec.cluster import parse_spec
from layerline_operator.children.shard_claims import ShardClaims
from layerline_operator.kube.cluster_ref import ClusterRef
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.manifests.pod_template import pod_template
from layerline_operator.manifests.shard_pod import shard_body

CLUSTER = ClusterRef("team", "smol", "uid-1")
GIB, OTHER = 1 << 30, 128 << 20
PER_SHARD = {"type": "ClaimPerShard", "size": "10Gi"}


def spec_with(storage, replicas=1, **group):
    fields = {"model": {"uri": "hf://org/repo"}, "shards": [{"name": "a", **group}], "replicas": replicas}
    return parse_spec(fields | {"cache": {"storage": storage}})


def pod_for(storage, suffix="x", **group):
    spec = spec_with(storage, **group)
    body = shard_body(CLUSTER, spec, spec.shards[0], OperatorConfig("operator", "shard"))
    return pod_template(CLUSTER, "shard", "a", body).pod(suffix)


def flags(pod):
    return [word for word in pod["spec"]["containers"][0]["args"] if "cache" in word]


def volume(pod):
    return next((volume for volume in pod["spec"]["volumes"] if volume["name"] == "weights"), None)


@pytest.mark.parametrize(
    "storage,limits,requested,bound",
    [
        ({}, {}, None, None),
        ({}, {"memory": "4Gi"}, 4 * GIB + OTHER, 12 * GIB),
        ({}, {"memory": "4Gi", "nvidia.com/gpu": 1}, 4 * GIB + OTHER, None),
        ({"size": "20Gi"}, {"memory": "4Gi"}, 20 * GIB + OTHER, 20 * GIB),
        ({"size": "20Gi"}, {"ephemeral-storage": "8Gi"}, None, 8 * GIB - OTHER),
        ({}, {"memory": "512m"}, None, None),
    ],
)
def test_an_empty_dir_is_requested_and_bounded_below_what_would_evict_the_pod(
    storage, limits, requested, bound
):
    pod = pod_for(storage, resources={"limits": limits})
    resources = pod["spec"]["containers"][0]["resources"]
    assert (resources["limits"], resources["requests"].get("ephemeral-storage")) == (limits, requested)
    assert volume(pod) == {"name": "weights", "emptyDir": {}}
    assert flags(pod) == [
        "--cache-dir=/weights",
        "--cache-keep-free=16",
        *[f"--cache-size={bound}"] * bool(bound),
    ]


def test_the_other_kinds_of_storage():
    shared = pod_for({"type": "SharedClaim", "claimName": "all", "size": "1Gi"})
    assert volume(shared)["persistentVolumeClaim"] == {"claimName": "all"}
    assert flags(shared) == ["--cache-dir=/weights", "--cache-keep-free=0", f"--cache-size={GIB}"]
    assert shared["spec"]["securityContext"].items() >= {"fsGroup": 65532, "runAsNonRoot": True}.items()
    on_host = pod_for({"type": "HostPath", "path": "/mnt/nvme", "keepFreePercent": 0})
    assert volume(on_host)["hostPath"] == {"path": "/mnt/nvme", "type": "Directory"}
    assert flags(on_host) == ["--cache-dir=/weights", "--cache-keep-free=0"]
    none = pod_for({"type": "None"})
    assert (volume(none), flags(none)) == (None, ["--no-cache"])


@pytest.mark.parametrize(
    "storage,message",
    [
        ({"type": "ClaimPerShard"}, "ClaimPerShard needs it"),
        ({"type": "SharedClaim"}, "SharedClaim needs it"),
        ({"claimName": "all"}, "claimName is for type SharedClaim"),
        ({"path": "/mnt"}, "path is for type HostPath"),
        ({"type": "None", "size": "1Gi"}, "size is for type"),
        ({"size": "lots"}, "such as 40Gi"),
        ({"size": 40}, "at least 1Mi"),
    ],
)
def test_a_setting_that_would_have_no_effect_is_refused(storage, message):
    with pytest.raises(LayerlineError, match=message):
        spec_with(storage)


def test_options_reach_the_model_and_their_defaults_change_no_revision():
    def options(**fields):
        return parse_spec({"model": {"uri": "hf://o/r"}, "shards": [{"name": "a"}], **fields}).model_options()

    assert options() == options(cache={"keyType": "f16"}, runtime={"mmap": False}) == ModelOptions()
    chosen = options(cache={"keyType": "q8_0", "valueType": "q4_0"}, runtime={"mmap": True})
    assert chosen == ModelOptions(key_type="q8_0", value_type="q4_0", mmap=True)
    assert options(runtime={"mlock": True}) == ModelOptions(mlock=True)
    with pytest.raises(LayerlineError, match="choose one"):
        options(runtime={"mmap": True, "mlock": True})


class Site:
    """The API server's part, with claims that bind once a pod has them."""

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
        """By a new operator each time, which knows only what the API server does."""
        pod = await ShardClaims(self, CLUSTER).create_pod(pod_for(storage, suffix), avoid)
        pod["spec"]["nodeName"], pod["status"] = f"node-{suffix}", {"phase": "Running"}
        name = volume(pod)["persistentVolumeClaim"]["claimName"]
        self.claims[name]["status"] = {"phase": "Bound"}
        return name

    def leave(self, suffix):
        self.pods[f"smol-a-{suffix}"]["metadata"]["deletionTimestamp"] = "now"

    async def delete_unusable(self, storage=PER_SHARD, **fields):
        await ShardClaims(self, CLUSTER).delete_unusable(spec_with(storage, **fields))
        return set(self.claims)


async def test_a_replacement_takes_over_the_claim_of_the_pod_that_leaves():
    site = Site()
    first, second, third = [await site.start(suffix) for suffix in "pqr"]
    assert len({first, second, third}) == 3
    assert all(CLUSTER.owns(claim) for claim in site.claims.values())
    assert site.claims[first]["spec"] == {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "10Gi"}},
    }
    del site.pods["smol-a-p"]
    site.leave("r")
    assert [await site.start(suffix) for suffix in "st"] == [third, first]
    assert await site.start("u") not in (first, second, third)


async def test_pods_that_are_made_at_once_get_a_claim_each():
    site = Site()
    await site.start("p")
    site.leave("p")
    claims = ShardClaims(site, CLUSTER)
    pods = await asyncio.gather(*(claims.create_pod(pod_for(PER_SHARD, suffix), ()) for suffix in "qr"))
    assert volume(pods[0]) != volume(pods[1])


async def test_a_claim_of_another_size_or_on_a_node_to_avoid_is_not_taken_over():
    site = Site()
    first = await site.start("p")
    site.leave("p")
    assert await site.start("q", PER_SHARD | {"size": "20Gi"}) != first
    assert await site.start("r", avoid=["node-p"]) != first


async def test_claims_go_when_the_spec_has_no_use_for_them():
    site = Site()
    first, second, third = [await site.start(suffix) for suffix in "pqr"]
    del site.pods["smol-a-p"], site.pods["smol-a-q"]
    assert await site.delete_unusable(count=1, replicas=3) == {first, second, third}
    assert await site.delete_unusable(count=2) == {first, third}
    assert await site.delete_unusable({}) == {third}
    del site.pods["smol-a-r"]
    assert await site.delete_unusable(replicas=0) == set()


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
    site = Site()
    inherited = await site.start("p")
    del site.pods["smol-a-p"]
    _, new = await site.start("q"), await site.start("r")
    since = (datetime.now(UTC) - timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")
    stuck = {"type": "PodScheduled", "status": "False", "lastTransitionTime": since} | condition
    for pod in site.pods.values():
        pod["status"] = {"phase": "Pending", "conditions": [stuck]}
    assert await site.delete_unusable(count=2) == ({new} if given_up else {inherited, new})
    assert ("smol-a-q" not in site.pods) == given_up
