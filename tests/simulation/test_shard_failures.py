"""Stories in which a shard dies, flaps or is cut off, with what each failure may cost."""

import asyncio

import pytest

from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.protocol.plan import PAGE_TOKENS, Assignment, LayerRange, ShardRef
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline.spec.cluster import InferenceClusterSpec
from layerline_coordinator.serving.coordinator import Coordinator
from simulation import faults
from simulation.clock import now
from simulation.fakes.model import MIB
from simulation.fakes.process import Process
from simulation.invariants import check_at_rest
from simulation.stories import ALL, FIVE, FOUR, story


@story(2, FOUR, spares=1)
async def test_a_spare_takes_over_while_the_operator_is_away(cluster):
    lost, survivor = cluster.stages
    (spare,) = (pod for pod in cluster.pods() if pod not in cluster.stages)
    cluster.restart_operator(after=60)
    cluster.loads.clear()
    cluster.kubelet.force_delete(lost)
    await asyncio.sleep(3)
    assert cluster.state.phase == "Serving"
    await cluster.until_ready()
    assert cluster.split == [(spare, 4), (survivor, 4)]
    assert cluster.loads == [(spare, layer) for layer in range(4)]
    await cluster.clients.stop()
    await check_at_rest(cluster)


def test_survivors_shrink_the_pool_and_it_grows_back(monkeypatch):
    # Only local mode limits the threads of a plan, and that limit must outlast a recovery too.
    limits = Limits(context=128, cache_tokens=400, step_tokens=32, threads=1)
    monkeypatch.setattr(InferenceClusterSpec, "planner_limits", lambda _: limits)

    @story(3, FOUR)
    async def play(cluster):
        first, lost, last = cluster.stages
        cluster.kubelet.has_room = False
        cluster.kubelet.force_delete(lost)
        await cluster.until(lambda: cluster.state.counters.recoveries, "recovers")
        assert cluster.split == [(first, 4), (last, 4)]
        assert cluster.state.plan.sizing.context == 128
        assert cluster.state.plan.sizing.pages * PAGE_TOKENS < 400
        cluster.kubelet.has_room = True
        await cluster.until_ready()
        assert len(cluster.split) == 3
        assert cluster.state.plan.sizing.pages * PAGE_TOKENS == 400
        assert {stage.threads for stage in cluster.state.plan.stages} == {1}

    play()


@story(1, ALL)
async def test_a_pipeline_whose_only_shard_dies_waits_for_the_next(cluster):
    cluster.kubelet.has_room = False
    cluster.kubelet.force_delete(cluster.stages[0])
    await asyncio.sleep(10)
    report = cluster.report
    assert (report.phase, report.busy, report.serving) == ("Recovering", False, False)
    assert "there is no shard" in report.problem.message
    cluster.kubelet.has_room = True
    await cluster.until_ready()


@story(2, FOUR, recovery={"holdSeconds": 20})
async def test_past_the_hold_limit_requests_fail_with_the_reason(cluster):
    await cluster.clients.stop()
    cluster.kubelet.has_room = False
    cluster.kubelet.force_delete(lost := cluster.stages[1])
    started = now()
    with pytest.raises(LayerlineError, match=f"served for 20 s: no answer from shard {lost}") as error:
        await cluster.clients.complete([1], 5)
    assert (error.value.reason, round(now() - started)) == ("Unavailable", 20)
    with pytest.raises(LayerlineError, match="not been served"):
        await cluster.clients.complete([1], 5)
    cluster.kubelet.has_room = True
    await cluster.until_ready()
    await cluster.clients.complete([1], 5)


@story(3, ALL)
async def test_a_broken_link_is_left_out_of_the_pipeline(cluster):
    first, second, _ = cluster.stages
    cluster.restart_operator(after=50)
    cluster.network.partition(first.name, second.name, 40)
    await asyncio.sleep(15)
    assert (cluster.state.phase, len(cluster.split)) == ("Serving", 2)
    await cluster.until_ready()
    assert len(cluster.split) == 3


@story(3, ALL)
async def test_a_shard_that_only_the_coordinator_cannot_reach_is_planned_around(cluster):
    first, unreachable, last = cluster.stages
    cluster.kubelet.has_room = False
    cluster.network.partition(unreachable.name, cluster.coordinator_pod.name, 200)
    await cluster.until(lambda: cluster.report.health[unreachable.name] == "Failed", "blames the shard")
    await asyncio.sleep(5)
    assert (cluster.report.health[unreachable.name], cluster.report.busy) == ("Failed", False)
    assert cluster.report.cut_off == (unreachable.name,)
    cluster.kubelet.force_delete(first)
    await asyncio.sleep(10)
    assert (cluster.state.phase, cluster.split) == ("Serving", [(last, 8)])


