"""Changes of the model, with what each should cost. A failed or mixed answer fails any of them."""

import asyncio

import pytest

from layerline.errors import LayerlineError
from layerline.protocol.directive import Timeouts, UpgradePolicy
from simulation import clock, model
from simulation.stories import ALL, FOUR, split, story

SIDE_BY_SIDE, SWAP = ALL, FOUR  # memories of two shards
either_way = pytest.mark.parametrize("memory", [SIDE_BY_SIDE, SWAP], ids=["side-by-side", "swap"])


async def reach(world, step):
    deadline = clock.now() + 60
    while not (world.state.upgrade and world.state.upgrade.step == step):
        assert clock.now() < deadline, f"it never gets to {step}"
        await asyncio.sleep(0.01)


async def serves_only(world, revision):
    await world.until_ready()
    await world.stop_clients()
    await world.until_ready()
    await asyncio.sleep(2)
    await world.check_calm()
    assert world.answers[-1][2] == world.state.plan.model.revision == revision


@story(2, SIDE_BY_SIDE)
async def test_with_room_for_both_no_request_waits_and_old_streams_finish_on_the_old_model(world):
    long_stream = world.spawn(world.ask([1], 60, seed=3))
    new = world.publish()
    await reach(world, "Finishing")
    assert world.owner.report.upgrading.side_by_side
    await world.until(lambda: world.answers[-1][2] == new, "answers from the new model")
    assert not long_stream.done()
    await serves_only(world, new)
    assert max(first - asked for asked, first, _ in world.answers) < 2  # a trip round the ring takes 0.32 s
    assert world.state.counters.recoveries == 0


@story(2, SWAP)
async def test_with_room_for_one_requests_wait_for_the_drain_and_a_load_from_disk(world):
    new = world.publish()
    await reach(world, "Swapping")
    drained = clock.now()
    assert not world.owner.report.upgrading.side_by_side
    await world.until(lambda: world.answers[-1][2] == new, "answers from the new model")
    assert world.answers[-1][1] - drained < 1.7  # from the source, the load alone takes 1.2 s
    assert world.owner.report.serving
    await serves_only(world, new)


@story(2, SWAP, upgrades=UpgradePolicy(drain_seconds=2))
async def test_a_stream_that_outlasts_the_drain_limit_is_told_so(world):
    await world.stop_clients()
    new = world.publish()
    with pytest.raises(LayerlineError, match="did not end within 2 s") as error:
        await world.ask([1], 60, seed=3)
    assert error.value.reason == "DrainLimit"
    await serves_only(world, new)


@either_way
@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("unsupported", "UnsupportedModel"),
        ("oversized", "ModelDoesNotFit"),
        ("unreadable", "ModelChanged"),
        ("stalls", "ProgressDeadlineExceeded"),
        ("not-finite", "CheckFailed"),
        ("kills", "UpgradeInterrupted"),
    ],
)
def test_a_bad_model_leaves_the_old_one_and_is_not_tried_again(memory, flaw, reason):
    @story(2, memory)
    async def tell(world):
        world.publish(model.profile(30, 128, 64 << 10) if flaw == "oversized" else None, flaw)
        await world.until_report(lambda report: report.rejection and not report.busy, "refuses it")
        await asyncio.sleep(70)  # a shard that was killed thrice is set aside for a while
        epoch, saves = world.state.epoch, world.saves
        await world.stop_clients()
        await asyncio.sleep(100)
        report = world.owner.report
        assert (report.phase, report.rejection.reason, report.serving) == ("Failed", reason, True)
        assert (world.state.epoch, world.saves) == (epoch, saves)
        assert {revision for *_, revision in world.answers} == {"0"}
        await world.check_calm()

    tell()


STEPS = pytest.mark.parametrize(
    ("memory", "step"),
    [
        *((SIDE_BY_SIDE, step) for step in ("Loading", "Checking", "Finishing")),
        *((SWAP, step) for step in ("Staging", "Draining", "Swapping", "Checking")),
    ],
)


def replace_a_shard(world):
    world.owner.delete(world.stages[0])


def crash_a_shard(world):
    world.owner.kill(world.stages[1], restart_after=2)


def restart_the_operator(world):
    world.owner.restart(after=0.5)


def lose_the_operator_and_a_shard(world):
    world.owner.restart(after=40)
    crash_a_shard(world)


def restart_the_coordinator(world):
    world.spawn(world.restart_coordinator())


def edit_again(world):
    world.publish(model.profile(6, 128, 64 << 10))


def undo(world):
    world.owner.release = world.releases["0"]


@STEPS
@pytest.mark.parametrize(
    "event",
    [
        replace_a_shard,
        crash_a_shard,
        restart_the_operator,
        lose_the_operator_and_a_shard,
        restart_the_coordinator,
        edit_again,
        undo,
    ],
)
def test_whatever_happens_at_whichever_step_the_last_edit_wins(memory, step, event):
    @story(2, memory)
    async def tell(world):
        world.spawn(world.ask([1], 40, seed=3))
        world.publish()
        await reach(world, step)
        event(world)
        await serves_only(world, world.owner.release.location.revision)

    tell()


