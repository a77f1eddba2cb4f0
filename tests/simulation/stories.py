"""What the stories share. A story is a test that plays one particular sequence of events on one group."""

import asyncio

from simulation.clock import now
from simulation.cluster import ClusterConfig, shard_group, simulate
from simulation.fakes.model import MIB
from simulation.invariants import check_at_rest

# The model has 8 layers. A shard with one of these memories holds so many of them, with the smallest KV pool.
FOUR, FIVE, ALL = (int((108 * layers + 210) * 1.02) * MIB for layers in (4, 5, 11))
# Two shards with one of these memories upgrade the model by this strategy.
SIDE_BY_SIDE, SWAP = ALL, FOUR


def story(count, memory, spares=0, shared_memory=None, **spec):
    """Makes a test of `play(cluster)`, which starts on a Ready cluster that three clients keep busy.

    The cluster has one group of shards, named "a". The other keywords are sections of the resource's spec.
    """

    def decorate(play):
        async def with_clients(cluster):
            cluster.clients.start(3, max_length=20)
            await asyncio.sleep(3)
            await play(cluster)
            await cluster.clients.stop()

        def test():
            shards = [shard_group("a", count, memory, spares=spares)]
            simulate(ClusterConfig({"shards": shards, **spec}, shared_memory=shared_memory), with_clients)

        return test

    return decorate


async def reach_step(cluster, step):
    """Waits until the coordinator's model upgrade is at the step."""
    deadline = now() + 60
    while not (cluster.state.upgrade and cluster.state.upgrade.step == step):
        assert now() < deadline, f"it never gets to {step}"
        await asyncio.sleep(0.01)


async def check_serves_only(cluster, version):
    """Stops the clients, and checks that the cluster comes to rest on this version of the model."""
    await cluster.until_ready()
    await cluster.clients.stop()
    await cluster.until_ready()
    await asyncio.sleep(2)
    await check_at_rest(cluster)
    assert cluster.clients.last_version == cluster.version_of(cluster.state.plan.model.revision) == version


async def until_rolled_back(cluster):
    """Waits until the latest rollout has been rolled back, and returns the Ready condition that says why."""
    await cluster.until(lambda: cluster.rollout_phase == "RolledBack", "rolls back")
    return cluster.condition("Ready")
