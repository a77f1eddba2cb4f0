"""Particular faults, with what each should cost."""

import asyncio

import pytest

from layerline.control.desired_state import Rebalancing
from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.protocol.directive import Timeouts
from layerline.protocol.plan import PAGE_TOKENS, Assignment, LayerRange, ShardRef
from layerline.protocol.proto.layerline_pb2 import Generation
from simulation import clock, faults
from simulation.model import MIB
from simulation.owner import Group
from simulation.stories import ALL, FIVE, FOUR, reasons, split, story
from simulation.world import Setup, simulate


@story(2, FOUR, spares=1)
async def test_a_spare_takes_over_while_the_operator_is_away(world):
    world.owner.restart(after=60)
    world.loads.clear()
    world.owner.delete(world.stages[0])
    await asyncio.sleep(3)
    assert world.state.phase == "Serving"
    await asyncio.sleep(60)
    await world.until_ready()
    assert split(world) == [("a-3", 4), ("a-2", 4)]
    assert world.loads == [("a-3", layer) for layer in range(4)]
    await world.stop_clients()
    await world.check_calm()


@story(3, FOUR, limits=Limits(context=128, cache_tokens=400, step_tokens=32, threads=1))
async def test_survivors_shrink_the_pool_and_it_grows_back(world):
    world.owner.creating = False
    world.owner.delete(world.stages[1])
    await world.until(lambda: world.state.counters.recoveries, "recovers")
    assert split(world) == [("a-1", 4), ("a-3", 4)]
    assert world.state.plan.sizing.context == 128
    assert world.state.plan.sizing.pages * PAGE_TOKENS < 400
    world.owner.creating = True
    await world.until_ready()
    assert len(split(world)) == 3
    assert world.state.plan.sizing.pages * PAGE_TOKENS == 400
    assert {stage.threads for stage in world.state.plan.stages} == {1}


@story(1, ALL)
async def test_a_ring_whose_only_shard_dies_waits_for_the_next(world):
    world.owner.creating = False
    world.owner.delete(world.stages[0])
    await asyncio.sleep(10)
    report = world.owner.report
    assert (report.phase, report.busy, report.serving) == ("Recovering", False, False)
    assert "there is no shard" in report.problem.message
    world.owner.creating = True
    await world.until_ready()


@story(2, FOUR)
async def test_a_drain_with_nowhere_to_go_finishes_the_running_requests_first(world):
    world.owner.creating = False
    leaving, started = world.stages[0], clock.now()
    world.owner.drain(leaving)
    await world.until(lambda: leaving not in world.owner.pods, "lets the pod go")
    assert clock.now() - started < 20  # well before its grace period ends
    assert world.served.engine.handles
    assert not world.served.engine.scheduler.running
    world.owner.creating = True
    await world.until_ready()
    assert not world.rebuilding_steps


@story(2, ALL)
async def test_two_to_three_to_two_shards_pauses_briefly_and_recomputes_nothing(world):
    for count in (3, 2):
        world.setup.groups[0].count = count
        await world.until_ready()
        assert len(split(world)) == count
    assert world.state.counters.copied_pages
    assert world.state.counters.recomputed_tokens == world.state.counters.recoveries == 0
    assert world.longest_gap < 1  # a trip round the ring takes 0.32 s, and a load 0.3 s for each layer


@story(2, FOUR, patience=Timeouts(hold_seconds=20))
async def test_past_the_hold_limit_requests_fail_with_the_reason(world):
    await world.stop_clients()
    world.owner.creating = False
    world.owner.delete(world.stages[1])
    started = clock.now()
    with pytest.raises(LayerlineError, match="not been served for 20 s: no answer from shard a-2") as error:
        await world.ask([1], 5)
    assert (error.value.reason, round(clock.now() - started)) == ("Unavailable", 20)
    with pytest.raises(LayerlineError, match="not been served"):
        await world.ask([1], 5)
    world.owner.creating = True
    await world.until_ready()
    await world.ask([1], 5)


@story(2, ALL)
async def test_a_shard_cut_to_a_third_sheds_layers_and_the_plan_stays_put(world):
    async def tokens_in_a_minute():
        before = world.tokens
        await asyncio.sleep(60)
        return world.tokens - before

    policy, world.setup.rebalancing = world.setup.rebalancing, Rebalancing(enabled=False)
    world.start_clients(3, longest=20)
    world.stages[0].slowdown = 3
    slow = await tokens_in_a_minute()
    assert split(world) == [("a-1", 4), ("a-2", 4)]
    world.setup.rebalancing = policy
    await world.until(lambda: world.state.counters.moves, "rebalances")
    assert await tokens_in_a_minute() > 1.5 * slow
    await tokens_in_a_minute()
    assert split(world) == [("a-1", 2), ("a-2", 6)]
    assert reasons(world).count("Imbalanced") == world.state.counters.moves == 1
    assert world.owner.report.health["a-1"] == "Degraded"


@story(3, ALL)
async def test_a_broken_link_is_left_out_of_the_ring(world):
    world.owner.restart(after=100)
    world.network.cut("a-1", "a-2", 90)
    await asyncio.sleep(15)
    assert world.state.phase == "Serving"
    assert len(split(world)) == 2
    await asyncio.sleep(90)
    await world.until_ready()
    assert len(split(world)) == 3