@story(2, ALL, spares=1)
async def test_a_standby_that_needs_a_stopping_spare_comes_last(cluster):
    cluster.restart_operator(after=100)
    directive, (first, second) = cluster.state.directive, cluster.stages
    (spare,) = (pod for pod in cluster.pods() if pod not in cluster.stages)
    alone = directive.plan.stages[1].model_copy(update={"layers": LayerRange(start=0, end=8)})
    standbys = (*directive.standbys, directive.plan.model_copy(update={"assignments": (alone,)}))
    await cluster.send_directive(directive.model_copy(update={"standbys": standbys}))
    spare.process.stopping = True
    cluster.kubelet.force_delete(first)
    await asyncio.sleep(5)
    assert cluster.split == [(second, 8)]


@story(3, FOUR)
async def test_a_refused_change_does_not_stop_recovery(cluster):
    cluster.edit(cache={"tokens": 10**6})
    await asyncio.sleep(5)
    assert (cluster.phase, cluster.condition("Ready")["reason"]) == ("Failed", "ModelDoesNotFit")
    assert cluster.condition("Available")["status"] == "True"
    cluster.kubelet.crash(cluster.stages[0], restart_after=3)
    await asyncio.sleep(20)
    assert (cluster.state.phase, len(cluster.split)) == ("Serving", 3)


@story(3, FIVE)
async def test_a_shard_that_flaps_is_set_aside_and_then_taken_back(cluster):
    faults.flap(cluster, pod := cluster.stages[1])
    await asyncio.sleep(25)
    assert pod not in cluster.stages
    assert cluster.report.health[pod.name] == "Degraded"
    await asyncio.sleep(25)
    assert pod in cluster.stages


@story(2, FOUR)
async def test_a_shard_that_flaps_still_serves_if_nothing_else_can(cluster):
    faults.flap(cluster, cluster.stages[1])
    await asyncio.sleep(15)
    assert cluster.report.serving


@story(2, ALL, shared_memory=1500 * MIB)
async def test_shards_on_one_host_spread_out_again_within_its_memory(cluster):
    survivor, lost = cluster.stages
    cluster.kubelet.crash(lost, restart_after=10)
    await asyncio.sleep(9)
    assert cluster.split == [(survivor, 8)]
    await cluster.until_ready()
    assert [layers for _, layers in cluster.split] == [4, 4]


@story(2, FOUR)
async def test_a_new_pod_at_a_lost_one_s_address_is_not_emptied_for_being_idle(cluster):
    cluster.restart_operator(after=100)
    directive, epoch = cluster.state.directive, cluster.state.epoch
    idle = Assignment.idle(ShardRef(name="new", address=directive.plan.stages[0].leader.address))
    plan = directive.plan.model_copy(update={"assignments": (*directive.plan.assignments, idle)})
    await cluster.send_directive(directive.model_copy(update={"plan": plan}))
    await asyncio.sleep(10)
    assert (cluster.state.epoch, cluster.num_recompute_steps) == (epoch + 1, 0)


@story(2, ALL)
async def test_pages_that_another_coordinator_had_meanwhile_are_not_trusted(cluster):
    async def serve_one_request():
        rival = Coordinator()
        await rival.apply(directive)
        await rival.served.engine.submit(Generation(tokens=range(100, 200), max_tokens=30)).next()
        await rival.close()

    await cluster.clients.stop()
    cluster.restart_operator(after=200)
    prompt, directive = list(range(1, 50)), cluster.state.directive
    await cluster.clients.complete(prompt, 5)
    for pod in cluster.pods():
        cluster.network.partition(cluster.coordinator_pod.name, pod.name, 30)
    await asyncio.sleep(18)
    await Process(cluster, "rival").create_task(serve_one_request())
    await asyncio.sleep(30)
    await cluster.send_directive(directive)
    await cluster.clients.complete(prompt, 5)


@story(3, FOUR)
async def test_a_killed_shard_is_remembered_as_lost_until_its_replacement_answers(cluster):
    monitor = cluster.coordinator.served.supervisor.monitor
    cluster.kubelet.has_room = False
    cluster.kubelet.force_delete(lost := cluster.stages[1])
    await asyncio.sleep(60)
    assert cluster.state.phase == "Serving" and list(monitor.lost) == [lost.name]
    cluster.kubelet.has_room = True
    await cluster.until_ready()
    assert not monitor.lost


@story(3, FIVE)
async def test_a_shard_that_leaves_in_good_order_is_not_lost(cluster):
    cluster.kubelet.has_room = False
    leaving = cluster.stages[0]
    assert cluster.kubelet.evict(leaving)
    await cluster.until(lambda: leaving not in cluster.pods(), "lets the pod go")
    await asyncio.sleep(30)
    assert not cluster.coordinator.served.supervisor.monitor.lost
