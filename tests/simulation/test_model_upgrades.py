"""Stories in which one replica changes its model. A failed request or a mixed output fails any of them."""

import asyncio
from itertools import product

import pytest

from layerline.errors import LayerlineError
from simulation.clock import now
from simulation.fakes import model
from simulation.invariants import check_at_rest
from simulation.repetitions import long_except
from simulation.stories import SIDE_BY_SIDE, SWAP, check_serves_only, reach_step, story, until_rolled_back

MEMORY = {"side-by-side": SIDE_BY_SIDE, "swap": SWAP}


def with_layers(count):
    return model.profile(count, 128, 64 << 10)


async def until_served_by(cluster, version):
    await cluster.until(lambda: cluster.clients.last_version == version, "serves the new model")


@story(2, SIDE_BY_SIDE)
async def test_with_room_for_both_no_request_waits_and_old_streams_finish_on_the_old_model(cluster):
    long_stream = cluster.spawn(cluster.clients.complete([1], 60, seed=3))
    new = cluster.publish()
    await reach_step(cluster, "Finishing")
    assert cluster.status["rollout"]["strategy"] == "SideBySide"
    await until_served_by(cluster, new)
    assert not long_stream.done()
    await check_serves_only(cluster, new)
    # A trip through the pipeline takes 0.32 s.
    assert max(token.received_at - token.sent_at for token in cluster.clients.first_tokens) < 2
    assert cluster.state.counters.recoveries == 0


@story(2, SWAP)
async def test_with_room_for_one_requests_wait_for_the_drain_and_a_load_from_disk(cluster):
    new = cluster.publish()
    await reach_step(cluster, "Swapping")
    drained_at = now()
    assert cluster.status["rollout"]["strategy"] == "Swap"
    await until_served_by(cluster, new)
    # From the source, the load alone would take 1.2 s.
    assert cluster.clients.first_tokens[-1].received_at - drained_at < 1.7
    assert cluster.condition("Available")["status"] == "True"
    await check_serves_only(cluster, new)


@story(2, SWAP, rollout={"drainSeconds": 2})
async def test_a_stream_that_outlasts_the_drain_limit_is_told_so(cluster):
    await cluster.clients.stop()
    new = cluster.publish()
    with pytest.raises(LayerlineError, match="did not end within 2 s") as error:
        await cluster.clients.complete([1], 60, seed=3)
    assert error.value.reason == "DrainLimit"
    await check_serves_only(cluster, new)


REASONS = {
    "unsupported": "UnsupportedModel",
    "oversized": "ModelDoesNotFit",
    "unreadable": "ModelChanged",
    "stalls": "ProgressDeadlineExceeded",
    "not-finite": "CheckFailed",
    "kills": "UpgradeInterrupted",
}


@pytest.mark.parametrize(
    ("flaw", "strategy"),
    long_except(product(REASONS, MEMORY), quick=set(zip(REASONS, 3 * [*MEMORY], strict=True))),
)
def test_a_bad_model_leaves_the_old_one_and_is_not_tried_again(flaw, strategy):
    @story(2, MEMORY[strategy])
    async def play(cluster):
        cluster.publish(with_layers(30) if flaw == "oversized" else None, flaw)
        await until_rolled_back(cluster)
        await cluster.clients.stop()
        if flaw == "kills":
            await asyncio.sleep(70)  # A shard that was killed three times is set aside for a while.
        before = cluster.state.epoch, cluster.stored_state()
        await asyncio.sleep(70)
        assert (cluster.phase, cluster.condition("Ready")["reason"]) == ("Failed", REASONS[flaw])
        assert cluster.condition("Available")["status"] == "True"
        assert (cluster.state.epoch, cluster.stored_state()) == before
        assert {token.version for token in cluster.clients.first_tokens} == {cluster.first_version}
        await check_at_rest(cluster)

    play()


def replace_a_shard(cluster):
    cluster.kubelet.force_delete(cluster.stages[0])


def crash_a_shard(cluster):
    cluster.kubelet.crash(cluster.stages[1], restart_after=2)


def restart_the_operator(cluster):
    cluster.restart_operator(after=0.5)


def lose_the_operator_and_a_shard(cluster):
    cluster.restart_operator(after=40)
    crash_a_shard(cluster)


def restart_the_coordinator(cluster):
    cluster.kubelet.crash(cluster.coordinator_pod, restart_after=0.001)


def edit_again(cluster):
    cluster.publish(with_layers(6))


def undo(cluster):
    cluster.request_version(cluster.first_version)


STEPS = [
    *(("side-by-side", step) for step in ("Loading", "Checking", "Finishing")),
    *(("swap", step) for step in ("Staging", "Draining", "Swapping", "Checking")),
]
EVENTS = [
    restart_the_operator,
    edit_again,
    crash_a_shard,
    undo,
    lose_the_operator_and_a_shard,
    replace_a_shard,
    restart_the_coordinator,
]


# By default, each step and each event is played once.
@pytest.mark.parametrize(
    ("strategy", "step", "event"),
    long_except(
        [(*step, event) for step, event in product(STEPS, EVENTS)],
        quick={(*step, event) for step, event in zip(STEPS, EVENTS, strict=True)},
    ),
)
def test_whatever_happens_at_whichever_step_the_last_edit_wins(strategy, step, event):
    @story(2, MEMORY[strategy])
    async def play(cluster):
        cluster.spawn(cluster.clients.complete([1], 40, seed=3))
        cluster.publish()
        await reach_step(cluster, step)
        event(cluster)
        await check_serves_only(cluster, cluster.requested_version)

    play()


