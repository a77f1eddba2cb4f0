"""What a drain does to long streams, to stalled ones and to the requests that come meanwhile."""

import asyncio

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.directive import UpgradePolicy
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline.spec.rollout import Rollout
from layerline_coordinator.sequence.sequence import Sequence
from layerline_operator.controller import reconcile_loop
from simulation.clock import now
from simulation.stories import SIDE_BY_SIDE, SWAP, check_serves_only, reach_step, story

DEFAULT_ROLLOUT = {"progressDeadlineSeconds": None}


@pytest.fixture(autouse=True)
def slow_reconciles(monkeypatch):
    """These stories wait for minutes, and would spend most of their CPU time on idle reconciles."""
    monkeypatch.setattr(reconcile_loop, "_LEAST_PAUSE_SECONDS", 2.0)


async def start_long_stream(cluster):
    """Stops the clients, and starts one stream that takes about 4 s for each of its 60 tokens."""
    await cluster.clients.stop()
    for pod in cluster.pods():
        pod.slowdown = 12.0
    stream = cluster.spawn(cluster.clients.complete([1], 60, seed=4))
    await asyncio.sleep(10)
    return stream


def test_a_release_that_needs_a_number_reads_no_limit_as_a_month():
    sent = UpgradePolicy.model_validate_json(Rollout().upgrades().model_dump_json())
    assert (sent.drain_seconds, sent.drain_limit) == (30 * 24 * 3600, None)
    assert UpgradePolicy.model_validate_json('{"drain_seconds": 120.0}').drain_limit == 120
    assert [Rollout(drainSeconds=n).upgrades().drain_limit for n in (0, 86400)] == [0, 86400]


@story(2, SWAP, rollout=DEFAULT_ROLLOUT)
async def test_by_default_a_swap_waits_for_a_stream_that_makes_progress(cluster):
    stream, new = await start_long_stream(cluster), cluster.publish()
    await reach_step(cluster, "Draining")
    began, held = now(), cluster.spawn(cluster.clients.complete([2], 2))
    await stream
    assert now() - began > 150
    await held
    await check_serves_only(cluster, new)


@story(2, SWAP, rollout={"progressDeadlineSeconds": 30}, recovery={"holdSeconds": 20})
async def test_new_requests_are_served_beside_a_long_stream_and_the_upgrade_still_ends(cluster):
    stream, new = await start_long_stream(cluster), cluster.publish()
    await reach_step(cluster, "Draining")
    began = now()
    await cluster.clients.complete([2], 2)
    assert 10 < now() - began < 30 and cluster.clients.last_version == cluster.first_version
    cluster.clients.start(2, max_length=5)
    await stream
    await cluster.until(lambda: cluster.clients.last_version == new, "serves the new model")
    assert "RolloutFailed" not in cluster.event_reasons


@story(2, SIDE_BY_SIDE, rollout=DEFAULT_ROLLOUT, recovery={"holdSeconds": 60})
async def test_after_a_loss_neither_model_s_requests_fail_for_an_old_stream_s_length(cluster):
    stream, new = await start_long_stream(cluster), cluster.publish()
    await reach_step(cluster, "Finishing")
    cluster.kubelet.crash(cluster.stages[1], restart_after=2)
    await asyncio.sleep(1)
    began, held = now(), cluster.spawn(cluster.clients.complete([2], 2))
    await stream
    assert now() - began > 130
    await held
    await check_serves_only(cluster, new)


@pytest.mark.parametrize("cause", ["swap", "side-by-side", "eviction"])
def test_a_stream_that_makes_no_progress_is_ended_and_no_other_request(cause, monkeypatch):
    may_sample = Sequence.may_sample.fget
    stuck = property(lambda s: may_sample(s) and not (s.begun and s.tokens[0] == 77))
    memory = SIDE_BY_SIDE if cause == "side-by-side" else SWAP

    @story(2, memory, rollout=DEFAULT_ROLLOUT, recovery={"holdSeconds": 60})
    async def play(cluster):
        await cluster.clients.stop()
        monkeypatch.setattr(Sequence, "may_sample", stuck)
        # This invariant would report the stall.
        monkeypatch.setattr(cluster.invariants, "check_steps_in_flight", lambda: None)
        request = Generation(tokens=[77], max_tokens=9, ignore_eos=True)
        handle = cluster.coordinator.served.engine.submit(request)
        await handle.next()
        if cause == "eviction":
            cluster.kubelet.has_room = False
            leaving = cluster.stages[0]
            assert cluster.kubelet.evict(leaving)
        else:
            cluster.publish()
        await asyncio.sleep(10)
        held = cluster.spawn(cluster.clients.complete([2], 2))
        with pytest.raises(LayerlineError, match="no progress for 60 s"):
            async with asyncio.timeout(200):
                while not await handle.next():
                    pass  # It was a keep-alive.
        if cause == "eviction":
            await asyncio.sleep(5)
            assert leaving not in cluster.pods()
            cluster.kubelet.has_room = True
        await held
        await check_serves_only(cluster, cluster.requested_version)

    play()
