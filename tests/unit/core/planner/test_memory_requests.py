"""How a pod's devices share its memory, and which request is chosen for it."""

import pytest

from layerline.planner.candidate import UNKNOWN_CAPACITY, Candidate, Limits
from layerline.planner.fit_check import PodOutline
from layerline.planner.memory_requests import HOST_BYTES_PER_GPU, choose_requests
from layerline.planner.shard_capacity import candidates_from
from support.planning import MIB, model, state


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