@pytest.mark.parametrize("strategy", MEMORY)
def test_the_coordinator_finishes_an_upgrade_with_nobody_to_ask(strategy):
    @story(2, MEMORY[strategy])
    async def play(cluster):
        new = cluster.publish()
        await cluster.until(lambda: cluster.state.upgrade, "starts")
        cluster.restart_operator(after=31)
        await asyncio.sleep(30)
        assert (cluster.clients.last_version, cluster.state.upgrade) == (new, None)
        await check_serves_only(cluster, new)

    play()


@story(2, SWAP, recovery={"holdSeconds": 40}, rollout={"progressDeadlineSeconds": 600})
async def test_a_swap_that_stalls_is_rolled_back_while_the_held_requests_still_have_time(cluster):
    cluster.disk_seconds = 25
    cluster.publish()
    assert "no progress for 20 s" in (await until_rolled_back(cluster))["message"]


@story(2, SWAP, recovery={"holdSeconds": 20})
async def test_a_slow_swap_holds_requests_for_as_long_as_it_progresses(cluster):
    cluster.disk_seconds = 8
    await check_serves_only(cluster, cluster.publish())


@story(2, SWAP)
async def test_an_edit_rescues_a_service_whose_model_is_gone(cluster):
    await cluster.clients.stop()
    cluster.offline.add(cluster.first_version.content)
    cluster.kubelet.force_delete(cluster.coordinator_pod)
    await asyncio.sleep(5)
    new = cluster.publish()
    await cluster.until_ready()
    await check_serves_only(cluster, new)


@story(2, SIDE_BY_SIDE, rollout={"drainSeconds": 1})
async def test_a_pipeline_that_is_coming_back_is_not_swapped(cluster):
    cluster.spawn(cluster.clients.complete([1], 60, seed=3))
    cluster.edit(rollout={"paused": True})
    new = cluster.publish()
    await cluster.until(lambda: cluster.status.get("targetRevision") == new.content, "pins the new model")
    for pod in cluster.stages:
        cluster.kubelet.crash(pod, restart_after=0.001)
    cluster.edit(rollout={"paused": False})
    await check_serves_only(cluster, new)


@pytest.mark.parametrize("strategy", long_except(MEMORY, quick={"swap"}))
def test_a_request_that_is_handed_over_before_its_first_token_outlasts_the_successor_s_upgrade(strategy):
    @story(2, MEMORY[strategy], limits={"maxBatchSize": 1})
    async def play(cluster):
        await cluster.clients.stop()
        # These are the choices of one request, so they run one after another.
        choices = [cluster.spawn(cluster.clients.complete([1], 25, seed=4, request_id=1)) for _ in range(3)]
        cluster.set_image("coordinator", "operator:2")
        new = cluster.publish()
        await asyncio.gather(*choices)
        await check_serves_only(cluster, new)

    play()


@story(2, SWAP)
async def test_a_source_that_is_away_for_a_while_refuses_nothing_and_frees_no_pod(cluster):
    cluster.offline.add((new := cluster.publish()).content)
    await asyncio.sleep(10)
    assert (cluster.rollout_phase, cluster.report.rejection, cluster.report.busy) == (
        "Progressing",
        None,
        True,
    )
    cluster.offline.clear()
    await check_serves_only(cluster, new)


@story(2, SIDE_BY_SIDE)
async def test_a_model_that_keeps_killing_the_coordinator_is_given_up(cluster):
    cluster.publish()
    for _ in range(2):
        await reach_step(cluster, "Checking")
        restart_the_coordinator(cluster)
        await asyncio.sleep(0.1)
    assert (await until_rolled_back(cluster))["reason"] == "CrashLoop"


@story(2, SIDE_BY_SIDE)
async def test_a_model_that_keeps_costing_the_coordinator_its_pod_is_given_up(cluster):
    cluster.publish()
    for _ in range(3):
        await reach_step(cluster, "Checking")
        cluster.kubelet.force_delete(cluster.coordinator_pod)
        await cluster.until(lambda: any(pod.running for pod in cluster.pods("coordinator")), "replaces it")
    assert "the coordinator was lost" in (await until_rolled_back(cluster))["message"]


@story(2, SWAP)
async def test_a_pause_withdraws_what_has_not_held_a_request_and_starts_nothing(cluster):
    cluster.publish(flaw="stalls")
    await reach_step(cluster, "Staging")
    cluster.edit(rollout={"paused": True})
    await asyncio.sleep(3)
    assert (cluster.state.upgrade, cluster.report.upgrading) == (None, None)
    new = cluster.publish()
    await asyncio.sleep(30)
    assert (cluster.state.upgrade, cluster.clients.last_version) == (None, cluster.first_version)
    cluster.edit(rollout={"paused": False})
    await check_serves_only(cluster, new)


@story(2, SWAP)
async def test_a_model_that_needs_the_pods_of_the_same_edit_waits_for_them(cluster):
    cluster.edit_group("a", count=3)
    await check_serves_only(cluster, cluster.publish(with_layers(11)))
    assert len(cluster.split) == 3


@story(2, SWAP)
async def test_a_smaller_model_gets_out_of_an_outage(cluster):
    await cluster.clients.stop()
    cluster.kubelet.has_room = False
    cluster.kubelet.force_delete(cluster.stages[1])
    await asyncio.sleep(5)
    waiting = cluster.spawn(cluster.clients.complete([1], 5))
    cluster.edit_group("a", count=1)
    await check_serves_only(cluster, cluster.publish(with_layers(3)))
    assert waiting.done()
