"""Takes the shards from one plan to the next: make room, load, copy KV, switch between two steps, release."""

from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any

from layerline.errors import LINK_FAILED, SHARD_LOST, STALE_ORDER, LayerlineError, Problem
from layerline.protocol.directive import EngineOptions
from layerline.protocol.plan import (
    DEFAULT_STEP_ROWS,
    Assignment,
    LayerRange,
    Plan,
    ShardRef,
    Sizing,
    shards_in,
)
from layerline.protocol.proto.layerline_pb2 import StepResult
from layerline.protocol.shard_requests import (
    ActivateRequest,
    FencedRequest,
    LoadRequest,
    RankConfig,
    ReleaseRequest,
)
from layerline.rpc import tls
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.engine.state import check_transition
from layerline_coordinator.pipeline.concurrent_calls import run_concurrently
from layerline_coordinator.pipeline.host_memory import moves_experts, shards_to_empty
from layerline_coordinator.pipeline.kv_migration import KVMigration, layer_moves
from layerline_coordinator.pipeline.shard_link import StepStream
from layerline_coordinator.pipeline.shard_monitor import ShardMonitor
from layerline_coordinator.pipeline.state import PIPELINE_TRANSITIONS, PipelineState

_SWITCHING = Problem(reason="Switching", message="the pipeline is switching to a new plan")


# These are the names of a stage's ranks, or the incarnations of their processes, in the order of the ranks.
Ranks = tuple[str, ...]


class LinkError(LayerlineError):
    """The first of two neighbouring stages cannot reach the second."""

    def __init__(self, message: str, shards: tuple[Ranks, Ranks]) -> None:
        super().__init__(LINK_FAILED, message)
        self.shards = shards


