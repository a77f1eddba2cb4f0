"""What the loop does with an objective, and with what it measures of the links."""

import asyncio
import json
import random
from collections import Counter

import pytest

from layerline.control import rebalancing
from layerline.control.decision import Decision
from layerline.control.desired_state import Rebalancing
from layerline.control.link_surveys import Surveyor
from layerline.control.loop import ControlLoop
from layerline.errors import LayerlineError
from layerline.planner.candidate import Limits
from layerline.protocol.links import Link, Survey
from layerline.rpc.link_probe import delay_from
from support.control import Cluster, in_virtual_time, ready
from support.planning import split_of, state

LATENCY = Limits(objective="latency")


def far(*names):
    return lambda one, other: 2.0 * ((one in names) != (other in names))


@in_virtual_time
async def test_a_change_of_objective_replans_and_the_rebalancer_leaves_it_alone():
    cluster = await ready(a=2000, b=2000, c=2000)
    cluster.want(intent="latency", limits=LATENCY)
    await cluster.settle()
    assert len(cluster.coordinator.plan.stages) == 1
    assert [len(plan.stages) for plan in cluster.coordinator.directive.standbys] == [1]
    saves = len(cluster.saved)
    await cluster.serve(300, steps=100)
    assert len(cluster.saved) == saves
    cluster.want(intent="throughput", limits=Limits())
    await cluster.settle()
    assert len(cluster.coordinator.plan.stages) == 3


@in_virtual_time
async def test_for_latency_layers_leave_a_stage_that_turns_slow():
    cluster = Cluster(a=700, b=700)
    cluster.want(limits=LATENCY)
    await cluster.settle()
    await cluster.serve(200, steps=100)
    assert cluster.split == "a6 b2"
    await cluster.serve(200, steps=100, a=3)
    assert cluster.split == "a2 b6"


async def test_a_distant_shard_gets_no_layers_at_first_or_as_a_newcomer():
    cluster = Cluster(a=2000, b=2000, c=2000)
    cluster.delay = far("b", "d")
    await cluster.settle()
    assert cluster.split == "a4 c4"
    cluster.states["d"] = state("d", 2000)
    cluster.member("d")
    await cluster.settle()
    assert {split_of(decision.target) for decision in cluster.saved} == {"a4 c4"}


@in_virtual_time
async def test_at_rest_only_a_restart_measures_links_and_no_reading_causes_a_write():
    cluster, noise = await ready(a=2000, b=2000, c=2000), random.Random(0)
    cluster.delay = lambda *_: noise.choice([0, 0.001, 5])
    saves, surveys = len(cluster.saved), len(cluster.surveys)
    for minute in range(60):
        await asyncio.sleep(60)
        if minute == 30:
            assert len(cluster.surveys) == surveys
            cluster.loop = ControlLoop(cluster, cluster.saved[-1])
        await cluster.loop.tick(cluster.desired)
    assert len(cluster.saved) == saves
    assert 3 <= len(cluster.surveys) - surveys <= 2 * 3


@in_virtual_time
async def test_one_slow_reading_drops_no_shard_at_first_or_after_a_restart():
    def slow_once():
        asked = Counter()

        def delay(*pair):
            asked[pair] += 1
            return 2.0 * (asked[pair] == 1 and "b" in pair)

        return delay

    cluster = Cluster(a=2000, b=2000)
    cluster.delay = slow_once()
    await cluster.settle()
    cluster.delay, cluster.loop = slow_once(), ControlLoop(cluster, cluster.saved[-1])
    await cluster.serve(300, steps=100)
    assert {split_of(decision.target) for decision in cluster.saved} == {"a4 b4"}


@in_virtual_time
async def test_a_link_that_wavers_about_the_harmless_delay_moves_no_layers():
    cluster = Cluster(a=2000, b=2000)
    cluster.states = {name: state(name, 2000, speed=300) for name in "ab"}
    for delay in (0.0049, 0.0051, 0.0049):
        cluster.delay = lambda one, _, delay=delay: delay * bool(one)
        await cluster.settle()
        await cluster.serve(1500, steps=10)
    assert {split_of(decision.target) for decision in cluster.saved} == {"a4 b4"}


