"""The loop against a coordinator that does at once whatever it is told."""

import asyncio

import pytest

from layerline.errors import UNREACHABLE, LayerlineError, Problem
from layerline.planner.candidate import Limits
from support.control import Cluster, in_virtual_time, ready
from support.planning import model, state


async def test_the_first_plan_waits_for_every_shard():
    cluster = Cluster(a=2000, b=2000)
    del cluster.states["b"]
    report = await cluster.settle()
    assert (report.phase, report.problem.message, cluster.saved) == ("Pending", "waiting for b", [])


async def test_nodes_whose_loss_cannot_be_survived_are_named():
    cluster = Cluster(a=1000, b=500, c=500)
    for name, node in zip("abc", ("one", "one", "two"), strict=True):
        cluster.member(name, node=node)
    assert (await cluster.settle()).unsurvivable == ("one",)


async def test_a_shard_that_ran_out_of_memory_gets_less():
    cluster = await ready(a=500, b=700)
    assert cluster.split == "a4 b4"
    cluster.member("a", oom_kills=1)
    report = await cluster.settle()
    assert (cluster.split, report.phase, report.health["a"]) == ("a3 b5", "Ready", "Degraded")


async def test_a_shard_that_ran_out_of_memory_keeps_its_share_if_there_is_no_other_way():
    cluster = await ready(a=500, b=500)
    cluster.member("a", oom_kills=1)
    cluster.lose("b")
    cluster.states["c"] = state("c", 500)
    cluster.member("c")
    cluster.want(complete=True)
    assert ((await cluster.settle()).phase, cluster.split) == ("Ready", "a4 c4")


async def test_a_replacement_with_slightly_less_free_memory_still_holds_the_context():
    cluster = await ready(model(context=1 << 20), a=600, b=600)
    sizing = cluster.coordinator.plan.sizing
    cluster.lose("b")
    cluster.states["c"] = state("c", 600, free=597)
    cluster.member("c")
    cluster.want(complete=True)
    assert (await cluster.settle()).phase == "Ready"
    assert (cluster.split, cluster.coordinator.plan.sizing) == ("a4 c4", sizing)


async def test_a_shortage_is_not_busy_and_is_not_saved_again_as_free_memory_drifts():
    cluster = await ready(a=500, b=500)
    cluster.lose("b")
    await cluster.settle()
    saves, cluster.states["a"] = len(cluster.saved), state("a", 500, free=499)
    report = await cluster.settle()
    assert (report.problem.reason, report.busy, len(cluster.saved)) == ("WaitingForCapacity", False, saves)


async def test_a_change_is_busy_only_until_it_fails():
    cluster = await ready(a=2000, b=2000)
    cluster.obedient = False
    cluster.member("a", leaving=True)
    assert (await cluster.settle()).busy
    cluster.coordinator_is(problem=Problem(reason=UNREACHABLE, message="no answer"))
    assert not (await cluster.settle()).busy


async def test_a_change_cut_short_by_a_loss_is_made_later():
    cluster = await ready(a=2000, b=2000)
    cluster.obedient = False
    cluster.want(intent="smaller", limits=Limits(context=512, threads=1))
    await cluster.settle()
    cluster.obedient = True
    cluster.lose("b")
    await cluster.settle()
    cluster.want(complete=True)
    assert (await cluster.settle()).phase == "Ready"
    assert cluster.coordinator.plan.sizing.context == 512


async def test_a_spare_that_stands_in_stays_until_its_replacement_exists():
    cluster = Cluster(a=2000, b=2000, s=2000)
    cluster.want(spares={"": 1})
    await cluster.settle()
    cluster.lose("a")
    await cluster.settle()
    assert cluster.split == "s4 b4"


@in_virtual_time
async def test_a_shard_that_the_coordinator_is_late_to_hear_is_not_failed_at_once():
    cluster = await ready(a=2000, b=2000)
    cluster.states["c"] = state("c", 2000)
    cluster.member("c")
    cluster.coordinator_is(unreachable=("c",))
    assert (await cluster.settle()).health["c"] == "Healthy"
    await asyncio.sleep(cluster.desired.patience.detection_seconds + 1)
    assert (await cluster.settle()).health["c"] == "Failed"


async def test_it_stays_ready_when_a_retired_shard_disappears():
    cluster = await ready(a=2000, b=2000, c=2000)
    cluster.member("c", leaving=True)
    assert (await cluster.settle()).phase == "Ready"
    cluster.want(members=cluster.desired.members[:2])
    assert (await cluster.loop.tick(cluster.desired)).phase == "Ready"


@pytest.mark.parametrize(
    ("reason", "phase"), [("StaleOrder", "Pending"), ("HandedOver", "Pending"), ("PeerFailed", "Failed")]
)
async def test_a_directive_that_crosses_with_a_change_of_coordinator_or_model_is_no_failure(reason, phase):
    async def refuse(directive):
        raise LayerlineError(reason, "too late")

    cluster = Cluster(a=2000)
    cluster.apply = refuse
    assert (await cluster.settle()).phase == phase
