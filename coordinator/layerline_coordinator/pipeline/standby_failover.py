"""Chooses the plan to run: the directive's, the last one, or a standby plan when a shard is lost."""

import asyncio
from itertools import pairwise

from layerline.errors import LINK_FAILED, SHARD_LOST, LayerlineError
from layerline.protocol.directive import Directive
from layerline.protocol.plan import Assignment, Plan, display_name, shards_in
from layerline_coordinator.pipeline.plan_change import Pipeline, Ranks
from layerline_coordinator.pipeline.shard_monitor import ShardMonitor

# A suspect's stream has broken already, so if it is alive it gets only a moment to say so.
_SUSPECT_SECONDS = 0.5
_AVOID_LINK_SECONDS = 30.0

_Link = tuple[Ranks, Ranks]  # It goes from the first stage to the second.


class PlanSelector:
    """Ranks a directive's plans, and picks the best whose shards answer and can reach each other."""

    def __init__(self, pipeline: Pipeline, monitor: ShardMonitor) -> None:
        self._pipeline = pipeline
        self._monitor = monitor
        self._suspects: list[Assignment] = []
        self._avoided_until: dict[_Link, float] = {}

    def suspect(self, stage: Assignment) -> None:
        """Notes a stage that seems to have broken the pipeline, so that `refresh` hardly waits for it."""
        self._suspects.append(stage)

    def avoid_link(self, link: _Link) -> None:
        """Prefers plans without this link for a while, because it has failed."""
        self._avoided_until[link] = asyncio.get_running_loop().time() + _AVOID_LINK_SECONDS

    def clear_links_of(self, shard: str) -> None:
        """Trusts a shard's links again when it comes or goes, since the fault was then the shard's."""
        self._avoided_until = {
            link: until
            for link, until in self._avoided_until.items()
            if not any(shard in names for names in link)
        }

    def preferences(self, directive: Directive) -> list[Plan]:
        """Returns the plans that may be switched to now, best first."""
        last = self._pipeline.plan
        if last is None:
            return [directive.plan, *directive.standbys]
        # Whether there is room for the overlap was worked out for one running plan, and for no other.
        applies = directive.replaces in (None, tuple(last.stages))
        if self._pipeline.engine.serving:
            return [directive.plan if applies or self._pipeline.runs(directive.plan) else last]
        # Going back to where the KV is spares recomputing it, and a move can then be made live.
        resume = directive.replaces and (directive.overlap or not applies)
        return [*((last, directive.plan) if resume else (directive.plan, last)), *directive.standbys]

    async def refresh(self, plans: list[Plan]) -> None:
        """Asks the plans' shards for their states, the suspects first. Call it before `choose`."""
        suspects, self._suspects = self._suspects, []
        stages = [stage for plan in plans for stage in plan.stages]
        await self._monitor.refresh([stage for stage in suspects if stage in stages], _SUSPECT_SECONDS)
        await self._monitor.refresh(stages)

    def choose(self, plans: list[Plan]) -> Plan:
        """Returns the first plan whose shards all answer, or raises if there is none.

        A plan with a link that failed lately comes last, and before it one that gives work to a stopping
        shard. While a plan serves, this raises rather than leave it for one with such a link.
        """
        possible = [plan for plan in plans if not self._monitor.silent(plan.stages)]
        if not possible:
            silent = self._monitor.silent(plans[0].stages)
            raise LayerlineError(SHARD_LOST, f"no answer from shard {', '.join(silent)}")
        plan = min(
            possible, key=lambda plan: (bool(self._broken_link(plan)), self._adds_stopping_shard(plan))
        )
        pipeline = self._pipeline
        if pipeline.engine.serving and not pipeline.runs(plan) and (link := self._broken_link(plan)):
            sender, receiver = map(display_name, link)
            raise LayerlineError(LINK_FAILED, f"shard {sender} cannot reach shard {receiver}")
        return plan

    def _broken_link(self, plan: Plan) -> _Link | None:
        now, links = asyncio.get_running_loop().time(), pairwise(stage.names for stage in plan.stages)
        return next((link for link in links if self._avoided_until.get(link, now) > now), None)

    def _adds_stopping_shard(self, plan: Plan) -> bool:
        last = self._pipeline.plan
        newcomers = [s for s in shards_in(plan.stages) if not (last and last.layers_of(s.name))]
        return any(state and state.stopping for state in map(self._monitor.state_of, newcomers))
