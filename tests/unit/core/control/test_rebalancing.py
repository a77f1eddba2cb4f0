"""`spec.rebalance.request`, in the control loop."""

from layerline.control.loop import ControlLoop
from support.control import POLICY, Cluster, in_virtual_time, ready
from support.planning import model


def request(cluster, number):
    cluster.want(rebalancing=POLICY.model_copy(update={"enabled": False, "request": number}))


async def answer(cluster):
    rebalanced = (await cluster.settle()).rebalanced
    return rebalanced.request, rebalanced.outcome, cluster.split


@in_virtual_time
async def test_it_overrides_the_policy_once_even_across_a_restart():
    cluster = await ready(model(40), a=9000, b=9000)
    await cluster.serve(10, steps=30, a=1.4)  # under the threshold, the samples and the cool-down
    request(cluster, 1)
    assert await answer(cluster) == (1, "Moved", "a18 b22")

    cluster.loop = ControlLoop(cluster, cluster.saved[-1])
    await cluster.serve(10, steps=30, b=3)
    for number in (1, 0):
        request(cluster, number)
        assert await answer(cluster) == (1, "Moved", "a18 b22")
    request(cluster, 2)
    assert await answer(cluster) == (2, "Moved", "a30 b10")


@in_virtual_time
async def test_it_says_why_nothing_moved():
    cluster = await ready(a=2000, b=2000)
    request(cluster, 1)
    assert await answer(cluster) == (1, "NotMeasured", "a4 b4")
    await cluster.serve(10, steps=5, a=3)
    request(cluster, 2)
    assert await answer(cluster) == (2, "NotMeasured", "a4 b4")
    await cluster.serve(10, steps=30)
    request(cluster, 3)
    assert await answer(cluster) == (3, "Unchanged", "a4 b4")


@in_virtual_time
async def test_it_waits_for_a_recovery():
    cluster = await ready(a=2000, b=2000)
    cluster.obedient = False
    cluster.lose("a")
    request(cluster, 1)
    assert (await cluster.settle()).rebalanced.request == 0
    cluster.obedient = True
    await cluster.apply(cluster.saved[-1].directive)
    assert await answer(cluster) == (1, "NotMeasured", "b8")


@in_virtual_time
async def test_a_replica_that_starts_later_owes_no_answer():
    cluster = Cluster(a=2000, b=2000)
    request(cluster, 7)
    await cluster.loop.tick(cluster.goal)
    await cluster.serve(10, steps=30, a=3)
    assert await answer(cluster) == (7, "NotMeasured", "a4 b4")