class Pipeline:
    """Runs one plan at a time on the shards, connects the engine to it, and holds the `PipelineState`.

    The first load, a move and a recovery all go through `change_to`. When the pipeline breaks, `on_break` is
    given the stage that seems to be at fault.
    """

    def __init__(
        self, coordinator: str, engine: Engine, monitor: ShardMonitor, on_break: Callable[[Assignment], None]
    ) -> None:
        self.engine = engine
        # It is the last plan that was switched to, which may have stopped serving.
        self.plan: Plan | None = None
        self.epoch = 0
        self.kv_migration = KVMigration(engine, monitor)
        self.beside: tuple[str, ...] = ()  # These other revisions keep their place on the shards.
        self.options = EngineOptions()  # The shards get its thread limits when they are activated.
        self._state = PipelineState.SUSPENDED
        self._coordinator = coordinator
        self._monitor = monitor
        self._on_break = on_break
        self._streams: list[StepStream] = []
        self._activated_with: object = None  # It holds the `_settings` of the last switch.
        # A load moves experts as it goes, so one that is called off leaves some where these stages want them.
        self._moving_experts_for: list[Assignment] = []
        # For each layer, this names the stages whose KV for it is whole, by their ranks' incarnations.
        self._kv_holders: dict[int, set[Ranks]] = {}

    @property
    def state(self) -> PipelineState:
        return self._state

    def runs(self, plan: Plan) -> bool:
        """Returns whether the plan that serves has the same stages as this one, whatever its sizes."""

        def essence(of: Plan) -> list[object]:
            return [(s.ranks, s.layers, s.threads, s.host_experts, s.host_threads) for s in of.stages]

        if not self.engine.serving or self.plan is None or self._moving_experts_for:
            return False
        return essence(self.plan) == essence(plan)

    @property
    def must_reactivate(self) -> bool:
        """Whether the certificates or the thread limits have changed since the shards were activated.

        While another revision shares the shards, that can wait.
        """
        return self.engine.serving and not self.beside and self._activated_with != self._settings

    @property
    def _settings(self) -> object:
        return tls.fingerprint(), self.options.prefill_threads, self.options.decode_threads

    def close(self, why: Problem) -> None:
        """Stops any plan that serves, so that requests are held. The shards' KV is still trusted."""
        if self._state in (PipelineState.SERVING, PipelineState.SWITCHING):
            self._set_state(PipelineState.RECOVERING)
        self._disconnect(why)

    def note_failure(self, why: Problem) -> None:
        """Gives a failure as the reason for any outage. A switch that has failed becomes a recovery."""
        if self._state is PipelineState.SWITCHING:
            self._set_state(PipelineState.RECOVERING)
        if not self.engine.serving:
            self.engine.explain_outage(why)

    def suspend(self, why: Problem) -> None:
        """Stops serving. Others may now do as they like with the shards, so no KV is trusted afterwards."""
        self._set_state(PipelineState.SUSPENDED)
        self._disconnect(why)
        self._kv_holders.clear()

    def resume(self) -> None:
        """Ends any suspension."""
        if self._state is PipelineState.SUSPENDED:
            self._set_state(PipelineState.RECOVERING if self.plan else PipelineState.LOADING)

    def become_idle(self) -> None:
        """Forgets the plan and the KV of a closed pipeline, whose shards are let go."""
        self._set_state(PipelineState.IDLE)
        self._kv_holders.clear()
        self.plan = None
        self.engine.become_idle()

    def wake(self) -> None:
        """Ends any idle time."""
        if self._state is PipelineState.IDLE:
            self._set_state(PipelineState.LOADING)

    async def change_to(self, plan: Plan, epoch: int, *, overlap: bool) -> None:
        """Makes the shards serve `plan` under a new epoch, or raises `LayerlineError`.

        With `overlap`, the plan that serves goes on until the new layers are loaded and their KV is copied.
        Without it, or if the window pool comes or goes, that plan stops first. KV that the new stages lack is
        recomputed. It may be cancelled at any point, and called again with any plan.
        """
        self.epoch = epoch
        incarnations = {stage.names: self._incarnation(stage) for stage in plan.stages}
        for stage in plan.stages:
            if plan.sizing.window_pages and not all(s.cache_groups for s in self._monitor.states_of([stage])):
                # It would number its windows' pages unlike the others, and take more memory than planned.
                raise LayerlineError(
                    STALE_ORDER, f"shard {stage.display_name} is too old for a plan with a window pool"
                )
            is_demanding = stage.host_experts or plan.sizing.step_rows > DEFAULT_STEP_ROWS
            if is_demanding and not all(s.sequence_slots for s in self._monitor.states_of([stage])):
                # It would load the experts onto a card that has no room for them, or refuse a full step.
                raise LayerlineError(
                    STALE_ORDER, f"shard {stage.display_name} is too old for host experts or larger steps"
                )
            if any(state.coordinator != self._coordinator for state in self._monitor.states_of([stage])):
                # Another coordinator has used this shard and may have overwritten our KV pages. Treat them as
                # lost, or the next step could attend to another request's tokens.
                self._forget(stage, keep=())
        scheduler = self.engine.scheduler
        stays_up = (overlap or self.runs(plan)) and not scheduler.renumbers(plan.sizing)
        old = self.plan if self.engine.serving and stays_up else None
        try:
            if old is None and self.engine.serving:
                self.engine.pause(True)
                await self.engine.wait_for_steps()
                self._stop_for_switch()
            sizing = plan.sizing.within(scheduler.sizing) if old else plan.sizing
            if old:
                await self._prepare_to_move_experts(old, plan, sizing)
            await self._make_room(plan, old, sizing)
            if self.must_reactivate or not self.runs(plan):
                await self._load_all(plan, sizing)
                # A shard that restarted unnoticed has taken these requests too, but has no KV. One that
                # restarts from now on has no layers and refuses the next request, so the pause need not check
                # again.
                await self._monitor.refresh(plan.stages)
                if any(self._incarnation(stage) != incarnations[stage.names] for stage in plan.stages):
                    raise LayerlineError(SHARD_LOST, "a shard restarted while the layers were loading")
                if old:
                    await self._move_kv(old, plan, incarnations)
                await self._switch(plan, incarnations, sizing)
        finally:
            self.engine.pause(False)
        self.plan = plan
        await self._make_room(plan, None, plan.sizing, grow=True)
        if plan.sizing.mtp:
            # If the old plan had no head, there is room for one only now. It joins between two steps.
            await self._load(plan, plan.stages[-1], 0, plan.sizing)

    async def dismiss(self, plan: Plan, shard: ShardRef) -> None:
        """Empties a shard and makes it stand by."""
        link, fence = self._monitor[shard].link, self._fence(plan)
        self._forget(Assignment.idle(shard), keep=())
        await link.release(ReleaseRequest(**fence, keep=(), **_pools(plan.sizing)))
        await link.activate(self._activation(plan, Assignment.idle(shard), shard, None))

    def _set_state(self, state: PipelineState) -> None:
        check_transition(PIPELINE_TRANSITIONS, self._state, state)
        self._state = state

    def _stop_for_switch(self) -> None:
        """Stops the plan that serves. The engine must be paused, with no step in flight."""
        self._set_state(PipelineState.SWITCHING)
        self._disconnect(_SWITCHING)

    def _disconnect(self, why: Problem) -> None:
        self.engine.disconnect(why)
        self._close_streams()

    def _close_streams(self) -> None:
        while self._streams:
            self._streams.pop().close()

    async def _prepare_to_move_experts(self, old: Plan, plan: Plan, sizing: Sizing) -> None:
        """Undoes a move of experts for other stages, since there is room for the overlap only with `old`."""
        unfinished = self._moving_experts_for
        if unfinished and plan.stages not in (unfinished, old.stages):
            old = old.model_copy(update={"model": plan.model})
            await self._make_room(old, old, sizing)
            await self._load_all(old, sizing)
        if moves_experts(old, plan) or (unfinished and plan.stages != old.stages):
            self._moving_experts_for = plan.stages

    async def _make_room(self, plan: Plan, old: Plan | None, sizing: Sizing, *, grow: bool = False) -> None:
        """Sets the pools' sizes, and has the shards release the layers that neither plan gives them.

        The scheduler's pools are never larger than any shard's: they shrink first, and grow last.
        """
        configure = partial(self.engine.configure, sizing, len((old or plan).stages))
        if not grow:
            configure()
            if self.engine.serving:
                await self.engine.wait_for_steps()

        async def release(stage: Assignment) -> None:
            serving = old.layers_of_stage(stage.names) if old else None
            keep = tuple(filter(None, (stage.layers, serving)))
            self._forget(stage, keep)
            request = ReleaseRequest(
                **self._fence(plan),
                **_pools(sizing),
                keep=keep,
                beside=self.beside,
                host_experts=None if serving else stage.host_experts,  # A serving layer needs its experts.
            )
            await run_concurrently(self._monitor[shard].link.release(request) for shard in stage.ranks)

        idle = [] if grow else await self._idle_in_the_way(plan, old)
        await run_concurrently(map(release, [*plan.stages, *idle]))
        if grow:
            configure()

    async def _idle_in_the_way(self, plan: Plan, old: Plan | None) -> list[Assignment]:
        """Returns the shards to empty that answer now, since losing one would not interrupt its call."""
        idle = list(map(Assignment.idle, shards_to_empty(plan, old, self._monitor.state_of)))
        if idle:
            await self._monitor.refresh(idle)
        return [shard for shard in idle if self._monitor.state_of(shard.leader)]

    async def _load_all(self, plan: Plan, sizing: Sizing) -> None:
        await run_concurrently(
            self._load(plan, stage, rank, sizing) for stage in plan.stages for rank in range(len(stage.ranks))
        )

    async def _load(self, plan: Plan, stage: Assignment, rank: int, sizing: Sizing) -> None:
        shard = stage.ranks[rank]
        holders = self._monitor.holders(plan.model.revision, stage.layer_range.indices)
        request = LoadRequest(
            **self._fence(plan),
            model=plan.model,
            layers=stage.layer_range,
            **_pools(sizing),
            neighbours=tuple(address for address in holders if address != shard.address),
            rank=rank,
            host_experts=stage.host_experts,
            host_threads=stage.host_threads,
        )
        await self._monitor[shard].link.load(request)

    async def _move_kv(self, old: Plan, plan: Plan, incarnations: dict[Ranks, Ranks]) -> None:
        """Copies the KV of the layers that move, and stops the old plan."""
        moves = layer_moves(old, plan)
        await self.kv_migration.copy(moves, self._fence(plan))
        self._stop_for_switch()
        for _, target, layers in moves:
            for layer in layers:
                self._kv_holders[layer].add(incarnations[target.names])

    async def _switch(self, plan: Plan, incarnations: dict[Ranks, Ranks], sizing: Sizing) -> None:
        """Links the stages, starts a recompute of any KV that they lack, and connects the engine."""
        streams: dict[str, StepStream] = {}
        self._activated_with = self._settings

        async def join(stage: Assignment, following: Assignment | None) -> None:
            try:
                await self._activate(plan, stage, following)
            except LayerlineError as error:
                if error.reason == LINK_FAILED and following:
                    raise LinkError(f"{stage.display_name} {error}", (stage.names, following.names)) from None
                raise
            on_result = partial(self._on_result, following or stage)
            for shard in stage.ranks:
                on_break = partial(self._break, stage, f"the stream to shard {shard.name} broke")
                streams[shard.name] = await self._monitor[shard].link.attach(self.epoch, on_result, on_break)
                self._streams.append(streams[shard.name])

        try:
            await run_concurrently(
                join(stage, following) for stage, following in zip_longest(plan.stages, plan.stages[1:])
            )
            if len(self._streams) < len(shards_in(plan.stages)):
                raise LayerlineError(SHARD_LOST, "a shard was lost while the stages were being connected")
        except BaseException:
            self._close_streams()
            raise

        owners = {
            layer: incarnations[stage.names] for stage in plan.stages for layer in stage.layer_range.indices
        }
        if lost := [layer for layer, owner in owners.items() if owner not in self._kv_holders.get(layer, ())]:
            self.engine.scheduler.lose_layers(max(lost) + 1)
        self._kv_holders = {layer: {owner} for layer, owner in owners.items()}
        self.plan, self._moving_experts_for = plan, []
        self.engine.configure(sizing, len(plan.stages))
        self._set_state(PipelineState.SERVING)
        greetings = [stream.greeting for stream in streams.values()]
        self.engine.connect(streams[plan.stages[0].leader.name].send, self.epoch, greetings)

    async def _activate(self, plan: Plan, stage: Assignment, following: Assignment | None) -> None:
        """Activates a stage's ranks. In a tensor-parallel group, each is told where the others listen."""
        shards = stage.ranks
        requests = [
            self._activation(plan, stage, s, None if rank else following) for rank, s in enumerate(shards)
        ]
        if len(shards) > 1:
            addresses = []
            for shard in shards:
                address = await self._monitor[shard].link.listen(FencedRequest(**self._fence(plan)))
                addresses.append(
                    address.model_copy(update={"host": shard.address.rpartition(":")[0].strip("[]")})
                )
            configs = (RankConfig(rank=rank, doors=tuple(addresses)) for rank in range(len(shards)))
            requests = [request.model_copy(update={"team": next(configs)}) for request in requests]
        await run_concurrently(
            self._monitor[shard].link.activate(request)
            for shard, request in zip(shards, requests, strict=True)
        )

    def _on_result(self, suspect: Assignment, result: StepResult) -> None:
        """Passes a step's result to the engine. An error breaks the pipeline, and is blamed on `suspect`."""
        if not result.error:
            self.engine.complete(result)
            return
        if result.id:
            self.engine.fail_step(result)
            # The step stopped half way for an unknown reason, so no KV can be trusted.
            self._kv_holders.clear()
        self._break(suspect, result.error)

    def _break(self, suspect: Assignment, message: str) -> None:
        self.close(Problem(reason=SHARD_LOST, message=message))
        self._on_break(suspect)

    def _forget(self, shard: Assignment, keep: tuple[LayerRange, ...]) -> None:
        """Stops trusting a stage's KV outside `keep`, and all KV of other groups that its ranks were in."""
        own = self._incarnation(shard)
        for layer, holders in self._kv_holders.items():
            kept = {own} if any(layer in layers.indices for layers in keep) else set()
            holders -= {other for other in holders - kept if set(other) & set(own)}

    def _incarnation(self, shard: Assignment) -> Ranks:
        """Returns the incarnation of each of a stage's ranks. Raises `ShardLost` if one is silent."""
        if silent := self._monitor.silent([shard]):
            raise LayerlineError(SHARD_LOST, f"shard {silent[0]} does not answer")
        return tuple(state.incarnation for state in self._monitor.states_of([shard]))

    def _fence(self, plan: Plan) -> dict[str, Any]:
        """Returns the fields of a `FencedRequest`, by which a shard refuses a stale coordinator."""
        return {"coordinator": self._coordinator, "epoch": self.epoch, "revision": plan.model.revision}

    def _activation(
        self, plan: Plan, stage: Assignment, shard: ShardRef, following: Assignment | None
    ) -> ActivateRequest:
        return ActivateRequest(
            **self._fence(plan),
            name=shard.name,
            layers=stage.layers,
            threads=stage.threads,
            prefill_threads=self.options.prefill_threads,
            decode_threads=self.options.decode_threads,
            next_address=following.leader.address if following else None,
            detection_seconds=self._monitor.detection_seconds,
        )


def _pools(sizing: Sizing) -> dict[str, Any]:
    """Returns the pools' and the steps' sizes, and whether to hold the MTP head, as a request's fields."""
    return sizing.model_dump(
        include={"pages", "window_pages", "state_slots", "mtp", "step_rows", "step_tokens"}
    )
