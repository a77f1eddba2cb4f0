"""Whoever owns the shards calls `tick` with what should exist. All I/O goes through `Ports`."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from layerline.control.balance import BalanceWatch
from layerline.control.decide import WAITING, decide
from layerline.control.flapping import FlapTracker
from layerline.control.goal import Decision, Goal, Health, Member, Notice, Ports, Report
from layerline.control.situation import Situation, runs_on
from layerline.control.status import health_of, is_busy, is_settled, phase_of
from layerline.errors import UNREACHABLE, LayerlineError
from layerline.plan import Plan
from layerline.profile import ModelProfile
from layerline.states import CoordinatorState, ShardState


class ControlLoop:
    def __init__(self, ports: Ports, decision: Decision | None = None) -> None:
        self._ports = ports
        self._decision = decision
        self._profiles: dict[str, ModelProfile] = {}
        self._flaps = FlapTracker()
        self._balance = BalanceWatch()
        self._health: Mapping[str, Health] = {}
        self._cut_off_since: dict[str, float] = {}
        self._notices: list[Notice] = []

    async def tick(self, goal: Goal) -> Report:
        shards = await self._observe(goal.members)
        time = asyncio.get_running_loop().time()
        self._flaps.observe([member.name for member in goal.members], shards, time)
        set_aside = [name for name in shards if self._flaps.is_set_aside(name, time)]
        coordinator, cut_off = None, []
        try:
            # After the shards, whose silence takes a while to notice, so that this is fresh.
            coordinator = await self._ports.describe_coordinator()
            unreachable = coordinator.unreachable
            cut_off = [m.name for m in goal.members if m.name in shards and m.address in unreachable]
            slowdowns = self._decision.slowdowns if self._decision else {}
            now = Situation(goal, await self._profile(goal), shards, set_aside, slowdowns, cut_off)
            decision = await self._converge(now, coordinator, time)
            report = Report(*phase_of(now, decision, coordinator), busy=is_busy(now, decision, coordinator))
        except LayerlineError as error:
            report = Report("Pending" if error.reason in (UNREACHABLE, WAITING) else "Failed", error.problem)

        if coordinator and coordinator.phase == "Serving":
            report = replace(report, serving=True, plan=coordinator.plan)
        elif self._decision:
            report = replace(report, plan=self._decision.directive.plan)
        report = replace(report, shards=shards)
        # The coordinator may be a moment late in hearing of a shard that has just come.
        self._cut_off_since = {name: self._cut_off_since.get(name, time) for name in cut_off}
        overdue = time - goal.patience.detection_seconds
        self._judge(
            goal, report, set_aside, [name for name in cut_off if self._cut_off_since[name] <= overdue]
        )
        notices, self._notices = tuple(self._notices), []
        unsurvivable = self._decision.unsurvivable if self._decision else ()
        return replace(report, health=self._health, unsurvivable=unsurvivable, notices=notices)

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

    async def _converge(self, now: Situation, coordinator: CoordinatorState, time: float) -> Decision:
        last = self._decision
        measured = self._imbalanced(now, coordinator, time)
        if last and _should_wait(now, last, coordinator):
            return last
        serving = coordinator.phase == "Serving"
        decision = decide(measured or now, last, coordinator.plan, serving=serving, rebalance=bool(measured))
        if last is None or _substance(decision) != _substance(last):
            await self._ports.save(decision)
            self._announce(decision.directive.plan, last.directive.plan if last else None)
        self._decision = decision
        if coordinator.directive != decision.directive:
            await self._ports.apply(decision.directive)
        return decision

    def _imbalanced(self, now: Situation, coordinator: CoordinatorState, time: float) -> Situation | None:
        """The situation with speeds as measured while serving, if they call for another split."""
        last = self._decision
        if not (last and is_settled(last, coordinator) and runs_on(last.target, now.staying)):
            self._balance.restart()
        elif verdict := self._balance.judge(now, last.target, last.limits, coordinator.timings, time):
            measured, lag = verdict
            self._notices.append(
                Notice("Imbalanced", f"the slowest stage takes {lag:.0%} longer than it need")
            )
            return measured
        return None

    def _announce(self, plan: Plan, previous: Plan | None) -> None:
        if previous is None or _summary(previous) != _summary(plan):
            self._notices.append(Notice("Planned", _summary(plan)))

    def _judge(self, goal: Goal, report: Report, set_aside: list[str], cut_off: list[str]) -> None:
        health: dict[str, Health] = {}
        for member in goal.members:
            name, state = member.name, report.shards.get(member.name)
            staged = report.plan is not None and report.plan.layers_of(name) is not None
            if state is None and (member.leaving or not (staged or self._flaps.has_answered(name))):
                continue
            before = self._health.get(name, "Healthy")
            health[name], why = health_of(
                member,
                state,
                set_aside=set_aside,
                cut_off=cut_off,
                slowdowns=self._decision.slowdowns if self._decision else {},
                taking_over=staged and (report.phase == "Recovering" or before == "Failed"),
            )
            if health[name] != before:
                warning = health[name] in ("Failed", "Degraded")
                self._notices.append(Notice(f"Shard{health[name]}", f"{name} {why}", warning))
        self._health = health


def _should_wait(now: Situation, last: Decision, coordinator: CoordinatorState) -> bool:
    if coordinator.directive != last.directive or last.target.model != now.goal.model:
        return False
    running, awaited = coordinator.plan, coordinator.changing_to
    if awaited and (last.intent == now.goal.intent or last.refusal or not now.whole):
        # A change is left to finish, unless it needs a shard that is gone or brings in one that is going.
        usable = [s for s in now.present if s in now.staying or (running and running.layers_of(s.name))]
        if runs_on(awaited, usable):
            return True
    # Whether a stage is lost is for the coordinator to judge, by the user's time limit.
    silent = {member.name for member in now.goal.members if member.address} - now.states.keys()
    return coordinator.phase == "Serving" and any(running and running.layers_of(name) for name in silent)


def _summary(plan: Plan) -> str:
    stages = ", ".join(f"{stage.layers} on {stage.shard}" for stage in plan.stages)
    return f"layers {stages}; context {plan.sizing.context:,}"


def _substance(decision: Decision) -> object:
    """Without the messages, whose byte counts drift from tick to tick and are not worth a write."""
    problems = (decision.refusal, decision.shortage)
    reasons = [problem and problem.reason for problem in problems]
    return decision.model_copy(update={"refusal": None, "shortage": None}), reasons
