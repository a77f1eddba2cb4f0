"""Which edits and which releases of the operator change a replica's template, and so replace pods."""

from types import SimpleNamespace

from layerline.spec.cluster import parse_spec
from layerline_operator.manifests.shard_pod import shard_body
from layerline_operator.policy.replica_goal import ReplicaGoal
from layerline_operator.state import replica_template
from support.fake_kube import CLUSTER
from support.operator_inputs import (
    FIRST,
    SECOND,
    template_with,
)
from support.planning import LOCATION


def images_of(built):
    coordinator = built.coordinator(CLUSTER, 0, built.spec.security)
    return [pod.image for pod in (coordinator, *built.shards(CLUSTER, 0).values())]


def test_thread_limits_start_no_rollout_and_leave_the_revision_alone():
    plain = template_with(FIRST)
    limited = template_with(FIRST, plain, runtime={"prefillThreads": 6, "decodeThreads": 2})
    assert limited == plain
    assert limited.served(LOCATION).revision == LOCATION.content


def test_thread_limits_stay_in_the_revision_until_the_pods_of_the_first_release_are_replaced():
    runtime, today = {"prefillThreads": 6, "decodeThreads": 2}, template_with(FIRST)
    bodies = {group: body | {"metadata": {}} for group, body in today.bodies.items()}
    old = replica_template.ReplicaTemplate(
        model=today.model, choices=today.choices | {"runtime": runtime}, bodies=bodies
    )
    assert template_with(SECOND, old, runtime=runtime) == old
    # Release 0.1.0 computes this suffix.
    assert old.served(LOCATION).revision == f"{LOCATION.content}+7278e05e"
    assert (
        template_with(SECOND, old, runtime={"decodeThreads": 3}).served(LOCATION).options.decode_threads == 3
    )
    assert template_with(SECOND, runtime=runtime).served(LOCATION).revision == LOCATION.content


def test_a_release_with_other_images_and_other_pods_changes_nothing_unasked(monkeypatch):
    running, body = template_with(FIRST), shard_body
    monkeypatch.setattr(
        replica_template, "shard_body", lambda *arguments: body(*arguments) | {"new": "field"}
    )
    assert template_with(SECOND, running) == running
    assert template_with(SECOND, running, model={"uri": "hf://org/other"}).bodies == running.bodies
    assert template_with(FIRST).id != running.id


def test_only_the_pods_that_an_edit_replaces_get_the_new_release_and_undoing_it_brings_the_old_back():
    running = template_with(FIRST)
    edited = template_with(
        SECOND, running, shards=[{"name": "a"}, {"name": "b", "nodeSelector": {"disk": "ssd"}}]
    )
    assert images_of(edited) == ["operator:1", "shard:1", "shard:2"]
    assert template_with(SECOND, edited, running) == running


def test_a_step_of_256_tokens_limits_gpus_without_a_rollout():
    gpus = {"shards": [{"name": "a", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}
    template = template_with(FIRST, **gpus)
    assert template_with(FIRST, **gpus, limits={"maxStepTokens": 256}) == template
    stored, state = SimpleNamespace(blueprints={"one": template}), SimpleNamespace(blueprint="one")
    for limits, tokens in ({}, None), ({"maxStepTokens": 256}, 256), ({"maxStepTokens": 512}, None):
        spec = parse_spec(template.choices | {"limits": limits})
        assert ReplicaGoal(spec, stored, state, None, False, (), {}).limits.step_tokens == tokens


def test_only_edits_that_affect_a_plan_an_output_or_a_pod_change_the_template():
    fields = {"replicas": 3, "rollout": {"paused": True}, "service": {"idleTimeoutSeconds": 5}}
    spelt_out = {"shards": [{"name": "a", "count": 1}, {"name": "b"}], "limits": {"maxStepTokens": 256}}
    token = {"model": {"uri": "hf://org/repo", "tokenSecretRef": {"name": "hub", "key": "token"}}}
    assert template_with(FIRST, **fields, **spelt_out, **token).id == template_with(FIRST).id
    assert template_with(FIRST, cache={"keyType": "q8_0"}).id != template_with(FIRST).id
    engine_options = {"cache": {"prefixes": False}, "runtime": {"speculation": {"maxGuesses": 0}}}
    assert template_with(FIRST, **engine_options) == template_with(FIRST)
    api = {"limits": {"maxBatchSize": 2, "maxInputTokens": 9}, "runtime": {"structuredOutput": False}}
    assert template_with(FIRST, **api) == template_with(FIRST)
    keyed = template_with(FIRST, security={"stateKeySecretRef": {"name": "a", "key": "b"}})
    assert keyed == template_with(FIRST)
    assert template_with(FIRST, parallelism={"objective": "latency"}).intent != template_with(FIRST).intent
