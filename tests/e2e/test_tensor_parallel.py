"""Tensor degree 2, alone and with two stages. The model is a tiny one: small SmolLM2s have odd heads."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from e2e.harness.kubectl import kubectl, until
from e2e.harness.resource import group, split
from support.tiny import write_with_draft

COMMON = {"cache": {"tokens": 8192}, "recovery": {"detectionSeconds": 3}, "rebalance": {"enabled": False}}
# Given the same text, two ranks must choose at least this share of the unsplit model's greedy tokens.
AGREEMENT = 0.9
PROMPTS = [f"{index} {'abcdefgh'[index % 8] * index}" for index in range(40)]


def complete(client, prompt, tokens, **options):
    extra = {"ignore_eos": True}
    return client.completions.create(
        model="any", prompt=prompt, max_tokens=tokens, extra_body=extra, **options
    )


def first_tokens(resource):
    with resource.client() as client:
        return [complete(client, prompt, 1, temperature=0).choices[0].text for prompt in PROMPTS]


def long_answers(resource, fault=lambda: None):
    def stream(seed):
        text = ""
        for chunk in complete(client, "abc", 700, temperature=1.0, seed=seed, stream=True):
            text += chunk.choices[0].text
            begun[seed].set()
        return text

    begun = [Event() for _ in range(4)]
    with resource.client() as client, ThreadPoolExecutor(len(begun)) as pool:
        streams = [pool.submit(stream, seed) for seed in range(len(begun))]
        until("the streams to begin", lambda: all(map(Event.is_set, begun)), pause=0.01)
        fault()
        return [one.result() for one in streams]


def ranks(status):
    return [shard.get("rank") for shard in status["shards"] if "layers" in shard]


@pytest.fixture(scope="module")
def model(site, tmp_path_factory):
    path, _ = write_with_draft(tmp_path_factory.mktemp("models"), layers=24, hidden=256, context=1024)
    return {"uri": site.upload(path)}


@pytest.fixture(scope="module")
def two_shards(create, model):
    resource = create("ranks", model=model, shards=[group("cpu", "500Mi", count=2)], **COMMON)
    resource.await_ready()
    return resource


def assert_survives_a_kill(resource, position, expected):
    victim, before = resource.stages()[position], resource.cluster_view()["counters"]
    assert long_answers(resource, lambda: resource.signal(victim, "SIGKILL")) == expected
    assert resource.cluster_view()["counters"]["recomputed_tokens"] > before["recomputed_tokens"]


@pytest.mark.long
def test_degree_two_agrees_with_the_unsplit_model_and_survives_a_killed_rank(two_shards):
    unsplit = first_tokens(two_shards)
    assert len(set(unsplit)) > 5

    two_shards.apply(parallelism={"tensor": 2}).await_ready(lambda status: ranks(status) == [0, 1])
    agreed = sum(ours == theirs for ours, theirs in zip(first_tokens(two_shards), unsplit, strict=True))
    assert agreed >= AGREEMENT * len(PROMPTS)
    assert_survives_a_kill(two_shards, 1, long_answers(two_shards))


@pytest.mark.long
def test_two_stages_of_degree_two_repeat_one_stage_and_survive_a_killed_rank(two_shards):
    resource = two_shards.apply(parallelism={"tensor": 2})
    resource.await_ready(lambda status: ranks(status) == [0, 1])
    tokens, expected = first_tokens(resource), long_answers(resource)

    resource.apply(shards=[group("cpu", "500Mi", count=4)])
    status = resource.await_ready(lambda status: ranks(status) == [0, 1, 0, 1])
    assert len(split(status)) == 2
    assert first_tokens(resource) == tokens
    assert_survives_a_kill(resource, 2, expected)
    resource.await_ready(lambda status: ranks(status) == [0, 1, 0, 1])


@pytest.mark.long
def test_two_devices_of_one_pod_are_a_group_and_move_to_its_replacement(create, model):
    """The CPU, named twice, stands for two GPUs."""
    container = {"name": "shard", "env": [{"name": "LAYERLINE_DEVICE", "value": "cpu cpu"}]}
    shards = [group("two", "1Gi", podTemplate={"spec": {"containers": [container]}})]
    resource = create("devices", model=model, shards=shards, parallelism={"tensor": 2}, **COMMON)
    status, (pod,) = resource.await_ready(), resource.pods("shard")
    assert [(s["name"], s["pod"], s["rank"]) for s in status["shards"]] == [
        (pod, pod, 0),
        (f"{pod}/1", pod, 1),
    ]
    assert status["readyShards"] == "1/1"
    expected = long_answers(resource)
    assert long_answers(resource, lambda: kubectl("delete", "pod", pod, "--wait=false")) == expected
    resource.await_ready(lambda status: ranks(status) == [0, 1] and pod not in resource.pods())
    assert resource.cluster_view()["counters"]["recomputed_tokens"] == 0
