"""Stories in which the shards go away for want of requests, and a request brings them back."""

import asyncio

import pytest

from simulation.repetitions import long_except
from simulation.stories import FOUR, check_serves_only, story

IDLE_SECONDS = 10
IDLE_TIMEOUT = {"idleTimeoutSeconds": IDLE_SECONDS}


@story(2, FOUR, recovery={"holdSeconds": 20}, service=IDLE_TIMEOUT)
async def test_asleep_it_has_no_shards_and_a_request_wakes_it_however_late(cluster):
    await cluster.clients.stop()
    for _ in range(2):
        await asyncio.sleep(IDLE_SECONDS + 50)
        assert (cluster.pods(), cluster.phase) == ([], "Asleep")
        assert cluster.condition("Available")["status"] == cluster.condition("Ready")["status"] == "True"
        await cluster.clients.complete([1], 5)
    cluster.edit(service={"idleTimeoutSeconds": None})
    await check_serves_only(cluster, cluster.first_version)


@pytest.mark.parametrize("delay", long_except([0, 0.1, 0.25, 0.5, 1, 1.1, 1.5, 2, 2.2, 3], quick={0, 1.1}))
def test_a_request_that_comes_as_it_falls_asleep_is_served(delay):
    @story(2, FOUR, service=IDLE_TIMEOUT)
    async def play(cluster):
        await cluster.clients.stop()
        await cluster.until(lambda: "FellAsleep" in cluster.event_reasons, "falls asleep")
        await asyncio.sleep(delay)
        await cluster.clients.complete([1], 5)
        cluster.edit(service={"idleTimeoutSeconds": None})
        await check_serves_only(cluster, cluster.first_version)

    play()
