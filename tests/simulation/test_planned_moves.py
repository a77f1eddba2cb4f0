"""Stories in which layers move for an edit, an eviction or a slow shard, with what each move may cost."""

import asyncio

from simulation.clock import now
from simulation.cluster import ClusterConfig, shard_group, simulate
from simulation.stories import ALL, FOUR, story


@story(2, FOUR)
async def test_an_eviction_with_nowhere_to_go_finishes_the_running_requests_first(cluster):
    engine, leaving, started = cluster.coordinator.served.engine, cluster.stages[0], now()
    cluster.kubelet.has_room = False
    assert cluster.kubelet.evict(leaving)
    await cluster.until(lambda: leaving not in cluster.pods(), "lets the pod go")
    assert now() - started < 20
    assert engine.handles and not engine.scheduler.running
    cluster.kubelet.has_room = True
    await cluster.until_ready()
    assert not cluster.num_recompute_steps


@story(2, ALL)
async def test_two_to_three_to_two_shards_pauses_briefly_and_recomputes_nothing(cluster):
    for count in (3, 2):
        cluster.edit_group("a", count=count)
        await cluster.until_ready()
        assert len(cluster.split) == count
    assert cluster.state.counters.copied_pages
    assert cluster.state.counters.recomputed_tokens == cluster.state.counters.recoveries == 0
    # A trip through the pipeline takes 0.32 s, and loading one layer takes 0.3 s.
    assert cluster.clients.longest_gap < 1


@story(2, ALL, rebalance={"enabled": False})
async def test_a_shard_cut_to_a_third_sheds_layers_and_the_plan_stays_put(cluster):
    async def tokens_in_a_minute():
        before = cluster.clients.num_tokens
        await asyncio.sleep(60)
        return cluster.clients.num_tokens - before

    slow, fast = cluster.stages
    cluster.clients.start(3, max_length=20)
    slow.slowdown = 3
    unbalanced = await tokens_in_a_minute()
    assert cluster.split == [(slow, 4), (fast, 4)]
    cluster.edit(rebalance={"enabled": True})
    await cluster.until(lambda: cluster.state.counters.moves, "rebalances")
    assert await tokens_in_a_minute() > 1.5 * unbalanced
    await tokens_in_a_minute()
    assert cluster.split == [(slow, 2), (fast, 6)]
    assert cluster.event_reasons.count("Imbalanced") == cluster.state.counters.moves == 1
    assert cluster.report.health[slow.name] == "Degraded"


@story(2, ALL, rollout={"progressDeadlineSeconds": 600})
async def test_a_move_that_fails_on_a_link_is_not_busy_and_is_tried_again(cluster):
    cluster.edit_group("a", count=3)
    await cluster.until(lambda: len(cluster.pods()) == 3, "creates the pod")
    *neighbours, new = cluster.pods()
    for neighbour in neighbours:
        cluster.network.partition(neighbour.name, new.name, 100)
    await asyncio.sleep(60)
    assert (cluster.report.serving, cluster.report.busy) == (True, False)
    await cluster.until_ready()
    assert len(cluster.split) == 3
    assert not cluster.state.counters.recomputed_tokens


def test_pins_hold_through_a_loss_and_move_live_when_they_change():
    def pinned_at(boundary):
        return [
            shard_group("a", 1, ALL, layers={"start": 0, "end": boundary}),
            shard_group("b", 1, ALL, layers={"start": boundary, "end": 8}),
        ]

    async def play(cluster):
        front, back = cluster.stages
        cluster.clients.start(3, max_length=20)
        cluster.edit(shards=pinned_at(5))
        await cluster.until_ready()
        assert (cluster.split, cluster.state.counters.recomputed_tokens) == ([(front, 5), (back, 3)], 0)
        cluster.kubelet.force_delete(front)
        await cluster.until_ready()
        assert [(pod.group, layers) for pod, layers in cluster.split] == [("a", 5), ("b", 3)]
        await cluster.clients.stop()

    simulate(ClusterConfig({"shards": pinned_at(2)}), play)