@story(2, ALL)
async def test_a_move_that_fails_on_a_link_is_not_busy_and_is_tried_again(world):
    for neighbour in ("a-1", "a-2"):
        world.network.cut(neighbour, "a-3", 100)
    world.setup.groups[0].count = 3
    await asyncio.sleep(60)
    assert (world.owner.report.serving, world.owner.report.busy) == (True, False)
    await world.until_ready()
    assert len(split(world)) == 3
    assert not world.state.counters.recomputed_tokens


@story(3, ALL)
async def test_a_shard_that_only_the_coordinator_cannot_reach_is_planned_around(world):
    world.network.cut("a-2", "coordinator", 200)
    await asyncio.sleep(20)
    assert (world.owner.report.health["a-2"], world.owner.report.busy) == ("Failed", False)
    world.owner.creating = False
    world.owner.delete(world.stages[0])
    await asyncio.sleep(10)
    assert (world.state.phase, split(world)) == ("Serving", [("a-3", 8)])


@story(2, ALL, spares=1)
async def test_a_standby_that_needs_a_stopping_spare_comes_last(world):
    world.owner.restart(after=100)
    directive, (first, second, spare) = world.state.directive, world.owner.pods
    alone = directive.plan.stages[1].model_copy(update={"layers": LayerRange(start=0, end=8)})
    standbys = (*directive.standbys, directive.plan.model_copy(update={"assignments": (alone,)}))
    await world.apply(directive.model_copy(update={"standbys": standbys}))
    spare.shard.stopping = True
    world.owner.delete(first)
    await asyncio.sleep(5)
    assert split(world) == [(second.name, 8)]


@story(3, FOUR)
async def test_a_refused_change_does_not_stop_recovery(world):
    world.owner.limits = Limits(cache_tokens=10**6)
    await asyncio.sleep(5)
    report = world.owner.report
    assert (report.phase, report.problem.reason, report.serving) == ("Failed", "ModelDoesNotFit", True)
    world.owner.kill(world.stages[0], restart_after=3)
    await asyncio.sleep(20)
    assert (world.state.phase, len(split(world))) == ("Serving", 3)


@story(3, FIVE)
async def test_a_shard_that_flaps_is_set_aside_and_then_taken_back(world):
    pod = world.stages[1]
    faults.flap(world, pod)
    await asyncio.sleep(25)
    assert pod not in world.stages
    assert world.owner.report.health[pod.name] == "Degraded"
    await asyncio.sleep(25)
    assert pod in world.stages


@story(2, FOUR)
async def test_a_shard_that_flaps_still_serves_if_nothing_else_can(world):
    faults.flap(world, world.stages[1])
    await asyncio.sleep(15)
    assert world.owner.report.serving


@story(2, ALL, shared_memory=1400 * MIB)
async def test_shards_on_one_host_spread_out_again_within_its_memory(world):
    world.owner.kill(world.stages[1], restart_after=10)
    await asyncio.sleep(9)
    assert split(world) == [("a-1", 8)]
    await world.until_ready()
    assert [layers for _, layers in split(world)] == [4, 4]


@story(2, FOUR)
async def test_a_new_pod_at_a_lost_one_s_address_is_not_emptied_for_being_idle(world):
    world.owner.restart(after=100)
    directive, epoch = world.state.directive, world.state.epoch
    idle = Assignment.idle(ShardRef(name="new", address=directive.plan.stages[0].leader.address))
    plan = directive.plan.model_copy(update={"assignments": (*directive.plan.assignments, idle)})
    await world.apply(directive.model_copy(update={"plan": plan}))
    await asyncio.sleep(10)
    assert (world.state.epoch, world.rebuilding_steps) == (epoch + 1, 0)


def test_pins_hold_through_a_loss_and_move_live_when_they_change():
    front = Group("a", 1, ALL, pin=LayerRange(start=0, end=2))
    back = Group("b", 1, ALL, pin=LayerRange(start=2, end=8))

    async def tell(world):
        world.start_clients(3, longest=20)
        front.pin, back.pin = LayerRange(start=0, end=5), LayerRange(start=5, end=8)
        await world.until_ready()
        assert (split(world), world.state.counters.recomputed_tokens) == ([("a-1", 5), ("b-2", 3)], 0)
        world.owner.delete(world.stages[0])
        await world.until_ready()
        assert split(world) == [("a-3", 5), ("b-2", 3)]
        await world.stop_clients()

    simulate(Setup([front, back]), tell)


def test_pages_that_another_coordinator_had_meanwhile_are_not_trusted():
    async def tell(world):
        prompt, directive = list(range(1, 50)), world.state.directive
        await world.ask(prompt, 5)
        for pod in world.owner.pods:
            world.network.cut("coordinator", pod.name, 30)
        await asyncio.sleep(18)
        rival = world.new_lineup("rival")
        await rival.apply(directive)
        await rival.accepting.engine.submit(Generation(tokens=range(100, 200), max_tokens=30)).next()
        await rival.close(LayerlineError("Stopping", ""))
        await asyncio.sleep(30)
        await world.lineup.apply(directive)
        await world.ask(prompt, 5)

    simulate(Setup([Group("a", 2, ALL, 0)]), tell)
