"""Whoever owns the shards calls `tick` with what should exist. All I/O goes through `Ports`."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from layerline.control.decide import WAITING, Situation, decide, imbalance, measured_slowdowns
from layerline.control.flapping import FlapTracker
from layerline.control.goal import Decision, Goal, Health, Member, Notice, Phase, Ports, Report
from layerline.errors import TRANSIENT, UNREACHABLE, LayerlineError, Problem
from layerline.plan import Plan
from layerline.profile import ModelProfile
from layerline.states import CoordinatorState, ShardState

_DEGRADED_SLOWDOWN = 2.0


class ControlLoop:
    def __init__(self, ports: Ports, decision: Decision | None = None) -> None:
        self._ports = ports
        self._decision = decision
        self._profiles: dict[str, ModelProfile] = {}
        self._flaps = FlapTracker()
        self._health: Mapping[str, Health] = {}
        self._notices: list[Notice] = []
        self._calm_since: float | None = None
        self._skewed_since: int | None = None  # in steps timed under this plan

    async def tick(self, goal: Goal) -> Report:
        shards = await self._observe(goal.members)
        time = asyncio.get_running_loop().time()
        self._flaps.observe([member.name for member in goal.members], shards, time)
        set_aside = [name for name in shards if self._flaps.is_set_aside(name, time)]
        coordinator, failure = None, None
        try:
            # After the shards, whose silence takes a while to notice, so that this is fresh.
            coordinator = await self._ports.describe_coordinator()
            profile = await self._profile(goal)
            slowdowns = self._decision.slowdowns if self._decision else {}
            await self._converge(Situation(goal, profile, shards, set_aside, slowdowns), coordinator, time)
        except LayerlineError as error:
            failure = error.problem
        return self._report(goal, shards, set_aside, coordinator, failure)

    async def _observe(self, members: tuple[Member, ...]) -> dict[str, ShardState]:
        async def describe(member: Member) -> ShardState | None:
            try:
                return await self._ports.describe_shard(member.address) if member.address else None
            except LayerlineError:
                return None

        states = await asyncio.gather(*map(describe, members))
        return {member.name: state for member, state in zip(members, states, strict=True) if state}

    async def _profile(self, goal: Goal) -> ModelProfile:
        revision = goal.model.revision
        if revision not in self._profiles:
            self._profiles = {revision: await self._ports.open_model(goal.model)}
        return self._profiles[revision]

    async def _converge(self, now: Situation, coordinator: CoordinatorState, time: float) -> None:
        last, running = self._decision, coordinator.plan
        serving = coordinator.phase == "Serving"
        if last and coordinator.directive == last.directive and last.target.model == now.goal.model:
            awaited = coordinator.changing_to
            if (
                awaited
                and last.intent == now.goal.intent
                and all(s.shard in now.states for s in awaited.stages)
            ):
                self._calm_since = None
                return
            present = {member.name for member in now.goal.members if member.address}
            if serving and running and any(s.shard in present - now.states.keys() for s in running.stages):
                return  # whether a stage is lost is for the coordinator to judge, by the user's time limit

        measured = self._imbalanced(now, coordinator, time)
        decision = decide(measured or now, last, running, serving=serving, rebalance=measured is not None)
        if decision != last:
            await self._ports.save(decision)
            self._decision = decision
            self._announce(decision.directive.plan, last.directive.plan if last else None)
        if coordinator.directive != decision.directive:
            await self._ports.apply(decision.directive)

    def _imbalanced(self, now: Situation, coordinator: CoordinatorState, time: float) -> Situation | None:
        """The situation with speeds as measured while serving, if they call for another split."""
        policy, plan = now.goal.rebalancing, coordinator.plan
        if not (plan and self._is_settled(coordinator) and all(s.shard in now.states for s in plan.stages)):
            self._calm_since = None
            return None
        if self._calm_since is None:
            self._calm_since = time
        timings = coordinator.timings
        timed = all(stage.shard in timings for stage in plan.stages)
        if not (policy.enabled and timed and time - self._calm_since >= policy.cooldown_seconds):
            self._skewed_since = None
            return None
        measured = replace(now, slowdowns={**now.slowdowns, **measured_slowdowns(now, plan, timings)})
        excess, samples = imbalance(measured, plan), min(timing.samples for timing in timings.values())
        if excess <= policy.threshold:
            self._skewed_since = None
            return None
        if self._skewed_since is None or self._skewed_since > samples:
            self._skewed_since = samples
        if samples - self._skewed_since < policy.min_samples:
            return None
        self._calm_since = self._skewed_since = None
        self._notices.append(
            Notice("Imbalanced", f"the slowest stage takes {excess:.0%} longer than it need")
        )
        return measured

    def _is_settled(self, coordinator: CoordinatorState | None) -> bool:
        return (
            coordinator is not None
            and self._decision is not None
            and coordinator.phase == "Serving"
            and coordinator.changing_to is None
            and coordinator.plan == self._decision.target
            and not self._decision.shortage
        )

    def _announce(self, plan: Plan, previous: Plan | None) -> None:
        if previous is None or (previous.stages, previous.sizing) != (plan.stages, plan.sizing):
            stages = ", ".join(f"{stage.layers} on {stage.shard}" for stage in plan.stages)
            self._notices.append(Notice("Planned", f"layers {stages}; context {plan.sizing.context:,}"))

    def _report(
        self,
        goal: Goal,
        shards: Mapping[str, ShardState],
        set_aside: list[str],
        coordinator: CoordinatorState | None,
        failure: Problem | None,
    ) -> Report:
        decision = self._decision
        serving = coordinator is not None and coordinator.phase == "Serving"
        plan = coordinator.plan if coordinator and serving else decision.directive.plan if decision else None
        phase, problem = self._phase(goal, shards, coordinator, failure)
        health = self._judge(goal, shards, set_aside, plan, recovering=phase == "Recovering")
        notices, self._notices = tuple(self._notices), []
        return Report(
            phase=phase,
            problem=problem,
            serving=serving,
            busy=phase in ("Loading", "Recovering") and not (decision and decision.shortage),
            plan=plan,
            shards=shards,
            health=health,
            unsurvivable=decision.unsurvivable if decision else (),
            notices=notices,
        )

    def _phase(
        self,
        goal: Goal,
        shards: Mapping[str, ShardState],
        coordinator: CoordinatorState | None,
        failure: Problem | None,
    ) -> tuple[Phase, Problem | None]:
        decision = self._decision
        if failure or not (coordinator and decision):
            return "Pending" if failure and failure.reason in (UNREACHABLE, WAITING) else "Failed", failure
        if decision.shortage:
            message = f"waiting for a replacement shard, since without one {decision.shortage.message}"
            return "Recovering", Problem(reason="WaitingForCapacity", message=message)
        if self._is_settled(coordinator):
            absent = [m.name for m in goal.members if not m.leaving and m.name not in shards]
            if absent or not goal.complete or decision.intent != goal.intent:
                return "Pending", Problem(
                    reason=WAITING, message=f"waiting for {', '.join(absent) or 'shards'}"
                )
            return "Ready", None
        problem = coordinator.problem if coordinator.directive == decision.directive else None
        if problem and problem.reason not in TRANSIENT:
            return "Failed", problem
        if coordinator.phase == "Interrupted":
            return "Recovering", problem or Problem(reason="Recovering", message="the ring is being rebuilt")
        return "Loading", problem or Problem(reason="Loading", message="the shards are loading their layers")

    def _judge(
        self,
        goal: Goal,
        shards: Mapping[str, ShardState],
        set_aside: list[str],
        plan: Plan | None,
        *,
        recovering: bool,
    ) -> Mapping[str, Health]:
        slowdowns = self._decision.slowdowns if self._decision else {}
        health: dict[str, Health] = {}
        for member in goal.members:
            name, state = member.name, shards.get(member.name)
            staged = plan is not None and plan.layers_of(name) is not None
            verdict: tuple[Health, str]
            if state is None:
                if member.leaving or not (staged or self._flaps.has_answered(name)):
                    continue
                verdict = "Failed", "does not answer"
            elif name in set_aside:
                verdict = "Degraded", "keeps failing and is set aside for a while"
            elif staged and state.phase != "Serving" and (recovering or self._health.get(name) == "Failed"):
                verdict = "Recovering", "is taking up layers"
            elif member.oom_kills:
                verdict = "Degraded", "ran out of memory and is given less"
            elif slowdowns.get(name, 1.0) >= _DEGRADED_SLOWDOWN:
                verdict = "Degraded", "is much slower than its probe"
            else:
                verdict = "Healthy", "is healthy"
            health[name] = verdict[0]
            if verdict[0] != self._health.get(name, "Healthy"):
                warning = verdict[0] in ("Failed", "Degraded")
                self._notices.append(Notice(f"Shard{verdict[0]}", f"{name} {verdict[1]}", warning))
        self._health = health
        return health
