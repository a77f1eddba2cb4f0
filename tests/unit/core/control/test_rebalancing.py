"""When the loop moves layers for speed: by itself, and on `spec.rebalance.request`."""

from layerline.control.loop import ControlLoop
from support.control import POLICY, Cluster, in_virtual_time, ready
from support.planning import MIB, model, split_of


def request(cluster, number):
    cluster.want(rebalancing=POLICY.model_copy(update={"enabled": False, "request": number}))


async def outcome(cluster):
    rebalanced = (await cluster.settle()).rebalanced
    return rebalanced.request, rebalanced.outcome, cluster.split


@in_virtual_time
async def test_an_imbalance_must_pass_the_threshold():
    cluster = await ready(model(40), a=9000, b=9000)
    await cluster.serve(300, steps=100, a=1.4)
    assert cluster.split == "a20 b20"
    await cluster.serve(300, steps=100, a=2)
    assert cluster.split == "a14 b26"


@in_virtual_time
async def test_a_stage_is_judged_by_what_its_own_layers_cost():
    light, heavy = (model().layers[0].model_copy(update={"weight_bytes": mib * MIB}) for mib in (10, 100))
    profile = model().model_copy(update={"layers": (light,) * 40 + (heavy,) * 4})
    cluster = await ready(profile, a=9000, b=9000)
    await cluster.serve(300, steps=100, a=1, b=10)
    assert cluster.split == "a40 b4"
    await cluster.serve(40, steps=100, a=3, b=10)
    assert cluster.split in ("a20 b24", "a21 b23")


@in_virtual_time
async def test_an_imbalance_waits_for_the_cool_down():
    cluster = await ready(a=2000, b=2000)
    await cluster.serve(50, steps=1000, a=3)
    assert cluster.split == "a4 b4"
    await cluster.serve(30, steps=1000, a=3)
    assert cluster.split == "a2 b6"


@in_virtual_time
async def test_an_imbalance_must_last_for_enough_steps():
    cluster = await ready(a=2000, b=2000)
    for _ in range(5):
        await cluster.serve(80, steps=10, a=3)
        await cluster.serve(40, steps=10)
    assert cluster.split == "a4 b4"
    await cluster.serve(160, steps=10, a=3)
    assert cluster.split == "a2 b6"


@in_virtual_time
async def test_rebalancing_can_be_turned_off():
    cluster = await ready(a=2000, b=2000)
    cluster.want(rebalancing=POLICY.model_copy(update={"enabled": False}))
    await cluster.serve(300, steps=1000, a=3)
    assert cluster.split == "a4 b4"


@in_virtual_time
async def test_noisy_timings_do_not_move_layers_back_and_forth():
    cluster = await ready(a=2000, b=2000, c=2000)
    for slowdown in (3, 2.6, 3.4) * 3:
        await cluster.serve(200, steps=100, a=slowdown)
    assert len({split_of(decision.target) for decision in cluster.saved}) == 2


@in_virtual_time
async def test_a_request_overrides_the_policy_once_even_across_a_restart():
    cluster = await ready(model(40), a=9000, b=9000)
    await cluster.serve(10, steps=30, a=1.4)  # under the threshold, the samples and the cool-down
    request(cluster, 1)
    assert await outcome(cluster) == (1, "Moved", "a18 b22")

    cluster.loop = ControlLoop(cluster, cluster.saved[-1])
    await cluster.serve(10, steps=30, b=3)
    for number in (1, 0):
        request(cluster, number)
        assert await outcome(cluster) == (1, "Moved", "a18 b22")
    request(cluster, 2)
    assert await outcome(cluster) == (2, "Moved", "a30 b10")


@in_virtual_time
async def test_a_request_says_why_nothing_moved():
    cluster = await ready(a=2000, b=2000)
    request(cluster, 1)
    assert await outcome(cluster) == (1, "NotMeasured", "a4 b4")
    await cluster.serve(10, steps=5, a=3)
    request(cluster, 2)
    assert await outcome(cluster) == (2, "NotMeasured", "a4 b4")
    await cluster.serve(10, steps=30)
    request(cluster, 3)
    assert await outcome(cluster) == (3, "Unchanged", "a4 b4")


@in_virtual_time
async def test_a_request_waits_for_a_recovery():
    cluster = await ready(a=2000, b=2000)
    cluster.obedient = False
    cluster.lose("a")
    request(cluster, 1)
    assert (await cluster.settle()).rebalanced.request == 0
    cluster.obedient = True
    await cluster.apply(cluster.saved[-1].directive)
    assert await outcome(cluster) == (1, "NotMeasured", "b8")


@in_virtual_time
async def test_a_replica_that_starts_later_does_not_act_on_an_earlier_request():
    cluster = Cluster(a=2000, b=2000)
    request(cluster, 7)
    await cluster.loop.tick(cluster.desired)
    await cluster.serve(10, steps=30, a=3)
    assert await outcome(cluster) == (7, "NotMeasured", "a4 b4")
