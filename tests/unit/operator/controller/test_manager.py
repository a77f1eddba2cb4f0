"""Runs the real reconcile loops of several resources, over an API server and pods in memory."""

import asyncio
import threading

import pytest

from layerline.control import loop
from layerline_operator.controller import reconcile_loop
from support.world import TIMEOUT_SECONDS, World, operated, until

pytestmark = pytest.mark.slow


@pytest.fixture
async def world(monkeypatch):
    async with operated(World(), monkeypatch) as world:
        yield world


@pytest.mark.parametrize("what", ["the API server", "a source", "a shard", "a coordinator"])
async def test_a_resource_that_hangs_holds_up_no_other(world, what):
    world.hangs = what
    world.add("stuck")
    await until(world.hanging.is_set)
    world.add("plain")
    await until(lambda: world.is_ready("plain"))
    assert not world.is_ready("stuck")


async def test_resources_that_plan_for_long_hold_up_no_other(world, monkeypatch):
    decide, may_finish, planning, given_up = loop.decide, threading.Event(), [], []

    def slowly(observed, *arguments, **named):
        if observed.desired.members[0].name.startswith("stuck") and not (may_finish.is_set() or given_up):
            planning.append(observed)
            if not may_finish.wait(TIMEOUT_SECONDS):
                given_up.append(observed)
        return decide(observed, *arguments, **named)

    monkeypatch.setattr(loop, "decide", slowly)
    stuck = [f"stuck-{number}" for number in range(8)]
    try:
        for name in stuck:
            world.add(name)
        await until(lambda: len(planning) == len(stuck))
        world.add("plain")
        await until(lambda: world.is_ready("plain"))
        assert not given_up and not any(map(world.is_ready, stuck))
    finally:
        may_finish.set()
    await until(lambda: all(map(world.is_ready, stuck)))


async def test_at_rest_nothing_is_written_or_dialled(world, monkeypatch):
    monkeypatch.setattr("layerline_operator.children.client._RECHECK_SECONDS", 0)
    world.add("plain")
    await until(lambda: world.is_ready("plain"))
    await world.reconciles(2)
    writes = list(world.writes)
    await world.reconciles(5)
    assert world.writes == writes
    assert list(world.dialled.values()) == [1, 1, 1]


async def test_a_connection_that_fails_is_dialled_anew(world):
    world.add("plain")
    await until(lambda: world.is_ready("plain"))
    world.failing = set(world.dialled)
    await until(lambda: list(world.dialled.values()) == [2, 2, 2])
    assert len(world.open) == 3


async def test_connections_end_with_their_pods_and_with_the_resource(world):
    world.add("plain")
    await until(lambda: world.is_ready("plain"))
    first = set(world.open)
    for address in list(world.dialled):
        await world.delete("Pod", "team", address.partition(":")[0])
    world.manager.wake("plain")
    await until(lambda: len(world.open) == 3 and not first & world.open)
    world.manager.remove("plain")
    await until(lambda: not world.open)


@pytest.mark.parametrize("turns", range(4))
async def test_a_task_that_has_just_been_woken_can_be_stopped(world, monkeypatch, turns):
    world.add("plain")
    await until(lambda: world.is_ready("plain"))
    monkeypatch.setattr(reconcile_loop, "_RESTING_SECONDS", 10 * TIMEOUT_SECONDS)
    await asyncio.sleep(0.05)  # The task is then most likely pausing.
    world.manager.wake("plain")
    for _ in range(turns):
        await asyncio.sleep(0)
    world.manager.remove("plain")
    await until(lambda: not world.manager.resources())


async def test_many_resources_are_reconciled_less_often_but_an_event_counts_at_once(world, monkeypatch):
    world.add("plain")
    await until(lambda: world.is_ready("plain"))
    await world.reconciles(2)
    monkeypatch.setattr("layerline_operator.controller.manager._MAX_RESOURCES_AT_FULL_RATE", 1e-9)
    await asyncio.sleep(0.02)  # This lets a pause end that began before the change.
    shard = world.shards()[0]
    asked = world.asked[shard]
    await asyncio.sleep(0.1)
    assert world.asked[shard] <= asked + 1
    await world.delete("Pod", "team", shard.partition(":")[0])
    world.writes.clear()
    world.manager.wake("plain")
    await until(lambda: "Pod" in dict(world.writes))