@in_virtual_time
async def test_fast_steps_do_not_make_the_loop_plan_at_every_tick(monkeypatch):
    cluster, plannings = await ready(a=2000, b=2000), []
    cluster.want(rebalancing=Rebalancing(cooldown_seconds=400))
    monkeypatch.setattr(rebalancing, "_lag", lambda *_: plannings.append(1) or 0.0)
    await cluster.serve(800, steps=1000)
    assert 0 < len(plannings) <= 9


@in_virtual_time
async def test_under_load_a_link_must_be_slow_twice_before_layers_move():
    cluster = await ready(a=2000, b=2000)
    for delay in (far("b"), far(), far("b")):
        cluster.delay = delay
        await cluster.serve(630, steps=10)
    assert {split_of(decision.target) for decision in cluster.saved} == {"a4 b4"}
    await cluster.serve(800, steps=10)
    assert cluster.split == "a8"


async def test_a_recovery_waits_for_no_survey():
    cluster = await ready(a=500, b=500)
    cluster.lose("b")
    cluster.states["c"], cluster.surveys = state("c", 500), []
    cluster.member("c")
    await cluster.loop.tick(cluster.desired)
    assert (cluster.split, cluster.surveys) == ("a4 c4", [])
    await cluster.settle()
    assert cluster.surveys == [("c", ["a"]), (None, ["c"])]


async def test_no_survey_starts_while_a_stage_is_silent():
    cluster = await ready(a=2000, b=2000)
    del cluster.states["b"]
    cluster.states["c"], cluster.surveys = state("c", 2000), []
    cluster.member("c")
    await cluster.loop.tick(cluster.desired)
    assert cluster.surveys == []


async def test_peers_that_cannot_survey_are_asked_once_and_planned_with():
    cluster, asked = Cluster(a=2000, b=2000), []

    async def survey(origin, _):
        asked.append(origin)
        raise LayerlineError("PeerFailed", "Method not found!")

    cluster.survey = survey
    cluster.loop = ControlLoop(cluster)
    assert ((await cluster.settle()).phase, cluster.split, asked) == ("Ready", "a4 b4", ["b", None])


async def test_a_decision_saved_with_no_objective_is_one_for_throughput():
    cluster = await ready(a=2000, b=2000)
    saved, saves = json.loads(cluster.saved[-1].model_dump_json()), len(cluster.saved)
    del saved["limits"]["objective"]
    cluster.loop = ControlLoop(cluster, Decision.model_validate(saved))
    assert ((await cluster.settle()).phase, len(cluster.saved)) == ("Ready", saves)


async def test_five_links_a_shard_tell_all_the_links_between_48_shards_in_three_zones():
    names, asked = [str(number) for number in range(48)], []

    def delay(one, other):
        zones = {int(name or 0) % 3 for name in (one, other)}
        return 0.0001 if len(zones) == 1 else 0.03 if 2 in zones else 0.002

    async def ask(origin, addresses):
        asked.extend(addresses)
        return Survey(links={other: Link(delay_seconds=delay(origin, other)) for other in addresses})

    surveyor = Surveyor(ask)
    await surveyor.measure(surveyor.due(names, 0), {name: name for name in names}, 0)
    assert len(asked) <= 2 * 5 * 48 and not surveyor.due(names, 1)
    for one in names:
        known = {other: link.delay_seconds for other, link in surveyor.links[one].items()}
        assert known == {other: delay(one, other) for other in ["", *names] if other != one}


def test_a_busy_processor_does_not_pass_for_distance():
    assert delay_from([0.012, 0.031, 0.026, 0.044, 0.027]) == 0
    assert delay_from([0.040, 0.040, 0.300, 0.040]) == pytest.approx(0.020)
