"""The gauges and counters that are read off the coordinator at each scrape."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import PAGE_TOKENS, shards_in
from layerline.protocol.pool_sizes import max_running_for
from layerline_coordinator.kv_cache.page_pool import PagePool
from layerline_coordinator.serving.coordinator import Coordinator
from layerline_coordinator.serving.served_model import ServedModel


def readings(coordinator: Coordinator) -> Iterator[Metric]:
    """Yields the sequence counts of all revisions, and the other metrics of the one that takes requests."""
    schedulers = [served.engine.scheduler for served in coordinator.revisions]
    yield _gauge("serving", "1 while a request would be served at once.", not coordinator.would_hold)
    yield _gauge("answers_running", "Sequences that hold KV pages.", sum(len(s.running) for s in schedulers))
    yield _gauge(
        "answers_waiting", "Sequences that wait for KV pages.", sum(len(s.waiting) for s in schedulers)
    )
    if not (served := coordinator.served):
        return
    scheduler, model = served.engine.scheduler, served.model
    pages = scheduler.pages
    info = GaugeMetricFamily(
        "layerline_model_info", "The model that takes new requests.", labels=["model", "revision"]
    )
    info.add_metric([model.name, model.revision], 1)
    yield info
    yield _gauge("kv_capacity_tokens", "The size of the KV pool.", pages.size * PAGE_TOKENS)
    yield from _pools(scheduler.pools)
    for name, meaning, value in [
        (
            "recomputed_tokens",
            "Tokens computed again after a preemption or a loss.",
            scheduler.recomputed_tokens,
        ),
        ("guessed_tokens", "Draft tokens that were proposed.", scheduler.guessed_tokens),
        ("accepted_tokens", "Draft tokens that were accepted.", scheduler.accepted_tokens),
    ]:
        yield CounterMetricFamily(f"layerline_{name}", meaning, value)
    if not coordinator.successor:
        yield from _shards(served)


def _pools(pools: Mapping[CacheGroup, PagePool]) -> Iterator[Metric]:
    """Yields each cache group's size and use. Whichever is fullest makes requests wait."""
    sizes = GaugeMetricFamily(
        "layerline_cache_pool_size", "A cache group's pages or slots.", labels=["group"]
    )
    ratios = GaugeMetricFamily("layerline_cache_used_ratio", "The used share of those.", labels=["group"])
    for group, pool in pools.items():
        sizes.add_metric([group.name.lower()], pool.size)
        usable = max_running_for(pool.size) if group is CacheGroup.STATE else pool.size
        ratios.add_metric([group.name.lower()], min(1, (pool.size - pool.num_free) / max(1, usable)))
    fullest = max(sample.value for sample in ratios.samples)
    yield _gauge("kv_used_ratio", "The used share of the fullest pool, without cached pages.", fullest)
    yield from (sizes, ratios)


def _shards(served: ServedModel) -> Iterator[Metric]:
    def gauge(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"layerline_shard_{name}", meaning, labels=["shard"])

    def counter(name: str, meaning: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"layerline_shard_{name}", meaning, labels=["shard"])

    families = up, layers, used, limit, steps, busy = (
        gauge("up", "1 if the shard answers the coordinator."),
        gauge("layers", "Layers that the shard runs."),
        gauge("memory_bytes", "Memory that the shard takes on its device."),
        gauge("memory_limit_bytes", "Memory that the shard may take."),
        counter("steps", "Steps that the shard has run since the pipeline last changed."),
        counter("busy_seconds", "Time that the shard spent on those steps."),
    )
    state, engine = served.supervisor.describe(), served.engine
    if state.phase == "Asleep":
        return
    plan = state.plan or served.supervisor.directive.plan
    for shard in shards_in(plan.assignments):
        seen = served.supervisor.monitor.state_of(shard)
        up.add_metric([shard.name], seen is not None)
        layers.add_metric([shard.name], plan.num_layers_of(shard.name))
        if seen:
            used.add_metric([shard.name], seen.memory.process + seen.memory.held)
            limit.add_metric([shard.name], seen.memory.limit)
    for index, stage in enumerate(plan.stages):
        for shard in stage.ranks:
            steps.add_metric([shard.name], engine.stage_steps[index])
            busy.add_metric([shard.name], engine.stage_seconds[index])
    yield from families


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"layerline_{name}", meaning, value)
