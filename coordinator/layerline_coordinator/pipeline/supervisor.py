"""Keeps the pipeline on the directive's plan, or on the best standby plan that the live shards allow."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from layerline.errors import SHARD_BUSY, SHARD_LOST, TRANSIENT, LayerlineError, Problem
from layerline.models.cache_spec import CacheId
from layerline.protocol.coordinator_state import CoordinatorState, Counters
from layerline.protocol.directive import Directive
from layerline.protocol.plan import Assignment, Plan, shards_in
from layerline.protocol.shard_requests import Caller, PrefetchRequest, ReadRowsRequest
from layerline_coordinator.engine.drain import drain_while_serving
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.pipeline.concurrent_calls import run_concurrently
from layerline_coordinator.pipeline.epoch_issuer import EpochIssuer
from layerline_coordinator.pipeline.plan_change import LinkError, Pipeline
from layerline_coordinator.pipeline.shard_link import ShardLink
from layerline_coordinator.pipeline.shard_monitor import MonitoredShard, ShardMonitor
from layerline_coordinator.pipeline.standby_failover import PlanSelector
from layerline_coordinator.pipeline.state import PipelineState
from layerline_coordinator.telemetry.metrics import MOVES, RECOVERIES

log = logging.getLogger(__name__)
_RECONCILE_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 15.0


class Supervisor:
    """Keeps one revision's pipeline on the best plan that the live shards allow.

    It starts suspended, and sends the shards nothing until `resume`. It then reconciles every second, and at
    once when the directive or a shard changes. Such a change may cancel the reconcile in progress.
    """

    def __init__(
        self,
        directive: Directive,
        engine: Engine,
        epochs: EpochIssuer,
        connect: Callable[[str], ShardLink],
    ) -> None:
        self.engine = engine
        self.monitor = ShardMonitor(Caller(coordinator=epochs.identity), connect, self._on_shard_change)
        self.num_losses = 0  # It counts the losses of stages and of their links.
        self._epochs = epochs
        self._pipeline = Pipeline(epochs.identity, self.engine, self.monitor, self._on_break)
        self._selector = PlanSelector(self._pipeline, self.monitor)
        self._holding = False  # Requests can be held in any state, so this is a flag.
        self._wake = asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        self._changing_to: Plan | None = None
        self._in_place = False  # It says that the last change of plan moved no layer.
        # This plan was switched to, with nothing left over from the plan before.
        self._finished: Plan | None = None
        self.problem: Problem | None = None
        self._recoveries = self._moves = 0
        self.directive = directive
        self.apply(directive)
        self._task = asyncio.create_task(self._run())

    def apply(self, directive: Directive) -> None:
        """Adopts a directive. Work in progress is cancelled, unless it is heading for the same stages."""
        self.directive, self.problem = directive, None
        self._has_served = False  # So a new directive may take the shards back from a rival.
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.engine.hold_seconds = directive.patience.hold_seconds
        self.engine.scheduler.set_options(directive.shortcuts)
        self._pipeline.options = directive.shortcuts
        self.engine.scheduler.limit_batch(directive.api.batch_size, directive.api.batch_tokens)
        self.monitor.detection_seconds = directive.patience.detection_seconds
        if self._work and not (self._changing_to and self._changing_to.stages == directive.plan.stages):
            self._work.cancel()
        self._wake.set()

    @property
    def state(self) -> PipelineState:
        return self._pipeline.state

    @property
    def up(self) -> bool:
        """Whether requests are being served. A brief switch between two plans counts as no outage."""
        if self.state is PipelineState.SWITCHING:
            return self.directive.overlap or self._in_place
        return self.state is PipelineState.SERVING

    @property
    def phase(self) -> Literal["Idle", "Serving", "Interrupted", "Asleep"]:
        """The state as the control loop and the user see it."""
        if self.up:
            return "Serving"
        if self.state is PipelineState.IDLE:
            return "Asleep"
        return "Interrupted" if self._pipeline.plan else "Idle"

    @property
    def settled(self) -> bool:
        """Whether the most preferred plan serves, and the change to it is complete."""
        return self.engine.serving and self._finished == self._preferences()[0]

    def runs(self, plan: Plan) -> bool:
        """Returns whether the plan that serves has the same stages as this one."""
        return self._pipeline.runs(plan)

    def suspend(self, why: Problem) -> None:
        """Stops serving and leaves the shards alone, until `resume`. Requests are held for that reason."""
        self._finished = None
        self._interrupt()
        self._pipeline.suspend(why)

    def resume(self) -> None:
        self._pipeline.resume()
        self._wake.set()

    def hold(self, holding: bool) -> None:
        """Says whether requests that have not begun must wait."""
        self._holding = holding
        self._admit()

    def share_with(self, revision: str | None) -> None:
        """Leaves another revision's layers in place on the shards, or with None has them released."""
        self._pipeline.beside = (revision,) if revision else ()
        if revision is None:
            # The plan is then carried out again, which releases the other revision's layers.
            self._finished = None
            self._interrupt()

    async def prefetch(self) -> None:
        """Has every stage prefetch its layers to disk."""
        plan = self.directive.plan
        await self.monitor.follow(plan.assignments)
        await self.monitor.refresh(plan.stages)
        await run_concurrently(
            self.monitor[shard].link.prefetch(
                PrefetchRequest(model=plan.model, layers=stage.layer_range, rank=rank, mtp=plan.sizing.mtp)
            )
            for stage in plan.stages
            for rank, shard in enumerate(stage.ranks)
        )

    async def read_rows(self, cache: CacheId, pages: Sequence[int], positions: range) -> list[bytes]:
        """Returns one cache's KV in these pages, from each rank of the stage that runs its layer now."""
        plan = self._pipeline.plan
        assert plan
        request = ReadRowsRequest(
            revision=plan.model.revision,
            layer=cache.layer,
            cache=cache.number,
            pages=tuple(pages),
            position=positions.start,
            tokens=len(positions),
        )
        stage = next(stage for stage in plan.stages if cache.layer in stage.layer_range.indices)
        return await asyncio.gather(*(self.monitor[shard].link.read_rows(request) for shard in stage.ranks))

    def describe(self) -> CoordinatorState:
        plan, scheduler = self._pipeline.plan, self.engine.scheduler
        timings = self.engine.timings() if self.engine.serving else []
        return CoordinatorState(
            phase=self.phase,
            epoch=self._pipeline.epoch,
            directive=self.directive,
            plan=plan,
            changing_to=self._changing_to,
            problem=self.problem,
            incarnation=self._epochs.identity,
            unreachable=self.monitor.unreachable,
            timings={
                stage.leader.name: timing
                for stage, timing in zip(plan.stages if plan else (), timings, strict=False)
            },
            counters=Counters(
                recoveries=self._recoveries,
                moves=self._moves,
                recomputed_tokens=scheduler.recomputed_tokens,
                copied_pages=self._pipeline.kv_migration.copied_pages,
                cached_tokens=scheduler.cached_tokens,
                guessed_tokens=scheduler.guessed_tokens,
                accepted_tokens=scheduler.accepted_tokens,
            ),
        )

    async def close(self) -> None:
        """Stops supervising and closes all links.

        The shards keep their layers, and the engine its requests.
        """
        tasks = [task for task in (self._task, self._work) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._pipeline.close(Problem(reason="Stopping", message="the coordinator is stopping"))
        await self.monitor.follow(())

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            self._work = work = asyncio.create_task(self._reconcile())
            await asyncio.wait([work])
            self._work, self._changing_to, delay = None, None, _RECONCILE_SECONDS
            if work.cancelled():
                continue
            if error := work.exception():
                delay = self._note_failure(error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._wake.wait()

    def _note_failure(self, error: BaseException) -> float:
        """Records why a reconcile failed, and returns the seconds to wait before the next."""
        if not isinstance(error, LayerlineError):
            log.error("a transition failed", exc_info=error)
            error = LayerlineError("InternalError", f"a transition failed: {error!r}")
        if error.problem != self.problem:
            log.warning("%s", error)
        self.problem = error.problem
        self._pipeline.note_failure(error.problem)
        if isinstance(error, LinkError):
            self._selector.avoid_link(error.shards)
        if error.reason in TRANSIENT:
            return _FIRST_RETRY_SECONDS if not self.engine.serving else _RECONCILE_SECONDS
        self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
        return self._retry_seconds

    async def _reconcile(self) -> None:
        """Takes the pipeline as far towards the directive as the shards allow, or raises why it cannot."""
        directive = self.directive
        self._admit()
        if self.state is PipelineState.SUSPENDED:
            return
        if directive.asleep:
            await self._become_idle()
            return
        self._pipeline.wake()
        known = [directive.plan, *directive.standbys, *filter(None, [self._pipeline.plan])]
        await self.monitor.follow(shard for plan in known for shard in plan.assignments)
        if leaving := [stage for stage in directive.plan.stages if stage.leader.name in directive.vacate]:
            names = ", ".join(stage.display_name for stage in leaving)
            why = LayerlineError(SHARD_LOST, f"waiting for a replacement of shard {names}")
            await self._vacate(leaving, why.problem)
            raise why
        if not self.settled or self._pipeline.must_reactivate:
            await self._change_to(await self._choose(self._preferences()), overlap=directive.overlap)
        if not self._pipeline.beside:
            await self._dismiss_unused(directive.plan.assignments)

    def _admit(self) -> None:
        self.engine.admit(not (self._holding or self.directive.vacate or self.directive.asleep))

    def _preferences(self) -> list[Plan]:
        return self._selector.preferences(self.directive)

    async def _choose(self, plans: list[Plan]) -> Plan:
        await self._selector.refresh(plans)
        if self._is_deposed():
            raise LayerlineError(SHARD_BUSY, "another coordinator has taken the shards")
        return self._selector.choose(plans)

    def _is_deposed(self) -> bool:
        """Returns whether another coordinator has taken our shards since we served this directive."""
        ours = self._pipeline.plan.stages if self._has_served and self._pipeline.plan else []
        return any(
            state.coordinator != self._epochs.identity and state.epoch > self._pipeline.epoch
            for state in self.monitor.states_of(ours)
        )

    async def _change_to(self, plan: Plan, *, overlap: bool) -> None:
        """Changes the pipeline's plan under a new epoch, and counts that as a move or a recovery."""
        pipeline = self._pipeline
        before, serving, unchanged = pipeline.plan, self.engine.serving, pipeline.runs(plan)
        seen = [state.epoch for state in self.monitor.states_of(plan.assignments)]
        self._changing_to, self._finished, self._in_place = plan, None, unchanged
        try:
            await pipeline.change_to(plan, self._epochs.next_epoch(seen), overlap=overlap)
        finally:
            if pipeline.plan is plan and self.engine.serving and not unchanged:
                self._has_served = True
                if serving:
                    self._moves += 1
                    MOVES.inc()
                elif before is not None:
                    self._recoveries += 1
                    RECOVERIES.inc()
                log.info("epoch %d serves layers %s", pipeline.epoch, plan.split)
        self._changing_to, self._finished, self.problem = None, plan, None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        if self._preferences() != [plan]:
            self._wake.set()

    async def _dismiss_unused(self, shards: Collection[Assignment]) -> None:
        """Makes the shards that have no layers in the final plan stand by."""
        plan = self._finished
        if plan is None or self._preferences() != [plan]:
            return  # The next plan may want what those shards hold.
        self.problem = None
        # Shards are compared by address, since a new pod may have a lost one's and be serving in its place.
        working = {shard.address for shard in shards_in(plan.stages)}
        for shard in shards_in((*shards, *plan.assignments)):
            state = self.monitor.state_of(shard)
            if state and shard.address not in working and state.phase != "Standby":
                ours = state.coordinator == self._epochs.identity and state.epoch <= self._pipeline.epoch
                self._pipeline.epoch = (
                    self._pipeline.epoch if ours else self._epochs.next_epoch([state.epoch])
                )
                with contextlib.suppress(LayerlineError):  # The next reconcile tries again.
                    await self._pipeline.dismiss(plan, shard)
                    await self.monitor.refresh([Assignment.idle(shard)])

    async def _vacate(self, leaving: Collection[Assignment], why: Problem) -> None:
        """Lets the running requests finish, and then lets the shards go."""
        if self.engine.serving:
            await drain_while_serving(self.engine)
        self._pipeline.close(why)
        for shard in shards_in(leaving):
            if (state := self.monitor.state_of(shard)) and state.phase != "Standby":
                self._pipeline.epoch = self._epochs.next_epoch([state.epoch])
                await self._pipeline.dismiss(self.directive.plan, shard)
                await self.monitor.refresh([Assignment.idle(shard)])

    async def _become_idle(self) -> None:
        why = Problem(reason="Asleep", message="the shards are being woken")
        await self._vacate(self._pipeline.plan.assignments if self._pipeline.plan else (), why)
        self._pipeline.close(why)
        self._pipeline.become_idle()
        self._finished = None
        await self.monitor.follow(())  # The shards' addresses will soon be other pods'.

    def _on_break(self, suspect: Assignment) -> None:
        self.num_losses += 1
        self._selector.suspect(suspect)
        self._interrupt()

    def _on_shard_change(self, shard: MonitoredShard, lost: bool) -> None:
        """Stops the pipeline if it has lost a shard, and in any case starts a reconcile."""
        running, changing = self._pipeline.plan, self._changing_to
        self.num_losses += lost and self.directive.plan.layers_of(shard.name) is not None
        self._selector.clear_links_of(shard.name)
        if lost and self.engine.serving and running and running.layers_of(shard.name):
            self._pipeline.close(Problem(reason=SHARD_LOST, message=f"shard {shard.name} stopped answering"))
            self._interrupt()
        elif lost and (changing is None or changing.layers_of(shard.name)):
            self._interrupt()  # A call to that shard may hang.
        else:
            self._wake.set()

    def _interrupt(self) -> None:
        """Cancels any reconcile in progress, and starts a new one."""
        if self._work:
            self._work.cancel()
        self._wake.set()
