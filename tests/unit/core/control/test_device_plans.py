"""Large steps and host experts in the control loop: moves, losses, and pods of an earlier release."""

import random
from itertools import pairwise

import pytest

from layerline.control.loop import ControlLoop
from layerline.planner.candidate import Limits
from layerline.planner.memory_model import GPU_HOST_GROWTH_BYTES, MemoryModel
from layerline.protocol.plan import pod_of
from support.control import Cluster, in_virtual_time
from support.gpu_probes import GIB, HOST_PROCESS_MIB, cpu_state, expert_model, gpu_state, pod_states
from support.planning import MIB, model, split_of


def cluster_of(profile, states, *, device_plans=True):
    cluster = Cluster(profile)
    cluster.coordinator_is(device_plans=device_plans)
    join(cluster, states)
    return cluster


def join(cluster, states):
    cluster.states |= states
    for name in states:
        cluster.member(name)


def check_memory(cluster, states, old, new):
    """Adds up what each card and each pod holds under `new`, and beside it under `old` if there is one."""
    plans, parts = [plan for plan in (new, old) if plan], cluster.profile.layers
    memory, pods = MemoryModel(cluster.profile, new.sizing.within(old.sizing) if old else new.sizing), {}
    for name in {stage.leader.name for plan in plans for stage in plan.stages}:
        stages = [stage for plan in plans for stage in plan.stages if stage.leader.name == name]
        # A layer in both plans ends up with its experts where the new one has them.
        on_host = {i: i in stage.host_experts for stage in reversed(stages) for i in stage.layers.indices}
        own = states[name]
        size = memory.workspace(max(on_host) + 1, own.capabilities.backend, 1)
        size += sum(
            parts[i].weight_bytes - off * parts[i].expert_bytes + memory.kv(i, i + 1)
            for i, off in on_host.items()
        )
        if own.memory.host:
            assert size < own.memory.limit, name
            size = sum(parts[i].expert_bytes for i in {i for stage in stages for i in stage.host_experts})
            size += HOST_PROCESS_MIB * MIB + GPU_HOST_GROWTH_BYTES
        pods[pod_of(name)] = pods.get(pod_of(name), 0) + size
    assert all(size < states[pod].memory.host.limit for pod, size in pods.items())


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 100), marks=pytest.mark.long)])
@in_virtual_time
async def test_no_plan_standby_or_move_takes_more_than_a_card_or_a_pod_has(seeds):
    changes_of_side = 0
    for seed in seeds:
        rng = random.Random(seed)

        def pod(name, rng=rng):
            cards = [rng.randint(1200, 5000) for _ in range(rng.randint(1, 2))]
            return pod_states(name, cards, rng.randint(6000, 14000), cpu=rng.random() < 0.5)

        pods = {name: pod(name) for name in "abcd"}
        states = {name: state for own in pods.values() for name, state in own.items()}
        profile = expert_model(
            dense_mib=rng.choice([1, 100]), expert_mib=[rng.randint(700, 1000) for _ in range(10)]
        )
        cluster = cluster_of(profile, pods["a"] | pods["b"])
        for joining, leaving in ("c", None), (None, "a"), ("d", "b"), (None, None):
            for _ in range(3):
                await cluster.settle()
            join(cluster, pods.get(joining, {}))
            for name in pods.get(leaving, ()):
                cluster.member(name, leaving=True)
        directives = [decision.directive for decision in cluster.saved]
        for directive in directives:
            for plan in (directive.plan, *directive.standbys):
                check_memory(cluster, states, None, plan)
        for before, after in pairwise(directives):
            if after.overlap:
                check_memory(cluster, states, before.plan, after.plan)
                changes_of_side += (
                    before.plan.split == after.plan.split and before.plan.stages != after.plan.stages
                )
        assert not directives or cluster.coordinator.plan == cluster.saved[-1].target, seed
    assert changes_of_side


@pytest.mark.parametrize(("host_gib", "survives"), [(20, True), (13, False)])
@in_virtual_time
async def test_a_standby_leaves_a_frozen_gpu_worker_its_host_memory(host_gib, survives):
    cluster = cluster_of(expert_model(), pod_states("a", [4 * GIB], host_gib * GIB, cpu=True))
    assert (await cluster.settle()).plan.has_host_experts
    assert [split_of(plan) for plan in cluster.coordinator.directive.standbys] == ["a/18"] * survives


@in_virtual_time
async def test_experts_come_back_to_the_cards_without_a_pause_when_another_gpu_joins():
    cluster = cluster_of(expert_model(), pod_states("a", [6 * GIB], 16 * GIB))
    assert (await cluster.settle()).plan.stages[0].host_threads == 16
    first = len(cluster.saved)
    join(cluster, pod_states("b", [6 * GIB], 16 * GIB))
    assert (await cluster.settle()).phase == "Ready"
    assert not cluster.coordinator.plan.has_host_experts and cluster.coordinator.plan.sizing.step_rows == 256
    assert all(decision.directive.overlap for decision in cluster.saved[first:])