@either_way
def test_the_coordinator_finishes_an_upgrade_with_nobody_to_ask(memory):
    @story(2, memory)
    async def tell(world):
        new = world.publish()
        await world.until(lambda: world.state.upgrade, "starts")
        world.owner.restart(after=60)
        await asyncio.sleep(30)
        assert (world.answers[-1][2], world.state.upgrade) == (new, None)
        await serves_only(world, new)

    tell()


@story(2, SWAP, patience=Timeouts(hold_seconds=40), upgrades=UpgradePolicy())
async def test_a_swap_that_stalls_is_rolled_back_while_the_held_requests_still_have_time(world):
    world.disk_seconds = 25
    world.publish()
    await world.until_report(lambda report: report.rejection and not report.busy, "rolls back")
    assert "no progress for 20 s" in world.owner.report.rejection.message


@story(2, SWAP, patience=Timeouts(hold_seconds=20))
async def test_a_slow_swap_holds_requests_for_as_long_as_it_progresses(world):
    world.disk_seconds = 8
    await serves_only(world, world.publish())


@story(2, SWAP)
async def test_an_edit_rescues_a_service_whose_model_is_gone(world):
    await world.stop_clients()
    world.offline.add("0")
    await world.replace_coordinator()
    await asyncio.sleep(5)
    new = world.publish()
    await world.until_ready()
    await world.ask([1], 5)
    await serves_only(world, new)


@story(2, SIDE_BY_SIDE, upgrades=UpgradePolicy(drain_seconds=1))
async def test_a_ring_that_is_coming_back_is_not_swapped(world):
    world.spawn(world.ask([1], 60, seed=3))
    await asyncio.sleep(2)
    for pod in world.stages:
        world.owner.kill(pod, restart_after=0.001)
    await serves_only(world, world.publish())


@story(2, SWAP)
async def test_a_source_that_is_away_for_a_while_refuses_nothing_and_frees_no_pod(world):
    world.offline.add(new := world.publish())
    await asyncio.sleep(10)
    assert (world.owner.report.rejection, world.owner.report.busy) == (None, True)
    world.offline.clear()
    await serves_only(world, new)


@story(2, SIDE_BY_SIDE)
async def test_a_model_that_keeps_killing_the_coordinator_is_given_up(world):
    world.publish()
    for _ in range(3):
        await reach(world, "Checking")
        await world.restart_coordinator()
    await world.until_report(lambda report: report.rejection, "gives up")
    assert "the coordinator was lost" in world.owner.report.rejection.message


@story(2, SWAP)
async def test_a_pause_withdraws_what_has_not_held_a_request_and_starts_nothing(world):
    world.publish(flaw="stalls")
    await reach(world, "Staging")
    world.owner.paused = True
    await asyncio.sleep(3)
    assert (world.state.upgrade, world.owner.report.upgrading) == (None, None)
    new = world.publish()
    await asyncio.sleep(30)
    assert (world.state.upgrade, world.served.model.revision) == (None, "0")
    world.owner.paused = False
    await serves_only(world, new)


@story(2, SWAP)
async def test_a_model_that_needs_the_pods_of_the_same_edit_waits_for_them(world):
    world.setup.groups[0].count = 3
    new = world.publish(model.profile(11, 128, 64 << 10))
    await serves_only(world, new)
    assert len(split(world)) == 3


@story(2, SWAP)
async def test_a_smaller_model_gets_out_of_an_outage(world):
    await world.stop_clients()
    world.setup.groups[0].count = 1
    await world.until(lambda: len(world.owner.pods) == 1, "loses a shard")
    waiting = world.spawn(world.ask([1], 5))
    new = world.publish(model.profile(3, 128, 64 << 10))
    await serves_only(world, new)
    assert waiting.done()


@story(2, SWAP, patience=Timeouts(hold_seconds=20))
async def test_asleep_it_has_no_shards_and_a_request_wakes_it_however_late(world):
    await world.stop_clients()
    for _ in range(2):
        world.owner.asleep = True
        await asyncio.sleep(100)
        report = world.owner.report
        assert (world.owner.pods, report.asleep, report.serving, report.phase) == ([], True, True, "Ready")
        await world.ask([1], 5)
    await serves_only(world, "0")


@pytest.mark.parametrize("delay", [0, 0.5, 1, 1.1, 1.5, 2, 2.2, 3])
def test_a_request_that_comes_as_it_falls_asleep_is_answered(delay):
    @story(2, SWAP)
    async def tell(world):
        await world.stop_clients()
        world.owner.asleep = True
        await asyncio.sleep(delay)
        await world.ask([1], 5)
        await serves_only(world, "0")

    tell()
