"""Copies KV pages between shards during a planned move, so that no token is recomputed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from layerline.models.cache_spec import CacheGroup
from layerline.protocol.plan import Assignment, Plan
from layerline.protocol.shard_requests import PullPagesRequest
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.pipeline.concurrent_calls import run_concurrently
from layerline_coordinator.pipeline.shard_monitor import ShardMonitor

_MAX_COPY_PASSES = 4
_REQUEST_FIELDS = {
    CacheGroup.FULL: "pages",
    CacheGroup.WINDOW: "window_pages",
    CacheGroup.STATE: "state_slots",
}


class LayerMove(NamedTuple):
    """Names layers that go from a stage of the old plan to another stage of the new one."""

    source: Assignment
    target: Assignment
    layers: tuple[int, ...]


def layer_moves(old: Plan, new: Plan) -> list[LayerMove]:
    return [
        LayerMove(source, target, layers)
        for source in old.stages
        for target in new.stages
        if source.names != target.names
        and (layers := tuple(i for i in target.layer_range.indices if i in source.layer_range.indices))
    ]


class KVMigration:
    """Has shards pull the KV of the layers that they take over from the shards that run those now."""

    def __init__(self, engine: Engine, monitor: ShardMonitor) -> None:
        self.copied_pages = 0  # A page or a slot counts once for each layer.
        self._engine = engine
        self._monitor = monitor

    async def copy(self, moves: list[LayerMove], fence: Mapping[str, Any]) -> None:
        """Copies while the old plan serves, and then pauses it for the few pages that changed meanwhile.

        It returns with the engine paused and no step in flight, and raises if the pipeline breaks. `fence`
        holds the fields of a `FencedRequest`.
        """
        engine, scheduler = self._engine, self._engine.scheduler
        for copy_pass in range(_MAX_COPY_PASSES):
            pages = scheduler.take_written_pages(everything=copy_pass == 0)
            await self._pull(moves, pages, fence)
            if max(map(len, pages.values())) <= 2 * len(scheduler.running):
                break
        engine.pause(True)
        await engine.wait_for_steps()
        await self._pull(moves, scheduler.take_written_pages(), fence)
        await engine.wait_for_steps()  # This raises if the pipeline broke during the last copy.

    async def _pull(
        self, moves: list[LayerMove], pages: Mapping[CacheGroup, list[int]], fence: Mapping[str, Any]
    ) -> None:
        if not any(pages.values()):
            return
        numbers = {_REQUEST_FIELDS[group]: tuple(own) for group, own in pages.items()}
        await run_concurrently(
            self._monitor[receiver].link.pull(
                PullPagesRequest(**fence, **numbers, source_address=sender.address, layers=layers)
            )
            for source, target, layers in moves
            for sender, receiver in zip(source.ranks, target.ranks, strict=True)
        )
        groups = (self._engine.scheduler.groups_of(layer) for move in moves for layer in move.layers)
        self.copied_pages += sum(len(pages[group]) for own in groups for group in own)