@in_virtual_time
async def test_an_old_coordinator_is_given_neither_large_steps_nor_host_experts():
    for profile, card_gib in ((model(), 24), (expert_model(), 4)):
        states = pod_states("a", [card_gib * GIB], 16 * GIB, cpu=True)
        cluster = cluster_of(profile, states, device_plans=False)
        for is_new in (False, True, False):
            cluster.coordinator_is(device_plans=is_new, phase="Idle", plan=None, directive=None)
            assert (await cluster.settle()).phase == "Ready"
            directive = cluster.coordinator.directive
            assert any(plan.needs_device_plans for plan in (directive.plan, *directive.standbys)) == is_new


@in_virtual_time
async def test_an_old_coordinator_gets_no_plan_at_all_if_only_host_experts_fit():
    cluster = cluster_of(expert_model(), pod_states("a", [4 * GIB], 16 * GIB))
    await cluster.settle()
    cluster.coordinator_is(device_plans=False, phase="Idle", plan=None, directive=None)
    assert (await cluster.settle()).problem.reason == "ModelDoesNotFit"
    assert cluster.coordinator.directive is None


@in_virtual_time
async def test_a_stage_that_is_as_slow_as_its_host_experts_promise_is_not_degraded():
    states = pod_states("a", [2 * GIB], 16 * GIB) | pod_states("b", [5 * GIB], 2 * GIB)
    cluster = cluster_of(expert_model(dense_mib=1), states)
    a, b = (await cluster.settle()).plan.stages
    assert (len(a.layers.indices), len(a.host_experts), b.host_experts) == (4, 3, ())
    # A token reads 63.5 MiB in a layer, at 900 GB a second on the card and at 80 on the host.
    on_card, on_host = 63.5 * MIB / 900e9, 63.5 * MIB / 80e9 + 110e-6
    cluster.want(rebalancing=cluster.desired.rebalancing.model_copy(update={"request": 1}))
    await cluster.serve(10, 100, a=(3 * on_host + on_card) / 4, b=on_card)
    assert cluster.saved[-1].rebalanced.outcome == "Unchanged"
    assert max(cluster.saved[-1].slowdowns.values()) < 1.1


@in_virtual_time
async def test_a_context_that_an_earlier_release_chose_is_shortened_once_if_it_overfills_a_gpu():
    profile = model(context=1 << 20, kv_bytes=4096)
    for state, shortens in (
        (lambda mib: gpu_state("a", mib, None), True),
        (lambda mib: cpu_state("a", mib), False),
    ):
        cluster = cluster_of(profile, {"a": state(4200)})
        chosen = (await cluster.settle()).plan.sizing.context
        stored = cluster.saved[-1].model_copy(update={"counts_device_state": False})
        cluster.states["a"], cluster.loop = state(4100), ControlLoop(cluster, stored)
        context = (await cluster.settle()).plan.sizing.context
        assert (context < chosen) == shortens
        cluster.states["a"] = state(4000)
        assert (await cluster.settle()).plan.sizing.context == context


@in_virtual_time
async def test_such_a_context_is_also_shortened_if_the_gpus_pod_was_replaced_meanwhile():
    cluster = cluster_of(model(context=1 << 20, kv_bytes=4096), {"a": gpu_state("a", 4200, None)})
    chosen = (await cluster.settle()).plan.sizing.context
    cluster.loop = ControlLoop(cluster, cluster.saved[-1].model_copy(update={"counts_device_state": False}))
    cluster.lose("a")
    await cluster.settle()
    join(cluster, {"b": gpu_state("b", 4100, None)})
    cluster.want(complete=True)
    report = await cluster.settle()
    assert report.phase == "Ready" and 0.9 * chosen < report.plan.sizing.context < chosen


@in_virtual_time
async def test_a_limit_on_the_step_applies_without_a_new_intent():
    cluster = cluster_of(expert_model(), pod_states("a", [24 * GIB], 16 * GIB))
    for limit, tokens in (None, 4096), (256, 256), (None, 4096):
        cluster.want(limits=Limits(step_tokens=limit))
        assert (await cluster.settle()).plan.sizing.step_tokens == tokens


@pytest.mark.parametrize(
    "profile",
    [
        model(context=1 << 20, kv_bytes=4096, vocabulary=128256),
        expert_model(40, 1 << 18, 30, 400, kv_bytes=2048),
    ],
    ids=["larger steps", "host experts"],
)
@in_virtual_time
async def test_no_edit_trades_a_context_that_serves_for_speed(profile):
    states = pod_states("a", [12 * GIB], 64 * GIB)
    chosen = (await cluster_of(profile, states).settle()).plan.sizing.context
    cluster = cluster_of(profile, states)
    for intent, context in ("first", chosen + 4096), ("edited", None):
        cluster.want(intent=intent, limits=Limits(context=context))
        assert (await cluster.settle()).plan.sizing.context == chosen + 4096
    # One that no longer fits is chosen anew.
    cluster.states |= pod_states("a", [3 * GIB], 64 * GIB)
    cluster.want(intent="smaller")
    assert (await cluster.settle()).plan.sizing.context < chosen + 4096
