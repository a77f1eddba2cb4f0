"""What the tests of particular faults share."""

import asyncio

from simulation.model import MIB
from simulation.owner import Group
from simulation.world import Setup, simulate

# The model has 8 layers. These memories hold so many of them with the smallest pool.
FOUR, FIVE, ALL = (int((108 * layers + 160) * 1.02) * MIB for layers in (4, 5, 11))


def story(count, memory, spares=0, **setup):
    """Runs the test as a story, with clients asking all the while."""

    def decorate(tell):
        async def with_clients(world):
            world.start_clients(3, longest=20)
            await asyncio.sleep(3)
            await tell(world)
            await world.stop_clients()

        def test():
            simulate(Setup([Group("a", count, memory, spares)], **setup), with_clients)

        return test

    return decorate


def split(world):
    return [(stage.display_name, len(stage.layers.indices)) for stage in world.state.plan.stages]


def reasons(world):
    return [notice.reason for notice in world.notices]
