"""What a drain does to long streams, to stalled ones and to the requests that come meanwhile."""

import asyncio

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.directive import Timeouts, UpgradePolicy
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline.spec.rollout import Rollout
from layerline_coordinator.sequence.sequence import Sequence
from simulation import clock
from simulation.stories import story
from simulation.test_upgrades import SIDE_BY_SIDE, SWAP, reach, serves_only

BY_DEFAULT = Rollout().upgrades()


async def long_stream(world):
    """It takes about 4 s for each of its 60 tokens, on the same shards as before."""
    await world.stop_clients()
    for pod in world.owner.pods:
        pod.slowdown = 12.0
    stream = world.spawn(world.ask([1], 60, seed=4))
    await asyncio.sleep(10)
    return stream


def test_a_release_that_needs_a_number_reads_no_limit_as_a_month():
    sent = UpgradePolicy.model_validate_json(BY_DEFAULT.model_dump_json())
    assert (sent.drain_seconds, sent.drain_limit) == (30 * 24 * 3600, None)
    assert UpgradePolicy.model_validate_json('{"drain_seconds": 120.0}').drain_limit == 120
    assert [Rollout(drainSeconds=n).upgrades().drain_limit for n in (0, 86400)] == [0, 86400]


@story(2, SWAP, upgrades=BY_DEFAULT)
async def test_by_default_a_swap_waits_for_a_stream_that_makes_progress(world):
    stream, new = await long_stream(world), world.publish()
    await reach(world, "Draining")
    began, held = clock.now(), world.spawn(world.ask([2], 2))
    await stream
    assert clock.now() - began > 150
    await held
    await serves_only(world, new)


@story(2, SWAP, upgrades=Rollout(progressDeadlineSeconds=30).upgrades(), patience=Timeouts(hold_seconds=20))
async def test_new_requests_are_served_beside_a_long_stream_and_the_upgrade_still_ends(world):
    stream, new = await long_stream(world), world.publish()
    await reach(world, "Draining")
    began = clock.now()
    await world.ask([2], 2)
    assert 10 < clock.now() - began < 30 and world.answers[-1][2] == "0"
    world.start_clients(2, longest=5)
    await stream
    await world.until(lambda: world.answers[-1][2] == new, "answers from the new model")
    assert not world.owner.report.rejection


@story(2, SIDE_BY_SIDE, upgrades=BY_DEFAULT, patience=Timeouts(hold_seconds=60))
async def test_after_a_loss_neither_model_s_requests_fail_for_an_old_stream_s_length(world):
    stream, new = await long_stream(world), world.publish()
    await reach(world, "Finishing")
    world.owner.kill(world.stages[1], restart_after=2)
    await asyncio.sleep(1)
    began, held = clock.now(), world.spawn(world.ask([2], 2))
    await stream
    assert clock.now() - began > 130
    await held
    await serves_only(world, new)


@pytest.mark.parametrize("cause", ["swap", "side-by-side", "eviction"])
def test_a_stream_that_makes_no_progress_is_ended_and_no_other_request(cause, monkeypatch):
    may_sample = Sequence.may_sample.fget
    stuck = property(lambda s: may_sample(s) and not (s.begun and s.tokens[0] == 77))

    memory = SIDE_BY_SIDE if cause == "side-by-side" else SWAP

    @story(2, memory, upgrades=BY_DEFAULT, patience=Timeouts(hold_seconds=60))
    async def tell(world):
        await world.stop_clients()
        monkeypatch.setattr(Sequence, "may_sample", stuck)
        monkeypatch.setattr(world, "note_report", lambda report: None)  # it would report the stall
        monkeypatch.setattr("simulation.owner.GRACE_SECONDS", 3600)
        ticket = world.served.engine.submit(Generation(tokens=[77], max_tokens=9, ignore_eos=True))
        await ticket.next()
        if cause == "eviction":
            world.owner.creating = False
            world.owner.drain(leaving := world.stages[0])
        else:
            world.publish()
        await asyncio.sleep(10)
        held = world.spawn(world.ask([2], 2))
        with pytest.raises(LayerlineError, match="no progress for 60 s"):
            await asyncio.wait_for(ticket.next(), 200)
        if cause == "eviction":
            await asyncio.sleep(5)
            assert leaving not in world.owner.pods
            world.owner.creating = True
        await held
        await serves_only(world, world.owner.release.location.revision)

    tell()
