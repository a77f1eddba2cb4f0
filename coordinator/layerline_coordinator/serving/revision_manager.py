"""Tracks which revision takes new requests, and which one directives are for."""

import asyncio
from collections.abc import Awaitable, Callable

from layerline.errors import MODEL_REPLACED, SHARD_BUSY, STALE_ORDER, LayerlineError
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.directive import Directive
from layerline.protocol.model_location import ModelLocation
from layerline_coordinator.engine.engine import Engine
from layerline_coordinator.engine.grammar_masks import StructuredOutputManager
from layerline_coordinator.kv_cache.groups.layout import CacheLayout
from layerline_coordinator.pipeline.epoch_issuer import EpochIssuer
from layerline_coordinator.pipeline.shard_link import ShardLink
from layerline_coordinator.pipeline.supervisor import Supervisor
from layerline_coordinator.scheduler.scheduler import Scheduler
from layerline_coordinator.serving.model import Model
from layerline_coordinator.serving.served_model import ServedModel
from layerline_coordinator.serving.upgrade.model_upgrade import ModelUpgrade, RunCheck

# This is longer than a directive can be on its way.
_STALE_SECONDS = 30.0


class RevisionManager:
    """Applies directives to the revision that serves, and starts and ends its upgrades.

    The revision that is `accepting` requests differs from the one that directives are for only late in an
    upgrade. `remember` is given the directive to come back with after a restart. Calls must not overlap.
    """

    def __init__(
        self,
        open_model: Callable[[ModelLocation], Awaitable[Model]],
        connect: Callable[[str], ShardLink],
        check: RunCheck,
        remember: Callable[[Directive], None],
    ) -> None:
        self.accepting: ServedModel | None = None
        self._directed: ServedModel | None = None
        self._directive: Directive | None = None
        self._open_model, self._connect, self._check, self._remember = open_model, connect, check, remember
        self._epochs = EpochIssuer()
        self._model_upgrade: ModelUpgrade | None = None
        # This is the revision that was last upgraded from, and the time of that.
        self._superseded = ("", 0.0)
        self._closing: set[asyncio.Task[None]] = set()

    @property
    def all(self) -> list[ServedModel]:
        return [
            served for served in (self._directed, self._model_upgrade and self._model_upgrade.new) if served
        ]

    def describe(self) -> CoordinatorState:
        if self._directed is None:
            return CoordinatorState(
                phase="Idle",
                epoch=0,
                directive=None,
                plan=None,
                changing_to=None,
                problem=None,
                incarnation=self._epochs.identity,
                cache_groups=True,
                device_plans=True,
            )
        upgrade = self._model_upgrade.state if self._model_upgrade else None
        state = self._directed.supervisor.describe()
        return state.model_copy(
            update={
                "directive": self._directive,
                "upgrade": upgrade,
                "cache_groups": True,
                "device_plans": True,
            }
        )

    async def apply(self, directive: Directive) -> None:
        """Carries out a directive. One for another revision replaces the model at once, with no drain.

        Raises `StaleOrder` if the directive is for the revision that was just upgraded from.
        """
        revision, (superseded, when) = directive.plan.model.revision, self._superseded
        if self._directed is None or self._directed.model.revision != revision:
            if revision == superseded and asyncio.get_running_loop().time() < when + _STALE_SECONDS:
                raise LayerlineError(STALE_ORDER, "the model was upgraded while this was on its way")
            served = await self._new_revision(directive)
            await self.close(LayerlineError("Unavailable", "the model was replaced"), successor=served)
            served.supervisor.resume()
        assert self._directed
        model_upgrade, upgrade = self._model_upgrade, directive.upgrade
        if (
            model_upgrade
            and not model_upgrade.switched
            and model_upgrade.upgrade.id != (upgrade and upgrade.id)
        ):
            await model_upgrade.withdraw()
            model_upgrade = self._model_upgrade = None
        self._directive = directive
        if not (model_upgrade and model_upgrade.switched):
            # The upgrade may be what ends this process, so a restart must not resume it.
            # Only the control loop, which counts the attempts, may start it again.
            self._remember(directive.model_copy(update={"upgrade": None}))
        if model_upgrade:
            model_upgrade.direct_old(directive)
            return
        self._directed.supervisor.apply(directive)
        if upgrade:
            self._model_upgrade = ModelUpgrade(
                self._directed, upgrade, self._new_revision, self._check, self._on_switch, self._on_end
            )

    async def stand_down(self) -> None:
        """Leaves the shards to a successor, which will serve the revision that is `accepting`."""
        if self._model_upgrade and self._model_upgrade.switched:
            raise LayerlineError(SHARD_BUSY, "streams of the previous model are still finishing")
        await self._stop()

    async def close(self, why: LayerlineError, successor: ServedModel | None = None) -> None:
        """Stops the revision and fails its requests. With a `successor`, unbegun ones start again there."""
        await self._stop()
        served, self._directed, self.accepting = self._directed, successor, successor
        if served:
            served.engine.fail_begun(why)
            served.engine.fail_all(LayerlineError(MODEL_REPLACED, str(why)) if successor else why)

    async def _stop(self) -> None:
        if self._model_upgrade:
            await self._model_upgrade.withdraw()
            self._model_upgrade = None
        if self._directed:
            await self._directed.supervisor.close()
        await asyncio.gather(*self._closing)

    async def _new_revision(self, directive: Directive) -> ServedModel:
        """Opens the model, and builds its scheduler, its engine and a suspended supervisor."""
        model = await self._open_model(directive.plan.model)
        scheduler = Scheduler(
            model.tokenizer.stop_ids,
            model.profile.short_context,
            has_draft=bool(directive.plan.model.draft),
            layout=CacheLayout.of(model.profile),
        )
        engine = Engine(scheduler, directive.patience.hold_seconds, StructuredOutputManager(model.tokenizer))
        return ServedModel(model, Supervisor(directive, engine, self._epochs, self._connect))

    def _on_switch(self, new: ServedModel) -> None:
        assert self._model_upgrade
        self.accepting = new
        self._remember(self._model_upgrade.upgrade.directive)

    def _on_end(self, new: ServedModel) -> None:
        assert self._directed
        closing = asyncio.create_task(self._directed.supervisor.close())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.remove)
        self._superseded = self._directed.model.revision, asyncio.get_running_loop().time()
        self._directed, self._directive, self._model_upgrade = new, new.supervisor.directive, None
