"""Keeps the ring on the directive's plan, or on the best standby that the living shards allow."""

import asyncio
import contextlib
import logging
import uuid
from collections.abc import Callable, Collection

from layerline.errors import SHARD_BUSY, SHARD_LOST, TRANSIENT, LayerlineError, Problem
from layerline.plan import Assignment, Directive, Plan
from layerline.states import Caller, CoordinatorState, Counters
from layerline_coordinator.engine import Engine
from layerline_coordinator.links import ShardLink
from layerline_coordinator.ring import LinkError, Ring
from layerline_coordinator.roster import Peer, Roster

log = logging.getLogger(__name__)
_ROUND_SECONDS = 1.0
_FIRST_RETRY_SECONDS = 0.1
_LAST_RETRY_SECONDS = 15.0
# Its stream has broken already, so a shard that is alive gets only a moment to say so.
_SUSPECT_SECONDS = 0.5
_DISTRUST_SECONDS = 30.0


class Supervisor:
    """Of one revision of a model."""

    def __init__(
        self, directive: Directive, stop_ids: Collection[int], connect: Callable[[str], ShardLink]
    ) -> None:
        self._identity = uuid.uuid4().hex
        self.engine = Engine(stop_ids, directive.patience.hold_seconds)
        self.roster = Roster(Caller(coordinator=self._identity), connect, self._on_peer_change)
        self._ring = Ring(self._identity, self.engine, self.roster, self._on_break)
        self._wake = asyncio.Event()
        self._work: asyncio.Task[None] | None = None
        self._changing_to: Plan | None = None
        self._finished: Plan | None = None  # switched to, and with nothing left over from the plan before
        self._suspects: list[Assignment] = []
        self._distrusted: dict[str, float] = {}
        self._problem: Problem | None = None
        self._recoveries = self._moves = 0
        self.directive = directive
        self.apply(directive)
        self._task = asyncio.create_task(self._run())

    def apply(self, directive: Directive) -> None:
        self.directive, self._wanted, self._problem = directive, directive.plan, None
        self._led = False  # so a new directive may take the shards back from a rival
        self._retry_seconds = _FIRST_RETRY_SECONDS
        self.engine.hold_seconds = directive.patience.hold_seconds
        self.roster.detection_seconds = directive.patience.detection_seconds
        if self._work and not (self._changing_to and self._changing_to.stages == directive.plan.stages):
            self._work.cancel()
        self._wake.set()

    def describe(self) -> CoordinatorState:
        plan = self._ring.plan
        timings = self.engine.timings() if self.engine.serving else []
        # The moment between two rings is no outage.
        switching = self.engine.outage is not None and self.engine.outage.reason == "Switching"
        up = self.engine.serving or (switching and self._changing_to is not None and self.directive.overlap)
        return CoordinatorState(
            phase="Serving" if up else "Interrupted" if plan else "Idle",
            epoch=self._ring.epoch,
            directive=self.directive,
            plan=plan,
            changing_to=self._changing_to,
            problem=self._problem,
            timings={
                stage.shard: timing
                for stage, timing in zip(plan.stages if plan else (), timings, strict=False)
            },
            counters=Counters(
                recoveries=self._recoveries,
                moves=self._moves,
                recomputed_tokens=self.engine.scheduler.recomputed_tokens,
                copied_pages=self._ring.copied_pages,
            ),
        )

    async def close(self) -> None:
        tasks = [task for task in (self._task, self._work) if task]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._ring.close(Problem(reason="Stopping", message="the coordinator is stopping"))
        await self.roster.follow(())

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            self._work = work = asyncio.create_task(self._round())
            await asyncio.wait([work])
            self._work, self._changing_to, delay = None, None, _ROUND_SECONDS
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
        if error.problem != self._problem:
            log.warning("%s", error)
        self._problem = error.problem
        if not self.engine.serving:
            self.engine.outage = error.problem
        if isinstance(error, LinkError):
            # Either end may be at fault: the far one is left out first, and the near one next.
            now = asyncio.get_running_loop().time()
            shard = next(
                (name for name in error.shards if self._distrusted.get(name, 0) <= now), error.shards[0]
            )
            self._distrusted[shard] = now + _DISTRUST_SECONDS
        if error.reason in TRANSIENT:
            return _FIRST_RETRY_SECONDS if not self.engine.serving else _ROUND_SECONDS
        self._retry_seconds = min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
        return self._retry_seconds

    async def _round(self) -> None:
        directive, ring = self.directive, self._ring
        plans = [self._wanted, *filter(None, [ring.plan]), *directive.standbys, directive.plan]
        await self.roster.follow(shard for plan in plans for shard in plan.assignments)
        leaving = [shard for shard in directive.plan.stages if shard.shard in directive.vacate]
        self.engine.admit(not leaving)
        if leaving:
            await self._vacate(leaving)
        elif self.engine.serving and self._finished == self._wanted:
            await self._dismiss_idle()
        else:
            await self._carry_out(await self._choose([self._wanted] if self.engine.serving else plans))
            await self._dismiss_idle()

    async def _choose(self, plans: list[Plan]) -> Plan:
        suspects, self._suspects = self._suspects, []
        stages = [stage for plan in plans for stage in plan.stages]
        await self.roster.refresh([shard for shard in suspects if shard in stages], _SUSPECT_SECONDS)
        await self.roster.refresh(stages)
        states = [state for stage in stages if (state := self.roster[stage].state)]
        if self._led and any(s.coordinator != self._identity and s.epoch > self._ring.epoch for s in states):
            raise LayerlineError(SHARD_BUSY, "another coordinator has taken the shards")
        possible = [plan for plan in plans if all(self.roster[stage].state for stage in plan.stages)]
        if not possible:
            silent = [stage.shard for stage in plans[0].stages if not self.roster[stage].state]
            raise LayerlineError(SHARD_LOST, f"no answer from shard {', '.join(silent)}")
        now = asyncio.get_running_loop().time()
        return min(
            possible, key=lambda plan: any(self._distrusted.get(s.shard, 0) > now for s in plan.stages)
        )

    async def _carry_out(self, plan: Plan) -> None:
        directive, ring = self.directive, self._ring
        before, serving, unchanged = ring.plan, self.engine.serving, ring.runs(plan)
        seen = [state.epoch for shard in plan.assignments if (state := self.roster[shard].state)]
        self._changing_to, self._finished = plan, None
        try:
            await ring.change_to(
                plan, max([ring.epoch, *seen]) + 1, overlap=directive.overlap and plan == directive.plan
            )
        finally:
            if ring.plan is plan and self.engine.serving and not unchanged:
                self._led = True
                self._moves += serving
                self._recoveries += before is not None and not serving
                log.info("epoch %d serves layers %s", ring.epoch, plan.split)
                if directive is self.directive:
                    self._wanted = plan
        self._changing_to, self._finished, self._problem = None, plan, None
        self._retry_seconds = _FIRST_RETRY_SECONDS
        if self._wanted != plan:
            self._wake.set()

    async def _dismiss_idle(self) -> None:
        plan = self._wanted
        if plan != self._finished:
            return
        known = {
            (shard.shard, shard.address): shard
            for shard in (*self.directive.plan.assignments, *plan.assignments)
        }
        for shard in known.values():
            state = self.roster[shard].state
            if state and not plan.layers_of(shard.shard) and state.phase != "Standby":
                self._ring.epoch = max(self._ring.epoch, state.epoch + (state.coordinator != self._identity))
                with contextlib.suppress(LayerlineError):  # the next round tries again
                    await self._ring.dismiss(plan, shard)
                    await self.roster.refresh([shard])

    async def _vacate(self, leaving: list[Assignment]) -> None:
        """Lets the running requests finish, and then lets the shards go."""
        if self.engine.serving:
            await self.engine.until(lambda: not self.engine.scheduler.running)
        names = ", ".join(shard.shard for shard in leaving)
        why = LayerlineError(SHARD_LOST, f"waiting for a replacement of shard {names}")
        self._ring.close(why.problem)
        for shard in leaving:
            if (state := self.roster[shard].state) and state.phase != "Standby":
                self._ring.epoch = max(self._ring.epoch, state.epoch) + 1
                await self._ring.dismiss(self.directive.plan, shard)
                await self.roster.refresh([shard])
        raise why

    def _on_break(self, suspect: Assignment) -> None:
        self._suspects.append(suspect)
        self._interrupt()

    def _on_peer_change(self, peer: Peer, lost: bool) -> None:
        running, changing = self._ring.plan, self._changing_to
        if lost and self.engine.serving and running and running.layers_of(peer.name):
            self._ring.close(Problem(reason=SHARD_LOST, message=f"shard {peer.name} stopped answering"))
            self._interrupt()
        elif lost and (changing is None or changing.layers_of(peer.name)):
            self._interrupt()  # an order to it may hang
        else:
            self._wake.set()

    def _interrupt(self) -> None:
        if self._work:
            self._work.cancel()
        self._wake.set()
