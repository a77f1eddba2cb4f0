"""Which shards the coordinator goes on showing as lost, where pods come and go under new names."""

import asyncio

from simulation.stories import FIVE, FOUR, story


@story(3, FOUR)
async def test_a_killed_shard_is_remembered_until_its_replacement_answers(world):
    roster, victim = world.served.supervisor.monitor, world.stages[1]
    world.owner.creating = False
    world.owner.delete(victim)
    await asyncio.sleep(60)
    assert world.state.phase == "Serving" and list(roster.lost) == [victim.name]
    world.owner.creating = True
    await world.until_ready()
    assert not roster.lost


@story(3, FIVE)
async def test_a_shard_that_leaves_in_good_order_is_not_lost(world):
    world.owner.creating, leaving = False, world.stages[0]
    world.owner.drain(leaving)
    await world.until(lambda: leaving not in world.owner.pods, "lets the pod go")
    await asyncio.sleep(30)
    assert not world.served.supervisor.monitor.lost
