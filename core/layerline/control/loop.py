"""Runs the control loop for one replica, a tick at a time."""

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
from layerline.control.mixed_releases import awaits_new_shards, within_abilities
from layerline.control.observed_state import ObservedState, runs_on
from layerline.control.planning_thread import PlanningExecutor, in_place
from layerline.control.ports import Ports
from layerline.control.rebalancing import ImbalanceDetector, rebalance_on_request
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
    """Why and when a desired model was refused, so that it is not planned again at every tick."""

    desired: DesiredState
    time: float
    problem: Problem | None  # None if the model is only waiting for the pods to be replaced


class ControlLoop:
    """Brings one replica's coordinator to the plan that the desired state and the live shards call for.

    Whoever owns the shards calls `tick` again and again. All I/O goes through `ports`. `decision` is the one
    that was saved last, if any, and `executor` says where the planning runs.
    """

    def __init__(
        self, ports: Ports, decision: Decision | None = None, executor: PlanningExecutor = in_place
    ) -> None:
        self._ports = ports
        self._executor = executor
        self._decision = decision
        self._profiles: dict[str, ModelProfile] = {}
        self._profile_abilities = False, False
        self._device_workers = DeviceWorkers()
        self._flaps = FlapTracker()
        self._imbalance = ImbalanceDetector()
        self._surveyor = Surveyor(ports.survey)
        self._health: Mapping[str, Health] = {}
        self._cut_off_since: dict[str, float] = {}
        self._events: list[Event] = []
        self._refusal: _Refusal | None = None
        self._unopenable_since: float | None = None

    async def tick(self, requested_state: DesiredState) -> Report:
        """Observes, decides, saves and applies once. A `LayerlineError` ends up in the report."""
        desired = self._device_workers.added_to(requested_state)
        shards = await self._describe_shards(desired.members)
        if self._device_workers.learn(requested_state.members, shards):
            desired = self._device_workers.added_to(requested_state)
            shards = await self._describe_shards(desired.members)
        if await self._survey(desired, shards):
            shards = await self._describe_shards(desired.members)  # The survey may have taken seconds.
        time = asyncio.get_running_loop().time()
        self._flaps.observe([member.name for member in desired.members], shards, time)
        set_aside = [name for name in shards if self._flaps.is_set_aside(name, time)]
        coordinator, cut_off = None, []
        try:
            # A shard's silence takes a while to notice, so the coordinator is asked last, or its state
            # would be stale.
            coordinator = await self._ports.describe_coordinator()
            if (abilities := (coordinator.cache_groups, coordinator.device_plans)) != self._profile_abilities:
                # A coordinator of an earlier release leaves the windows or the experts out of a profile.
                self._profiles, self._profile_abilities = {}, abilities
            self._surveyor.observe(coordinator.timings, time)
            unreachable = coordinator.unreachable
            cut_off = [m.name for m in desired.members if m.name in shards and m.address in unreachable]
            observe_model = partial(
                ObservedState, states=shards, set_aside=set_aside, cut_off=cut_off, links=self._surveyor.links
            )
            report = await self._advance(desired, observe_model, coordinator, set_aside, time)
        except LayerlineError as error:
            transient = error.reason in (UNREACHABLE, WAITING, STALE_ORDER, HANDED_OVER)
            report = Report("Pending" if transient else "Failed", error.problem)

        if coordinator and coordinator.phase == "Serving":
            report = replace(report, serving=True, plan=coordinator.plan)
        elif self._decision:
            report = replace(report, plan=self._decision.directive.plan)
        upgrading = model_upgrades.progress_of(self._decision, coordinator) if self._decision else None
        asleep = coordinator is not None and coordinator.phase == "Asleep"
        swapping = (
            coordinator and coordinator.upgrade and coordinator.upgrade.step in ("Swapping", "Checking")
        )
        # A replica that swaps or is idle counts as serving, since it holds requests and then runs them.
        serving = report.serving or asleep or bool(swapping)
        report = replace(report, shards=shards, upgrading=upgrading, asleep=asleep, serving=serving)
        # The coordinator may be a moment late in hearing of a shard that has just come.
        self._cut_off_since = {name: self._cut_off_since.get(name, time) for name in cut_off}
        overdue = time - desired.patience.detection_seconds
        self._update_health(
            desired, report, set_aside, [name for name in cut_off if self._cut_off_since[name] <= overdue]
        )
        events, self._events = tuple(self._events), []
        unsurvivable = self._decision.unsurvivable if self._decision else ()
        return replace(
            report, cut_off=tuple(cut_off), health=self._health, unsurvivable=unsurvivable, events=events
        )

    def known_profile(self, model: ModelLocation) -> ModelProfile | None:
        """Returns a model's profile if the coordinator has read it by now."""
        return self._profiles.get(model.revision)

    async def profile(self, model: ModelLocation) -> ModelProfile:
        """Has the coordinator read a model, once. Raises `TimeoutError` while it is still reading."""
        # The coordinator reads on after a timeout, and the old model must not go untended meanwhile.
        async with asyncio.timeout(_OPENING_SECONDS):
            return await self._cached_profile(model)

    async def _describe_shards(self, members: tuple[Member, ...]) -> dict[str, ShardState]:
        """Returns the state of each member that replies."""

        async def describe(member: Member) -> ShardState | None:
            try:
                return await self._ports.describe_shard(member.address) if member.address else None
            except LayerlineError:
                return None

        states = await asyncio.gather(*map(describe, members))
        return {member.name: state for member, state in zip(members, states, strict=True) if state}

    async def _survey(self, desired: DesiredState, shards: Mapping[str, ShardState]) -> bool:
        """Measures the links that are due, and returns whether it did.

        It does so only before the first plan or while nothing is changing, because a recovery must not wait
        and a load fills the links.
        """
        addresses = {m.name: m.address for m in desired.members if m.address and not m.leaving}
        time = asyncio.get_running_loop().time()
        due = self._surveyor.due([name for name in addresses if name in shards], time)
        if not due or len(desired.members) == 1:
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
            calm = desired.complete and all(m.leaving or m.name in shards for m in desired.members)
        if calm:
            await self._surveyor.measure(due, addresses, time)
        return calm

    async def _advance(
        self,
        desired: DesiredState,
        observe_model: Callable[..., ObservedState],
        coordinator: CoordinatorState,
        set_aside: list[str],
        time: float,
    ) -> Report:
        """Maintains the model that serves, starts an upgrade if another is desired, and applies both."""
        last = self._decision and model_upgrades.review_upgrade(self._decision, desired, coordinator)
        maintained = model_upgrades.desired_for_serving_model(desired, last)
        if maintained is not desired and (
            model_upgrades.cannot_load(last, desired, coordinator, set_aside)
            or await self._is_gone(maintained.model, desired, coordinator, time)
        ):
            last, maintained = None, desired
        profile = await self._cached_profile(maintained.model)
        ungrouped = observe_model(maintained, profile, slowdowns=last.slowdowns if last else {})
        ungrouped = within_abilities(ungrouped, coordinator, last)
        observed = _group_ranks(ungrouped, last, coordinator)
        decision = await self._executor(partial(self._decide, observed, last, desired, coordinator, time))
        judging = False
        if maintained is not desired and not (
            decision.incoming or decision.attempts.failure or desired.paused
        ):
            decision = await self._try_upgrade(decision, observed, desired, coordinator, time)
            judging = desired.model.revision not in self._profiles and not self._standing_refusal(desired)
        await self._save_and_apply(decision, coordinator)
        wanted = {model.revision for model in (*decision.models, desired.model)}
        self._profiles = {revision: known for revision, known in self._profiles.items() if revision in wanted}

        phase, problem = phase_of(observed, decision, coordinator)
        busy = judging or is_busy(observed, decision, coordinator)
        notes = observed.profile.notes_under(decision.target.sizing)
        report = Report(phase, problem, busy=busy, notes=notes, rebalanced=decision.rebalanced)
        if maintained is desired and not decision.incoming:
            return report
        if rejection := decision.attempts.failure or self._standing_refusal(desired):
            return replace(report, phase="Failed", problem=rejection, rejection=rejection)
        if phase == "Ready" or decision.incoming:
            problem = Problem(reason="Upgrading", message=f"changing the model to {desired.model.name}")
            return replace(report, phase="Loading", problem=problem)
        return report

    async def _is_gone(
        self, old: ModelLocation, desired: DesiredState, coordinator: CoordinatorState, time: float
    ) -> bool:
        """Whether the old model neither serves nor can be opened, so that there is nothing to maintain."""
        failing_since, self._unopenable_since = self._unopenable_since, None
        if coordinator.directive or desired.paused:
            return False
        try:
            self._profiles[old.revision] = await self._ports.open_model(old)
        except LayerlineError as error:
            self._unopenable_since = time if failing_since is None else failing_since
            if error.reason == UNREACHABLE or time - self._unopenable_since < _GONE_SECONDS:
                raise
            return True
        return False

    async def _cached_profile(self, model: ModelLocation) -> ModelProfile:
        if model.revision not in self._profiles:
            self._profiles[model.revision] = await self._ports.open_model(model)
        return self._profiles[model.revision]

    def _decide(
        self,
        observed: ObservedState,
        last: Decision | None,
        desired: DesiredState,
        coordinator: CoordinatorState,
        time: float,
    ) -> Decision:
        """Returns the next decision for the model that serves. This runs in the planning executor."""
        if last is None:
            return decide(observed, None, coordinator.plan, serving=False, rebalance=False)
        if observed.desired is desired and desired.asleep and not last.incoming:
            return scale_to_zero(observed, last)
        if requested := rebalance_on_request(observed, last, coordinator):
            return model_upgrades.carry_over_upgrade(requested, last, desired, observed, coordinator)
        measured = None if last.incoming else self._detect_imbalance(observed, last, coordinator, time)
        decision, serving = last, coordinator.phase == "Serving"
        if not _should_wait(observed, last, coordinator):
            decision = decide(
                measured or observed, last, coordinator.plan, serving=serving, rebalance=bool(measured)
            )
        return model_upgrades.carry_over_upgrade(decision, last, desired, observed, coordinator)

    async def _try_upgrade(
        self,
        decision: Decision,
        old: ObservedState,
        desired: DesiredState,
        coordinator: CoordinatorState,
        time: float,
    ) -> Decision:
        """Returns `decision`, with an upgrade to the desired model if one can start now.

        A refusal touches nothing that serves, so the model is tried again now and then.
        """
        refusal = self._refusal
        if refusal and refusal.desired == desired and time - refusal.time < _RECONSIDER_SECONDS:
            return decision
        try:
            new = replace(old.ungrouped, desired=desired, profile=await self.profile(desired.model))
            new = _group_ranks(within_abilities(new, coordinator, None), decision, coordinator)
            # While a pod is being replaced, too few shards for one stage are no fault of the model.
            awaits_pods = awaits_new_shards(new) or not (new.staying or desired.complete)
            if model_upgrades.may_start(decision, desired, old, coordinator) and not awaits_pods:
                decision = await self._executor(
                    partial(model_upgrades.start_upgrade, decision, old, new, coordinator)
                )
                self._refusal = None
        except TimeoutError:
            pass
        except LayerlineError as error:
            if error.reason not in (UNREACHABLE, SOURCE_UNAVAILABLE):
                pods_may_help = error.reason == "ModelDoesNotFit" and not desired.complete
                self._refusal = _Refusal(desired, time, None if pods_may_help else error.problem)
        return decision

    def _standing_refusal(self, desired: DesiredState) -> Problem | None:
        """Returns why the desired model was refused, unless it or the intent has changed since."""
        refusal, key = self._refusal, model_upgrades.attempt_key(desired)
        return refusal.problem if refusal and model_upgrades.attempt_key(refusal.desired) == key else None

    async def _save_and_apply(self, decision: Decision, coordinator: CoordinatorState) -> None:
        """Saves a decision if it is new, and then sends its directive unless the coordinator has that."""
        last = self._decision
        if last is None or _without_messages(decision) != _without_messages(last):
            await self._ports.save(decision)
            self._announce_plan(decision.directive.plan, last.directive.plan if last else None)
        self._decision = decision
        if coordinator.directive != decision.directive:
            await self._ports.apply(decision.directive)

    def _detect_imbalance(
        self, observed: ObservedState, last: Decision, coordinator: CoordinatorState, time: float
    ) -> ObservedState | None:
        """Returns the observation with speeds as measured while serving, if they call for another split."""
        if not (is_settled(last, coordinator) and runs_on(last.target, observed.staying)):
            self._imbalance.restart()
        elif verdict := self._imbalance.judge(observed, last.target, last.limits, coordinator.timings, time):
            measured, lag = verdict
            what = "a token's trip" if last.limits.objective == "latency" else "the slowest stage"
            self._events.append(Event("Imbalanced", f"{what} takes {lag:.0%} longer than it needs to"))
            return measured
        return None

    def _announce_plan(self, plan: Plan, previous: Plan | None) -> None:
        if previous is None or _summary(previous) != _summary(plan):
            self._events.append(Event("Planned", _summary(plan)))

    def _update_health(
        self, desired: DesiredState, report: Report, set_aside: list[str], cut_off: list[str]
    ) -> None:
        """Judges each shard's health, and records an event for each change."""
        health: dict[str, Health] = {}
        for member in desired.members:
            name, state = member.name, report.shards.get(member.name)
            has_layers = report.plan is not None and report.plan.layers_of(name) is not None
            if state is None and (member.leaving or not (has_layers or self._flaps.has_answered(name))):
                continue
            before = self._health.get(name, "Healthy")
            health[name], why = health_of(
                member,
                state,
                set_aside=set_aside,
                cut_off=cut_off,
                slowdowns=self._decision.slowdowns if self._decision else {},
                taking_over=has_layers and (report.phase == "Recovering" or before == "Failed"),
            )
            if health[name] != before:
                warning = health[name] in ("Failed", "Degraded")
                self._events.append(Event(f"Shard{health[name]}", f"{name} {why}", warning))
        self._health = health


