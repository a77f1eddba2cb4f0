"""A cluster reports its window and state pools, and gives no window pool to a shard that cannot keep one."""

import asyncio

import pytest

from layerline.protocol.plan import PAGE_TOKENS
from layerline.protocol.proto.layerline_pb2 import Generation
from layerline_coordinator.server.cluster_view import describe_cluster
from layerline_coordinator.server.metrics.scrape_readings import readings
from simulation.cluster import ClusterConfig, shard_group, simulate
from simulation.fakes import model
from simulation.fakes.shard import ShardProcess
from simulation.stories import ALL

VIEW_FIELDS = ("window_cache_tokens", "free_window_cache_tokens", "state_slots", "free_state_slots")


def config_of(kind, **spec):
    profile = model.profile(8, 128, 64 << 10, kind=kind)
    return ClusterConfig({"shards": [shard_group("a", 2, ALL)], **spec}, profile)


def scraped(cluster):
    samples = (sample for metric in readings(cluster.coordinator) for sample in metric.samples)
    return {(sample.name, *sample.labels.values()): sample.value for sample in samples}


def test_the_status_the_view_and_the_metrics_give_each_pool_s_size_and_use():
    async def play(cluster):
        sizing, engine = cluster.state.plan.sizing, cluster.coordinator.served.engine
        windows, slots = sizing.window_pages, sizing.state_slots
        assert 0 < windows < sizing.pages and slots == 13
        assert (cluster.status["windowCacheTokens"], cluster.status["stateSlots"]) == (16 * windows, slots)

        for token in (1, 2):  # Each takes one page of each kind, and a slot.
            engine.submit(Generation(tokens=[token] * 3, max_tokens=10, ignore_eos=True))
        await cluster.until(lambda: engine.scheduler.running, "admits them")
        view, seen = describe_cluster(cluster.coordinator), scraped(cluster)
        assert [view[name] for name in VIEW_FIELDS] == [16 * windows, 16 * (windows - 2), 13, 11]
        assert view["cache_tokens"] - view["free_cache_tokens"] == 2 * PAGE_TOKENS
        # Three of the 13 slots are left to checkpoints.
        pools = {
            "full": (sizing.pages, 2 / sizing.pages),
            "window": (windows, 2 / windows),
            "state": (13, 0.2),
        }
        for group, (size, ratio) in pools.items():
            assert seen["layerline_cache_pool_size", group] == size
            assert seen["layerline_cache_used_ratio", group] == pytest.approx(ratio)
        assert seen["layerline_kv_used_ratio",] == pytest.approx(0.2)

    simulate(config_of("mixed", limits={"maxStepTokens": 32, "maxBatchSize": 2}), play)


def test_a_model_with_full_attention_alone_reports_no_other_pool():
    async def play(cluster):
        assert not {"windowCacheTokens", "stateSlots"} & {
            k for k, v in cluster.status.items() if v is not None
        }
        assert [describe_cluster(cluster.coordinator)[name] for name in VIEW_FIELDS] == [0] * 4
        assert [key[1] for key in scraped(cluster) if key[0] == "layerline_cache_pool_size"] == ["full"]

    simulate(config_of("full"), play)


def test_a_plan_with_a_window_pool_is_refused_for_an_old_shard_and_the_last_plan_serves_on(monkeypatch):
    describe = ShardProcess.describe
    monkeypatch.setattr(
        ShardProcess, "describe", lambda *call: describe(*call).model_copy(update={"cache_groups": False})
    )

    async def play(cluster):
        directive, before = cluster.state.directive, cluster.state.plan
        assert not before.sizing.window_pages
        cluster.restart_operator(after=1000)
        cluster.clients.start(3)
        plan = before.model_copy(update={"sizing": before.sizing.model_copy(update={"window_pages": 12})})
        await cluster.send_directive(directive.model_copy(update={"plan": plan}))
        await asyncio.sleep(6)
        state = cluster.state
        assert "too old for a plan with a window pool" in state.problem.message
        assert (state.phase, state.plan, state.counters.recomputed_tokens) == ("Serving", before, 0)
        await cluster.clients.stop()

    simulate(config_of("windowed"), play)
