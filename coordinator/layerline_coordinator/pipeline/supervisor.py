"""Keeps the ring on the directive's plan, or on the best standby that the living shards allow."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Literal

from layerline.errors import SHARD_BUSY, SHARD_LOST, TRANSIENT, LayerlineError, Problem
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
    """Of one revision of a model. It leaves the shards alone until `resume`."""

    def __init__(
        self,
        directive: Directive,
        engine: Engine,
        authority: EpochIssuer,
        connect: Callable[[str], ShardLink],
    ) -> None:
        self.engine = engine
        self.monitor = ShardMonitor(Caller(coordinator=authority.identity), connect, self._on_peer_change)
        self.num_losses = 0  # of stages and their links
        self._epochs = authority
        self._pipeline = Pipeline(authority.identity, self.engine, self.monitor, self._on_break)
        self._selector = PlanSelector(self._pipeline, self.monitor)
        self._holding = False  # Requests can be held in any state, so this is a flag.
        self._wake = asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        self._changing_to: Plan | None = None
        self._in_place = False  # the last transition moved no layer
        self._finished: Plan | None = None  # switched to, and with nothing left over from the plan before
        self.problem: Problem | None = None
        self._recoveries = self._moves = 0
        self.directive = directive
        self.apply(directive)
        self._task = asyncio.create_task(self._run())

    def apply(self, directive: Directive) -> None:
        self.directive, self.problem = directive, None
        self._led = False  # so a new directive may take the shards back from a rival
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
        return self.engine.serving and self._finished == self._preferences()[0]

    def runs(self, plan: Plan) -> bool:
        return self._pipeline.runs(plan)

    def suspend(self, why: Problem) -> None:
        self._finished = None
        self._interrupt()
        self._pipeline.suspend(why)

    def resume(self) -> None:
        self._pipeline.resume()
        self._wake.set()

    def hold(self, holding: bool) -> None:
        """Whether requests that have not begun must wait."""
        self._holding = holding
        self._admit()

    def share_with(self, revision: str | None) -> None:
        self._pipeline.beside = (revision,) if revision else ()
        if revision is None:
            self._finished = None  # so that the other's layers are released
            self._interrupt()

    async def stage(self) -> None:
        """Has every stage fetch its layers to disk."""
        plan = self.directive.plan
        await self.monitor.follow(plan.assignments)
        await self.monitor.refresh(plan.stages)
        await run_concurrently(
            self.monitor[shard].link.stage(
                PrefetchRequest(model=plan.model, layers=stage.layer_range, rank=rank)
            )
            for stage in plan.stages
            for rank, shard in enumerate(stage.ranks)
        )

    async def read_rows(self, layer: int, pages: Sequence[int], tokens: int) -> list[bytes]:
        """From each rank of the stage that runs the layer now."""
        plan = self._pipeline.plan
        assert plan
        order = ReadRowsRequest(revision=plan.model.revision, layer=layer, pages=tuple(pages), tokens=tokens)
        stage = next(stage for stage in plan.stages if layer in stage.layer_range.indices)
        return await asyncio.gather(*(self.monitor[shard].link.read_rows(order) for shard in stage.ranks))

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
        tasks = [task for task in (self._task, self._work) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._pipeline.close(Problem(reason="Stopping", message="the coordinator is stopping"))
        await self.monitor.follow(())

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            self._work = work = asyncio.create_task(self._round())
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

    async def _round(self) -> None:
        directive = self.directive
        self._admit()
        if self.state is PipelineState.SUSPENDED:
            return
        if directive.asleep:
            await self._fall_asleep()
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
            await self._carry_out(await self._choose(self._preferences()), overlap=directive.overlap)
        if not self._pipeline.beside:
            await self._dismiss_idle(directive.plan.assignments)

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
        ours = self._pipeline.plan.stages if self._led and self._pipeline.plan else []
        return any(
            state.coordinator != self._epochs.identity and state.epoch > self._pipeline.epoch
            for state in self.monitor.states_of(ours)
        )

    async def _carry_out(self, plan: Plan, *, overlap: bool) -> None:
        ring = self._pipeline
        before, serving, unchanged = ring.plan, self.engine.serving, ring.runs(plan)
        seen = [state.epoch for state in self.monitor.states_of(plan.assignments)]
        self._changing_to, self._finished, self._in_place = plan, None, unchanged
        try:
            await ring.change_to(plan, self._epochs.next_epoch(seen), overlap=overlap)
        finally:
            if ring.plan is plan and self.engine.serving and not unchanged:
                self._led = True
                if serving:
                    self._moves += 1
                    MOVES.inc()
                elif before is not None:
                    self._recoveries += 1
                    RECOVERIES.inc()
                log.info("epoch %d serves layers %s", ring.epoch, plan.split)
        self._changing_to, self._finished, self.problem = None, plan, None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        if self._preferences() != [plan]:
            self._wake.set()

    async def _dismiss_idle(self, shards: Collection[Assignment]) -> None:
        plan = self._finished
        if plan is None or self._preferences() != [plan]:
            return  # the next plan may want what they hold
        self.problem = None
        # Not by name: a new pod may have the address of a lost one, and be serving in its place.
        working = {shard.address for shard in shards_in(plan.stages)}
        for shard in shards_in((*shards, *plan.assignments)):
            state = self.monitor.state_of(shard)
            if state and shard.address not in working and state.phase != "Standby":
                ours = state.coordinator == self._epochs.identity and state.epoch <= self._pipeline.epoch
                self._pipeline.epoch = (
                    self._pipeline.epoch if ours else self._epochs.next_epoch([state.epoch])
                )
                with contextlib.suppress(LayerlineError):  # the next round tries again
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

    async def _fall_asleep(self) -> None:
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

    def _on_peer_change(self, peer: MonitoredShard, lost: bool) -> None:
        running, changing = self._pipeline.plan, self._changing_to
        self.num_losses += lost and self.directive.plan.layers_of(peer.name) is not None
        self._selector.clear_links_of(peer.name)
        if lost and self.engine.serving and running and running.layers_of(peer.name):
            self._pipeline.close(Problem(reason=SHARD_LOST, message=f"shard {peer.name} stopped answering"))
            self._interrupt()
        elif lost and (changing is None or changing.layers_of(peer.name)):
            self._interrupt()  # an order to it may hang
        else:
            self._wake.set()

    def _interrupt(self) -> None:
        if self._work:
            self._work.cancel()
        self._wake.set()
