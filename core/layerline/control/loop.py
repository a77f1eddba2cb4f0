"""Whoever owns the shards calls `tick` with what should exist. All I/O goes through `Ports`."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from layerline.control import model_upgrades
from layerline.control.decide import WAITING, decide, scale_to_zero
from layerline.control.decision import Decision
from layerline.control.desired_state import DesiredState, Member
from layerline.control.device_workers import DeviceWorkers
from layerline.control.flapping import FlapTracker
from layerline.control.link_surveys import Surveyor
from layerline.control.observed_state import ObservedState, runs_on
from layerline.control.planning_thread import PlanningExecutor, in_place
from layerline.control.ports import Ports
from layerline.control.rebalancing import ImbalanceDetector, on_request
from layerline.control.report import Event, Health, Report
from layerline.control.status import health_of, is_busy, is_settled, phase_of
from layerline.control.tp_groups import with_tp_groups
from layerline.errors import (
    HANDED_OVER,
    SOURCE_UNAVAILABLE,
    STALE_ORDER,
    UNREACHABLE,
    LayerlineError,
    Problem,
)
from layerline.models.profile import ModelProfile
from layerline.protocol.coordinator_state import CoordinatorState
from layerline.protocol.model_location import ModelLocation
from layerline.protocol.plan import Plan, shards_in
from layerline.protocol.shard_state import ShardState

_OPENING_SECONDS = 2.0
_RECONSIDER_SECONDS = 30.0
_GONE_SECONDS = 10.0


@dataclass(frozen=True)
class _Refusal:
    goal: DesiredState
    time: float
    problem: Problem | None  # None if it is only waiting for the pods to be replaced


class ControlLoop:
    def __init__(
        self, ports: Ports, decision: Decision | None = None, aside: PlanningExecutor = in_place
    ) -> None:
        self._ports = ports
        self._aside = aside
        self._decision = decision
        self._profiles: dict[str, ModelProfile] = {}
        self._companions = DeviceWorkers()
        self._flaps = FlapTracker()
        self._balance = ImbalanceDetector()
        self._surveyor = Surveyor(ports.survey)
        self._health: Mapping[str, Health] = {}
        self._cut_off_since: dict[str, float] = {}
        self._events: list[Event] = []
        self._refusal: _Refusal | None = None
        self._unopenable_since: float | None = None

    async def tick(self, owners: DesiredState) -> Report:
        goal = self._companions.added_to(owners)
        shards = await self._observe(goal.members)
        if self._companions.learn(owners.members, shards):
            goal = self._companions.added_to(owners)
            shards = await self._observe(goal.members)
        if await self._survey(goal, shards):
            shards = await self._observe(goal.members)  # that may have taken seconds
        time = asyncio.get_running_loop().time()
        self._flaps.observe([member.name for member in goal.members], shards, time)
        set_aside = [name for name in shards if self._flaps.is_set_aside(name, time)]
        coordinator, cut_off = None, []
        try:
            # After the shards, whose silence takes a while to notice, so that this is fresh.
            coordinator = await self._ports.describe_coordinator()
            self._surveyor.observe(coordinator.timings, time)
            unreachable = coordinator.unreachable
            cut_off = [m.name for m in goal.members if m.name in shards and m.address in unreachable]
            situate = partial(
                ObservedState, states=shards, set_aside=set_aside, cut_off=cut_off, links=self._surveyor.links
            )
            report = await self._advance(goal, situate, coordinator, time)
        except LayerlineError as error:
            passing = error.reason in (UNREACHABLE, WAITING, STALE_ORDER, HANDED_OVER)
            report = Report("Pending" if passing else "Failed", error.problem)

        if coordinator and coordinator.phase == "Serving":
            report = replace(report, serving=True, plan=coordinator.plan)
        elif self._decision:
            report = replace(report, plan=self._decision.directive.plan)
        # Requests are held through a swap or a sleep, and then answered.
        upgrading = model_upgrades.progress_of(self._decision, coordinator) if self._decision else None
        asleep = coordinator is not None and coordinator.phase == "Asleep"
        swapping = (
            coordinator and coordinator.upgrade and coordinator.upgrade.step in ("Swapping", "Checking")
        )
        serving = report.serving or asleep or bool(swapping)
        report = replace(report, shards=shards, upgrading=upgrading, asleep=asleep, serving=serving)
        # The coordinator may be a moment late in hearing of a shard that has just come.
        self._cut_off_since = {name: self._cut_off_since.get(name, time) for name in cut_off}
        overdue = time - goal.patience.detection_seconds
        self._judge(
            goal, report, set_aside, [name for name in cut_off if self._cut_off_since[name] <= overdue]
        )
        events, self._events = tuple(self._events), []
        unsurvivable = self._decision.unsurvivable if self._decision else ()
        return replace(report, health=self._health, unsurvivable=unsurvivable, events=events)

    async def profile(self, model: ModelLocation) -> ModelProfile:
        """Has the coordinator read a model, once. Raises `TimeoutError` while it is still at that."""
        # The coordinator reads on after a timeout, and the old model must not go untended meanwhile.
        async with asyncio.timeout(_OPENING_SECONDS):
            return await self._profile(model)

    async def _observe(self, members: tuple[Member, ...]) -> dict[str, ShardState]:
        async def describe(member: Member) -> ShardState | None:
            try:
                return await self._ports.describe_shard(member.address) if member.address else None
            except LayerlineError:
                return None

        states = await asyncio.gather(*map(describe, members))
        return {member.name: state for member, state in zip(members, states, strict=True) if state}

    async def _survey(self, goal: DesiredState, shards: Mapping[str, ShardState]) -> bool:
        """Before the first plan, or when calm: a recovery must not wait, and a load fills the links."""
        addresses = {m.name: m.address for m in goal.members if m.address and not m.leaving}
        time = asyncio.get_running_loop().time()
        due = self._surveyor.due([name for name in addresses if name in shards], time)
        if not due or len(goal.members) == 1:
            return False
        try:
            coordinator = await self._ports.describe_coordinator()
        except LayerlineError:
            return False
        if self._decision:
            # The coordinator serves on for some seconds after a stage has fallen silent.
            silent = coordinator.plan and any(
                s.name not in shards for s in shards_in(coordinator.plan.stages)
            )
            calm = coordinator.phase == "Serving" and not (
                silent or coordinator.changing_to or coordinator.upgrade
            )
        else:
            calm = goal.complete and all(m.leaving or m.name in shards for m in goal.members)
        if calm:
            await self._surveyor.measure(due, addresses, time)
        return calm

    async def _advance(
        self,
        goal: DesiredState,
        situate: Callable[..., ObservedState],
        coordinator: CoordinatorState,
        time: float,
    ) -> Report:
        last = self._decision and model_upgrades.reviewed(self._decision, goal, coordinator)
        tended = model_upgrades.desired_for_serving_model(goal, last)
        if tended is not goal and await self._is_gone(tended.model, goal, coordinator, time):
            last, tended = None, goal
        profile = await self._profile(tended.model)
        alone = situate(tended, profile, slowdowns=last.slowdowns if last else {})
        now = _in_teams(alone, last, coordinator)
        decision = await self._aside(partial(self._decide, now, last, goal, coordinator, time))
        judging = False
        if tended is not goal and not (decision.incoming or decision.attempts.failure or goal.paused):
            decision = await self._try_upgrade(decision, now, goal, coordinator, time)
            judging = goal.model.revision not in self._profiles and not self._standing_refusal(goal)
        await self._enact(decision, coordinator)
        wanted = {model.revision for model in (*decision.models, goal.model)}
        self._profiles = {revision: known for revision, known in self._profiles.items() if revision in wanted}

        phase, problem = phase_of(now, decision, coordinator)
        busy = judging or is_busy(now, decision, coordinator)
        report = Report(phase, problem, busy=busy, notes=profile.notes, rebalanced=decision.rebalanced)
        if tended is goal and not decision.incoming:
            return report
        if rejection := decision.attempts.failure or self._standing_refusal(goal):
            return replace(report, phase="Failed", problem=rejection, rejection=rejection)
        if phase == "Ready" or decision.incoming:
            problem = Problem(reason="Upgrading", message=f"changing the model to {goal.model.name}")
            return replace(report, phase="Loading", problem=problem)
        return report

    async def _is_gone(
        self, old: ModelLocation, goal: DesiredState, coordinator: CoordinatorState, time: float
    ) -> bool:
        """Whether the old model is neither served nor to be had, so that there is nothing to look after."""
        failing_since, self._unopenable_since = self._unopenable_since, None
        if coordinator.directive or goal.paused:
            return False
        try:
            self._profiles[old.revision] = await self._ports.open_model(old)
        except LayerlineError as error:
            self._unopenable_since = time if failing_since is None else failing_since
            if error.reason == UNREACHABLE or time - self._unopenable_since < _GONE_SECONDS:
                raise
            return True
        return False

    async def _profile(self, model: ModelLocation) -> ModelProfile:
        if model.revision not in self._profiles:
            self._profiles[model.revision] = await self._ports.open_model(model)
        return self._profiles[model.revision]

    def _decide(
        self,
        now: ObservedState,
        last: Decision | None,
        goal: DesiredState,
        coordinator: CoordinatorState,
        time: float,
    ) -> Decision:
        if last is None:
            return decide(now, None, coordinator.plan, serving=False, rebalance=False)
        if now.goal is goal and goal.asleep and not last.incoming:
            return scale_to_zero(now, last)
        if requested := on_request(now, last, coordinator):
            return model_upgrades.carried_over(requested, last, goal, now, coordinator)
        measured = None if last.incoming else self._imbalanced(now, last, coordinator, time)
        decision, serving = last, coordinator.phase == "Serving"
        if not _should_wait(now, last, coordinator):
            decision = decide(
                measured or now, last, coordinator.plan, serving=serving, rebalance=bool(measured)
            )
        return model_upgrades.carried_over(decision, last, goal, now, coordinator)

    async def _try_upgrade(
        self,
        decision: Decision,
        old: ObservedState,
        goal: DesiredState,
        coordinator: CoordinatorState,
        time: float,
    ) -> Decision:
        """Nothing that serves is touched here, so a refusal is worth looking at again now and then."""
        refusal = self._refusal
        if refusal and refusal.goal == goal and time - refusal.time < _RECONSIDER_SECONDS:
            return decision
        try:
            new = replace(old.alone, goal=goal, profile=await self.profile(goal.model))
            new = _in_teams(new, decision, coordinator)
            if model_upgrades.may_start(decision, goal, old, coordinator):
                decision = await self._aside(partial(model_upgrades.started, decision, old, new, coordinator))
                self._refusal = None
        except TimeoutError:
            pass
        except LayerlineError as error:
            if error.reason not in (UNREACHABLE, SOURCE_UNAVAILABLE):
                pods_may_help = error.reason == "ModelDoesNotFit" and not goal.complete
                self._refusal = _Refusal(goal, time, None if pods_may_help else error.problem)
        return decision

    def _standing_refusal(self, goal: DesiredState) -> Problem | None:
        refusal = self._refusal
        same = refusal is not None and model_upgrades.attempt_key(refusal.goal) == model_upgrades.attempt_key(
            goal
        )
        return refusal.problem if refusal and same else None

    async def _enact(self, decision: Decision, coordinator: CoordinatorState) -> None:
        last = self._decision
        if last is None or _substance(decision) != _substance(last):
            await self._ports.save(decision)
            self._announce(decision.directive.plan, last.directive.plan if last else None)
        self._decision = decision
        if coordinator.directive != decision.directive:
            await self._ports.apply(decision.directive)

    def _imbalanced(
        self, now: ObservedState, last: Decision, coordinator: CoordinatorState, time: float
    ) -> ObservedState | None:
        """The situation with speeds as measured while serving, if they call for another split."""
        if not (is_settled(last, coordinator) and runs_on(last.target, now.staying)):
            self._balance.restart()
        elif verdict := self._balance.judge(now, last.target, last.limits, coordinator.timings, time):
            measured, lag = verdict
            what = "a token's trip" if last.limits.objective == "latency" else "the slowest stage"
            self._events.append(Event("Imbalanced", f"{what} takes {lag:.0%} longer than it need"))
            return measured
        return None

    def _announce(self, plan: Plan, previous: Plan | None) -> None:
        if previous is None or _summary(previous) != _summary(plan):
            self._events.append(Event("Planned", _summary(plan)))

    def _judge(self, goal: DesiredState, report: Report, set_aside: list[str], cut_off: list[str]) -> None:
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
                self._events.append(Event(f"Shard{health[name]}", f"{name} {why}", warning))
        self._health = health


def _in_teams(alone: ObservedState, last: Decision | None, coordinator: CoordinatorState) -> ObservedState:
    serving = coordinator.plan if coordinator.phase == "Serving" else None
    decided = (last.directive.plan, last.target) if last else ()
    plans = filter(None, (serving, coordinator.changing_to, *decided, coordinator.plan))
    return with_tp_groups(alone, list(plans), serving)


def _should_wait(now: ObservedState, last: Decision, coordinator: CoordinatorState) -> bool:
    if coordinator.phase == "Serving" and coordinator.upgrade and coordinator.upgrade.step == "Finishing":
        return True  # moving the old model's layers would take the room that the new one is using
    if coordinator.directive != last.directive or last.target.model != now.goal.model:
        return False
    running, awaited = coordinator.plan, coordinator.changing_to
    if awaited and (last.intent == now.goal.intent or last.refusal or not now.whole):
        # A change is left to finish, unless it needs a shard that is gone or brings in one that is going.
        usable = [
            s for s in now.present if s in now.staying or (running and running.layers_of_stage(s.names))
        ]
        if runs_on(awaited, usable):
            return True
    # Whether a stage is lost is for the coordinator to judge, by the user's time limit.
    silent = {member.name for member in now.goal.members if member.address} - now.states.keys()
    return coordinator.phase == "Serving" and any(running and running.layers_of(name) for name in silent)


def _summary(plan: Plan) -> str:
    stages = ", ".join(f"{stage.layers} on {stage.display_name}" for stage in plan.stages)
    return f"layers {stages}; context {plan.sizing.context:,}"


def _substance(decision: Decision) -> object:
    """Without the messages, whose byte counts drift from tick to tick and are not worth a write."""
    problems = (decision.refusal, decision.shortage)
    reasons = [problem and problem.reason for problem in problems]
    return decision.model_copy(update={"refusal": None, "shortage": None}), reasons
