"""What the operator remembers, in ConfigMaps that this release or an earlier one wrote."""

import json
from pathlib import Path

import pytest

from layerline.errors import LayerlineError
from layerline.spec.cluster import parse_spec
from layerline_operator.children.state_store import StateStore
from layerline_operator.manifests.base_pod import OperatorConfig
from layerline_operator.policy import rollout
from layerline_operator.state.records import ReplicaState, StoredCluster, StoredReplica
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER, FakeKube

REPLICA_SAMPLE = Path(__file__).parents[2] / "core/protocol/samples/stored_replica.json"


async def store_with(text, name="smol-plan"):
    kube = FakeKube()
    await kube.apply(CLUSTER.child("v1", "ConfigMap", name) | {"data": {"state.json": text}})
    return kube, StateStore(CLUSTER, kube.children)


async def test_a_rollout_survives_the_config_map():
    # These keys are also those of an assignment in a plan of version 1.
    group = {"name": "a", "count": 2, "nodeSelector": {"shard": "a", "address": "b"}}
    spec = parse_spec({"model": {"uri": "hf://org/repo"}, "shards": [group]})
    template = build_replica_template(CLUSTER, spec, OperatorConfig("operator:1", "shard:1"))
    stored = rollout.begin(
        StoredCluster(replicas={3: ReplicaState(blueprint=template.id)}), spec, template, "t"
    )
    store = StateStore(CLUSTER, FakeKube().children)
    await store.save(stored)
    loaded = await store.load()
    assert (loaded, loaded.target.id, loaded.target.spec) == (stored, template.id, spec)


async def test_plans_too_large_for_a_config_map_are_packed():
    kube, store = await store_with(REPLICA_SAMPLE.read_text(), "smol-plan-0")
    decision = (await store.load_replica(0)).decision
    directive = decision.directive.model_copy(update={"standbys": decision.directive.standbys * 500})
    large = StoredReplica(decision=decision.model_copy(update={"directive": directive}))
    await store.save_replica(1, large)
    assert len(json.dumps(kube.objects["ConfigMap", "smol-plan-1"])) < 1 << 20 < len(large.model_dump_json())
    assert await store.load_replica(1) == large
    await store.forget_replica(1)
    assert await store.load_replica(1) == StoredReplica()


@pytest.mark.parametrize(
    "text", ['{"version": 4}', '{"version": 2, "stable": "gone"}', '{"version": 1}', "[]", "{", ""]
)
async def test_a_later_or_a_damaged_state_is_refused_and_left_alone(text):
    kube, store = await store_with(text)
    with pytest.raises(LayerlineError, match="cannot read the ConfigMap smol-plan"):
        await store.load()
    assert [body["data"]["state.json"] for body in kube.objects.values()] == [text]


async def test_version_2_loses_its_keys_to_the_spec_and_keeps_its_pods():
    """Release 6327d47 wrote the sample, after it had rolled back an edit that changed only the Secret."""
    sample = json.loads((Path(__file__).parent / "samples/state-2.json").read_text())
    _, store = await store_with(json.dumps(sample["state"]))
    stored, specs = await store.load(), [parse_spec(spec) for spec in sample["specs"]]
    assert [stored.desired.coordinator(CLUSTER, 0, s.security).version for s in specs] == sample[
        "coordinators"
    ]
    assert "api-keys" not in stored.model_dump_json()

    built = build_replica_template(
        CLUSTER, specs[1], OperatorConfig("operator:2", "shard:2"), rollout.templates_to_reuse(stored)
    )
    stored = rollout.begin(stored, specs[1], built, "t")
    assert (stored.rollout.number, stored.rollout.failure) == (2, None)
    assert (
        stored.blueprints.keys() == {stored.stable} == {state.blueprint for state in stored.replicas.values()}
    )
    assert rollout.undo_patch(stored, specs[1]) == []