def _group_ranks(
    ungrouped: ObservedState, last: Decision | None, coordinator: CoordinatorState
) -> ObservedState:
    """Returns the observation with tensor-parallel groups, preferring those of the current plans."""
    serving = coordinator.plan if coordinator.phase == "Serving" else None
    decided = (last.directive.plan, last.target) if last else ()
    plans = filter(None, (serving, coordinator.changing_to, *decided, coordinator.plan))
    return with_tp_groups(ungrouped, list(plans), serving)


def _should_wait(observed: ObservedState, last: Decision, coordinator: CoordinatorState) -> bool:
    """Whether the last decision must stand for now, since the coordinator is acting on it or on a loss."""
    if coordinator.phase == "Serving" and coordinator.upgrade and coordinator.upgrade.step == "Finishing":
        return True  # Moving the old model's layers would take the room that the new one is using.
    if coordinator.directive != last.directive or last.target.model != observed.desired.model:
        return False
    running, awaited = coordinator.plan, coordinator.changing_to
    if awaited and (last.intent == observed.desired.intent or last.refusal or not observed.all_present):
        # A change is left to finish, unless it needs a shard that is gone or brings in one that is going.
        usable = [
            s
            for s in observed.present
            if s in observed.staying or (running and running.layers_of_stage(s.names))
        ]
        if runs_on(awaited, usable):
            return True
    # Whether a stage is lost is for the coordinator to judge, by the user's time limit.
    silent = {member.name for member in observed.desired.members if member.address} - observed.states.keys()
    return coordinator.phase == "Serving" and any(running and running.layers_of(name) for name in silent)


def _summary(plan: Plan) -> str:
    stages = ", ".join(
        f"{stage.layers} on {stage.display_name}"
        + f" with the experts of {len(stage.host_experts)} in host memory" * bool(stage.host_experts)
        for stage in plan.stages
    )
    return f"layers {stages}; context {plan.sizing.context:,}"


def _without_messages(decision: Decision) -> object:
    """Returns what is worth a write. The byte counts in the messages drift from tick to tick."""
    problems = (decision.refusal, decision.shortage)
    reasons = [problem and problem.reason for problem in problems]
    return decision.model_copy(update={"refusal": None, "shortage": None}), reasons
