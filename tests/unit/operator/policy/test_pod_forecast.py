"""What a pod's spec says of its memory, and how its devices share that."""

import pytest

from layerline.errors import LayerlineError
from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Limits
from layerline.planner.fit_check import PodOutline, check_fit, devices_of
from layerline.planner.memory_requests import HOST_BYTES_PER_GPU, choose_requests
from layerline.planner.shard_capacity import candidates_from
from layerline.spec.cluster import parse_spec
from layerline.spec.pod_resources import ShardResources
from layerline.spec.shards import ShardGroup
from layerline_operator.policy.pod_forecast import AdmittedGroup, forecast_pods
from layerline_operator.state.replica_template import build_replica_template
from support.fake_kube import CLUSTER
from support.planning import MIB, model, state
from support.rollouts import IMAGES

GIB = 1 << 30


def memory(amount):
    return {"memory": amount}


def template(pod=None, *others, **resources):
    return {"spec": {"containers": [*others, {"name": "shard", "resources": resources}]} | (pod or {})}


SIDECAR = {"name": "other", "resources": {"requests": memory("1Gi")}}


@pytest.mark.parametrize(
    ("resources", "pod_template", "expected"),
    [
        ({"limits": {"memory": "2Gi", "cpu": "1500m"}}, {}, (2 * GIB, 2 * GIB, 1.5)),
        ({"requests": memory("1Gi")}, {}, (GIB,)),
        ({"requests": memory(0), "limits": memory("1Gi")}, {}, (None, GIB)),
        ({"limits": memory("2Gi")}, template(requests=memory("1Gi")), (GIB, 2 * GIB)),
        ({"limits": memory("2Gi")}, template(limits=memory(None)), ()),
        ({}, template({}, SIDECAR), ()),
        ({}, template({"resources": {"limits": memory("3Gi")}}, SIDECAR), (None, 2 * GIB)),
        ({}, {"spec": {"containers": [3, {"name": "shard", "resources": {"limits": "x"}}]}}, ()),
    ],
)
def test_a_pod_template_counts_and_only_for_the_shards_container(resources, pod_template, expected):
    group = ShardGroup.model_validate({"name": "a", "resources": resources, "podTemplate": pod_template})
    assert group.shard_resources == ShardResources(*expected)


def test_a_share_of_a_card_is_not_counted_as_cards():
    limits = {"nvidia.com/gpu": "2", "nvidia.com/gpumem": 3000}
    assert ShardGroup(name="a", resources={"limits": limits}).gpus == {"nvidia.com/gpu": 2}


def test_a_pods_cpu_leaves_the_host_memory_that_its_gpus_processes_may_yet_take():
    card = state("card", 8000)
    card = card.model_copy(
        update={
            "memory": card.memory.model_copy(update={"host_reserved": 700 * MIB}),
            "capabilities": card.capabilities.model_copy(update={"device": "cuda:0"}),
        }
    )
    states = {"pod": card, "pod/1": state("own", 4000), "other": state("other", 4000)}
    _, beside, apart = candidates_from(states, dict.fromkeys(states), None)
    assert apart.capacity - beside.capacity == 700 * MIB


def test_a_pod_that_offloads_requests_for_its_cards_and_for_all_that_they_may_not_hold():
    cards = [Candidate("", UNKNOWN_CAPACITY, 0, 1, 1, device="cuda")] * 2
    (request,) = choose_requests(model(40), [PodOutline("a", "a", None, gpus=cards)], Limits()).values()
    assert 4000 * MIB < request - 2 * HOST_BYTES_PER_GPU < 5000 * MIB


@pytest.mark.parametrize(
    ("limits", "longest_prompt", "tokens"),
    [
        (Limits(), None, 8192),
        (Limits(context=512), None, 2048),
        (Limits(context=30_000), None, 30_000),
        (Limits(cache_tokens=50_000), None, 50_000),
        (Limits(), 20_000, 21_000),
    ],
)
def test_a_chosen_request_holds_the_tokens_that_the_spec_asks_for(limits, longest_prompt, tokens):
    profile = model(context=1 << 20, kv_bytes=MIB // 8)  # a token takes 1 MiB
    (request,) = choose_requests(profile, [PodOutline("a", "a", None)], limits, longest_prompt).values()
    assert 800 + tokens < request / MIB < 1.1 * (1300 + tokens)


@pytest.mark.parametrize(
    "container", [{"env": [{"name": "LAYERLINE_DEVICE", "value": "cpu cpu"}]}, {"command": ["my-shard"]}]
)
def test_a_pod_whose_template_may_give_it_more_devices_is_not_refused_for_too_few(container):
    def check(**fields):
        own = {"spec": {"containers": [{"name": "shard", **fields}]}}
        shards = [{"name": "a", "resources": {"limits": memory("4Gi")}, "podTemplate": own}]
        spec = parse_spec({"model": {"uri": "hf://org/repo"}, "shards": shards})
        (group,), template = (
            spec.shards,
            build_replica_template(CLUSTER, spec, IMAGES).shards(CLUSTER, 0)["a"],
        )
        pods, _ = forecast_pods([AdmittedGroup(group, template, group.shard_resources)], [], ranks=2)
        check_fit(model(ranks=2), devices_of(pods), Limits())

    check(**container)
    with pytest.raises(LayerlineError, match="needs 2 shards"):
        check(env=[{"name": "OTHER", "value": "1"}])
