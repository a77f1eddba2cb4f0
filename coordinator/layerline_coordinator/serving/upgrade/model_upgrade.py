"""Loads a new model beside the old one or in its place, and puts the old one back if that fails."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from layerline.control.rollout_deadline import DEADLINE_EXCEEDED, stall_limit_seconds
from layerline.errors import (
    MODEL_REPLACED,
    SHARD_LOST,
    SOURCE_UNAVAILABLE,
    TRANSIENT,
    LayerlineError,
    Problem,
)
from layerline.protocol.coordinator_state import UpgradeState, UpgradeStep
from layerline.protocol.directive import Check, Directive, SideBySidePlans, Upgrade
from layerline.protocol.plan import Plan
from layerline_coordinator.engine.drain import drain, drain_limit_error
from layerline_coordinator.serving.served_model import ServedModel

log = logging.getLogger(__name__)
Serve = Callable[[Directive], Awaitable[ServedModel]]  # The model that it returns is suspended.
RunCheck = Callable[[ServedModel, Check], Coroutine[Any, Any, None]]

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 2.0
_REPLACED = LayerlineError(MODEL_REPLACED, "the model was replaced")


class ModelUpgrade:
    """One attempt at an upgrade, which runs in a task of its own from the moment it is created.

    `on_switch` is called when new requests start going to `new`, and `on_end` once `old` has none left.
    """

    def __init__(
        self,
        old: ServedModel,
        upgrade: Upgrade,
        serve: Serve,
        check: RunCheck,
        on_switch: Callable[[ServedModel], None],
        on_end: Callable[[ServedModel], None],
    ) -> None:
        self.upgrade = upgrade
        self.state = UpgradeState(id=upgrade.id, step="Loading" if upgrade.sharing else "Staging")
        self.new: ServedModel | None = None
        self._old = old
        self._old_directive = old.supervisor.directive
        self._serve, self._check = serve, check
        self._on_switch, self._on_end = on_switch, on_end
        self._sharing = False  # While it is set, each model keeps to a plan that leaves room for the other.
        self._progress: tuple[object, float] = (None, _now())
        self._task = asyncio.create_task(self._run())

    @property
    def switched(self) -> bool:
        """Whether new requests go to the new model."""
        return self.state.step == "Finishing"

    def direct_old(self, directive: Directive) -> None:
        """Gives the old model a directive, which is put off while the two models share the shards."""
        self._old_directive = directive
        if not self._sharing:
            self._old.supervisor.apply(directive)

    async def withdraw(self) -> None:
        """Ends the attempt, releases the new model, and lets the old one serve again."""
        self._task.cancel()
        await asyncio.wait([self._task])
        await self._restore_old()

    async def _run(self) -> None:
        try:
            new = await self._load_and_check()
        except Exception as error:
            if not isinstance(error, LayerlineError):
                log.exception("an upgrade failed")
                error = LayerlineError("InternalError", f"the upgrade failed: {error!r}")
            log.warning("the old model stays: %s", error)
            is_transient = error.reason in (*TRANSIENT, SOURCE_UNAVAILABLE)
            await self._restore_old()
            self.state = UpgradeState(
                id=self.upgrade.id, step="Interrupted" if is_transient else "Failed", problem=error.problem
            )
            return
        self._enter("Finishing")
        self._on_switch(new)
        await self._finish(new)
        self._on_end(new)

    async def _load_and_check(self) -> ServedModel:
        sharing = self.upgrade.sharing
        plan = sharing.new if sharing else self.upgrade.directive.plan
        new = self.new = await self._serve(self._directive_for(plan))
        await (self._load_beside(new, sharing) if sharing else self._swap(new))
        self._enter("Checking")
        new.engine.scheduler.gentle = bool(sharing)
        await self._run_watched(new, self._check(new, self.upgrade.policy.check))
        new.engine.scheduler.gentle = False
        return new

    async def _load_beside(self, new: ServedModel, sharing: SideBySidePlans) -> None:
        """Shrinks the old model's pool, and loads the new model as a second pipeline."""
        old = self._old.supervisor
        await self._wait_until(new, lambda: old.settled)
        if not old.runs(sharing.old):
            raise LayerlineError(SHARD_LOST, "the old model's layers have moved")
        self._sharing = True
        old.apply(self._directive_for(sharing.old))
        await self._wait_until(new, lambda: old.settled)
        old.share_with(new.model.revision)
        new.supervisor.share_with(self._old.model.revision)
        new.supervisor.resume()
        await self._wait_until(new, lambda: new.supervisor.settled)

    async def _swap(self, new: ServedModel) -> None:
        """Prefetches the new model, drains and releases the old one, and loads the new one."""
        await self._run_watched(new, self._prefetch(new))
        self._enter("Draining")
        self._old.supervisor.hold(True)
        await drain(self._old.engine, self.upgrade.policy.drain_limit, lambda: self._raise_if_failed(new))
        self._enter("Swapping")
        self._old.supervisor.suspend(Problem(reason="Upgrading", message="the model is being swapped"))
        new.supervisor.resume()
        await self._wait_until(new, lambda: new.supervisor.settled)

    async def _prefetch(self, new: ServedModel) -> None:
        while True:
            try:
                return await new.supervisor.prefetch()
            except LayerlineError as error:
                if error.reason != SOURCE_UNAVAILABLE:
                    raise
                self.state = self.state.model_copy(update={"problem": error.problem})
                await asyncio.sleep(_RETRY_SECONDS)

    async def _finish(self, new: ServedModel) -> None:
        """Lets the old model's streams end, releases it, and gives the new model its full plan."""
        old, seconds = self._old, self.upgrade.policy.drain_limit
        swapped, waiting_since = not self._sharing, None
        old.supervisor.hold(True)
        if swapped:  # Another replica may have handed the old model a stream since its layers were released.
            old.engine.fail_begun(LayerlineError("Unavailable", "the model was replaced"))
        while not (swapped or old.engine.drained):
            old.engine.fail_unbegun(_REPLACED)
            old.engine.fail_stalled()
            if self._sharing and not (old.supervisor.up and new.supervisor.up):
                # No standby has room for both models, so they take turns. The old one goes first, because its
                # work will end.
                new.supervisor.suspend(Problem(reason="Upgrading", message="the old model is finishing"))
                self._stop_sharing()
                waiting_since = _now()
            if waiting_since is not None:
                # The new model's requests must not run out of time because an old stream is long.
                new.engine.restart_hold_timer()
                new.engine.note_progress()
                if seconds is not None and _now() - waiting_since >= seconds:
                    old.engine.fail_begun(drain_limit_error(seconds))
                    break
            await asyncio.sleep(_POLL_SECONDS)
        old.supervisor.suspend(_REPLACED.problem)
        old.engine.fail_all(_REPLACED)
        new.supervisor.share_with(None)
        new.supervisor.apply(self.upgrade.directive)
        new.supervisor.resume()

    async def _restore_old(self) -> None:
        new, self.new = self.new, None
        if new:
            new.supervisor.suspend(Problem(reason="Withdrawn", message="the upgrade is over"))
        if self._sharing:
            self._stop_sharing()
        self._old.supervisor.hold(False)
        self._old.supervisor.resume()
        if new:
            new.engine.fail_all(LayerlineError("Unavailable", "the server is stopping"))
            await asyncio.shield(new.supervisor.close())

    def _stop_sharing(self) -> None:
        self._sharing = False
        self._old.supervisor.share_with(None)
        self._old.supervisor.apply(self._old_directive)

    async def _run_watched(self, new: ServedModel, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        try:
            while not (await asyncio.wait([task], timeout=_POLL_SECONDS))[0]:
                self._raise_if_failed(new)
        finally:
            task.cancel()
        task.result()

    async def _wait_until(self, new: ServedModel, condition: Callable[[], bool]) -> None:
        while not condition():
            self._raise_if_failed(new)
            await asyncio.sleep(_POLL_SECONDS)

    def _raise_if_failed(self, new: ServedModel) -> None:
        """Raises if a shard was lost, the new model has a problem, or the attempt has stalled."""
        supervisor, step = new.supervisor, self.state.step
        if supervisor.num_losses or (self._sharing and not self._old.supervisor.up):
            raise LayerlineError(SHARD_LOST, "a shard was lost in the course of the upgrade")
        problem, swapped = supervisor.problem, step in ("Swapping", "Checking") and not self._sharing
        # While the old model serves, waiting for the source costs nothing.
        if problem and not (problem.reason == SOURCE_UNAVAILABLE and self._sharing):
            raise LayerlineError(problem.reason, problem.message)
        states = supervisor.monitor.states_of(supervisor.directive.plan.stages)
        mark = step, [state.progress.done for state in states if state.progress.done]
        if mark != self._progress[0] or step == "Draining":
            self._progress = mark, _now()
            if swapped or step == "Draining":
                self._old.engine.restart_hold_timer()
        seconds = stall_limit_seconds(
            self.upgrade.policy.progress_deadline_seconds, self._old.engine.hold_seconds, holding=swapped
        )
        if _now() - self._progress[1] > seconds:
            cause = problem or self.state.problem
            raise LayerlineError(
                DEADLINE_EXCEEDED,
                f"{step.lower()} {new.model.name} made no progress for {seconds:g} s"
                + (f": {cause.message}" if cause else ""),
            )

    def _directive_for(self, plan: Plan) -> Directive:
        """Returns a directive for the plan alone, with no standby that it could fall back on."""
        alone = self.upgrade.directive
        return Directive(
            plan=plan, overlap=True, patience=alone.patience, shortcuts=alone.shortcuts, api=alone.api
        )

    def _enter(self, step: UpgradeStep) -> None:
        log.info("upgrade: %s", step.lower())
        self.state = UpgradeState(id=self.upgrade.id, step=step)


def _now() -> float:
    return asyncio.get_running_loop().time()
