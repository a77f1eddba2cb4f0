"""From one observation to the next decision. No I/O and no clock."""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from layerline.control.goal import Decision, Goal
from layerline.errors import LayerlineError
from layerline.plan import Assignment, Directive, Plan
from layerline.planner import Candidate, Layout, Limits, plan_layout
from layerline.planner.changes import ranges_in, replace_lost, splitter_for, spread, step_towards
from layerline.planner.sharing import candidates_from
from layerline.profile import ModelProfile
from layerline.states import ShardState, StageTiming

_SHARE_AFTER_OOM = 0.85
_MOST_OOM_KILLS = 4
WAITING = "WaitingForShards"


@dataclass(frozen=True)
class Situation:
    goal: Goal
    profile: ModelProfile
    states: Mapping[str, ShardState]  # of the members that answered
    set_aside: Collection[str]
    slowdowns: Mapping[str, float]

    @cached_property
    def candidates(self) -> dict[str, Candidate]:
        """Every shard that answers, leaving or not."""
        members = {member.name: member for member in self.goal.members}
        pins = {name: member.pin for name, member in members.items()}
        candidates = {}
        for shard in candidates_from(self.states, pins, self.goal.limits.threads):
            slowdown = self.slowdowns.get(shard.name, 1.0)
            share = _SHARE_AFTER_OOM ** min(members[shard.name].oom_kills, _MOST_OOM_KILLS)
            candidates[shard.name] = replace(
                shard,
                capacity=int(shard.capacity * share),
                bytes_per_second=shard.bytes_per_second / slowdown,
                macs_per_second=shard.macs_per_second / slowdown,
            )
        return candidates

    @cached_property
    def staying(self) -> list[Candidate]:
        return [
            self.candidates[member.name]
            for member in self.goal.members
            if member.name in self.states and not (member.leaving or self.states[member.name].stopping)
        ]

    @cached_property
    def trusted(self) -> list[Candidate]:
        return [shard for shard in self.staying if shard.name not in self.set_aside]

    @cached_property
    def absent(self) -> list[str]:
        return [m.name for m in self.goal.members if not m.leaving and m.name not in self.states]

    @property
    def whole(self) -> bool:
        return self.goal.complete and not self.absent

    def workers(self, plan: Plan | None) -> list[Candidate]:
        """The trusted shards less each group's spares, which are those that have no layers in `plan`."""
        groups = {member.name: member.group for member in self.goal.members}
        openings = Counter(member.group for member in self.goal.members if not member.leaving)
        openings.subtract(self.goal.spares)
        chosen = set()
        for shard in sorted(self.trusted, key=lambda shard: not (plan and plan.layers_of(shard.name))):
            if openings[groups[shard.name]] > 0:
                openings[groups[shard.name]] -= 1
                chosen.add(shard.name)
        return [shard for shard in self.trusted if shard.name in chosen]

    def basis(self, plan: Plan) -> str:
        kills = {member.name: member.oom_kills for member in self.goal.members}
        return " ".join(sorted(f"{shard.name}:{kills[shard.name]}" for shard in self.workers(plan)))

    def as_plan(self, layout: Layout) -> Plan:
        stages = [
            Assignment(
                shard=p.shard.name, address="", threads=p.shard.threads, layers=p.layers, memory=p.memory
            )
            for p in layout.placements
            if p.layers
        ]
        return self.refreshed(Plan(model=self.goal.model, sizing=layout.sizing, assignments=tuple(stages)))

    def refreshed(self, plan: Plan) -> Plan:
        """The same stages, with today's addresses and today's idle shards."""
        addresses = {member.name: member.address for member in self.goal.members if member.address}
        stages = [s.model_copy(update={"address": addresses.get(s.shard, s.address)}) for s in plan.stages]
        idle = [
            Assignment(shard=name, address=address, threads=1, layers=None, memory=None)
            for name, address in addresses.items()
            if not plan.layers_of(name)
        ]
        return plan.model_copy(update={"model": self.goal.model, "assignments": (*stages, *idle)})


def decide(
    now: Situation, last: Decision | None, running: Plan | None, *, serving: bool, rebalance: bool
) -> Decision:
    """`running` is the coordinator's last plan. Raises if there is nothing to be done but wait."""
    goal = now.goal
    if last is None or last.target.model.revision != goal.model.revision:
        if not now.whole:
            raise LayerlineError(WAITING, f"waiting for {', '.join(now.absent) or 'the shards'}")
        target = now.as_plan(plan_layout(now.profile, now.workers(None) or now.staying, goal.limits))
        return _decision(now, last, goal.intent, now.basis(target), target, Directive(plan=target))

    if running is None or running.model.revision != goal.model.revision:
        running, serving = last.directive.plan, False
    intent, basis, target = last.intent, last.basis, last.target
    if not _all_in(target, now.trusted) or (serving and _is_failover(running, last)):
        try:
            target = _without_the_lost(now, running)
        except LayerlineError as refusal:
            if not (now.whole and intent != goal.intent):
                return _with_nowhere_to_go(now, last, running, refusal)
        else:
            if not _all_in(last.target, now.staying) or _all_in(last.target, now.trusted):
                # Stay as close as possible to the last split until capacity comes back.
                basis = now.basis(target) if len(now.workers(target)) <= len(target.stages) else ""

    if now.whole and intent != goal.intent:
        # Only the user's own change may alter the context.
        target = now.as_plan(spread(now.profile, running, now.workers(running) or now.staying, goal.limits))
        intent, basis = goal.intent, now.basis(target)
    elif rebalance or (basis != now.basis(target) and (serving or not _fits(now, target))):
        with contextlib.suppress(LayerlineError):
            target = rebalanced(now, running, target)
        basis = now.basis(target)

    target = now.refreshed(target)
    step = _next_step(now, running, target) if serving else None
    return _decision(
        now, last, intent, basis, target, Directive(plan=step or target, overlap=step is not None)
    )


def rebalanced(now: Situation, running: Plan, target: Plan) -> Plan:
    limits = now.goal.limits.model_copy(
        update={"context": target.sizing.context, "step_tokens": target.sizing.step_tokens}
    )
    return now.as_plan(spread(now.profile, running, now.workers(target), limits))


def measured_slowdowns(now: Situation, plan: Plan, timings: Mapping[str, StageTiming]) -> dict[str, float]:
    """How much slower than its probe each stage runs, taking the one that keeps its promise best as 1."""
    unadjusted = replace(now, slowdowns={}).candidates
    layer_bytes = fmean(layer.weight_bytes for layer in now.profile.layers)
    layer_macs = fmean(layer.macs for layer in now.profile.layers)
    ratios = {}
    for stage in plan.stages:
        shard = unadjusted[stage.shard]
        promised = layer_bytes / shard.bytes_per_second + layer_macs / shard.macs_per_second
        ratios[stage.shard] = max(timings[stage.shard].seconds_per_layer, 1e-9) / promised
    return {name: ratio / min(ratios.values()) for name, ratio in ratios.items()}


def imbalance(now: Situation, plan: Plan) -> float:
    """By what share the slowest stage of `plan` is slower than that of the best split."""

    def bottleneck(of: Plan) -> int:
        shards = [now.candidates[stage.shard] for stage in of.stages]
        return splitter_for(now.profile, of, shards).bottleneck(ranges_in(of, shards))

    try:
        return bottleneck(plan) / bottleneck(rebalanced(now, plan, plan)) - 1
    except LayerlineError:
        return 0.0


def _all_in(plan: Plan, shards: Sequence[Candidate]) -> bool:
    return {stage.shard for stage in plan.stages} <= {shard.name for shard in shards}


def _fits(now: Situation, plan: Plan) -> bool:
    shards = [now.candidates[stage.shard] for stage in plan.stages]
    return splitter_for(now.profile, plan, shards).holds(ranges_in(plan, shards))


def _is_failover(running: Plan, last: Decision) -> bool:
    return any(running.stages == standby.stages for standby in last.directive.standbys)


def _without_the_lost(now: Situation, running: Plan) -> Plan:
    """A shard that flaps is still better than no service."""
    for shards in (now.trusted, now.staying):
        if _all_in(running, shards):
            return running
        try:
            return now.as_plan(replace_lost(now.profile, running, shards))
        except LayerlineError:
            if shards is now.staying:
                break
    # Another order of the ring may have room where this one has none.
    limits = Limits(context=running.sizing.context, step_tokens=running.sizing.step_tokens)
    return now.as_plan(spread(now.profile, running, now.staying, limits))


def _with_nowhere_to_go(now: Situation, last: Decision, running: Plan, refusal: LayerlineError) -> Decision:
    staying = {shard.name for shard in now.staying}
    vacate = tuple(s.shard for s in running.stages if s.shard in now.states and s.shard not in staying)
    plan = now.refreshed(running)
    directive = Directive(plan=plan, vacate=vacate, patience=now.goal.patience)
    return last.model_copy(update={"target": plan, "directive": directive, "shortage": refusal.problem})


def _next_step(now: Situation, running: Plan, target: Plan) -> Plan | None:
    if running.stages == target.stages and running.sizing == target.sizing:
        return target
    if not _all_in(running, list(now.candidates.values())):
        return None
    layout = step_towards(now.profile, running, target, list(now.candidates.values()))
    if layout is None:
        return None
    step = now.as_plan(layout)
    arrived = [(s.shard, s.layers) for s in step.stages] == [(s.shard, s.layers) for s in target.stages]
    return target if arrived else step


def _decision(
    now: Situation, last: Decision | None, intent: str, basis: str, target: Plan, directive: Directive
) -> Decision:
    plan = directive.plan
    helpers = " ".join(shard.name for shard in now.trusted) + f" {basis}"
    if last and last.directive.plan == plan and last.standby_basis == helpers:
        standbys, unsurvivable = last.directive.standbys, last.unsurvivable
    else:
        standbys, unsurvivable = _standbys(now, plan)
    return Decision(
        intent=intent,
        basis=basis,
        standby_basis=helpers,
        target=target,
        directive=directive.model_copy(update={"standbys": standbys, "patience": now.goal.patience}),
        slowdowns={m.name: now.slowdowns[m.name] for m in now.goal.members if m.name in now.slowdowns},
        unsurvivable=unsurvivable,
    )


def _standbys(now: Situation, plan: Plan) -> tuple[tuple[Plan, ...], tuple[str, ...]]:
    nodes = {member.name: member.node or member.name for member in now.goal.members}
    stage_nodes = dict.fromkeys(nodes[stage.shard] for stage in plan.stages)
    losses = [frozenset([stage.shard]) for stage in plan.stages]
    on_node = {node: frozenset(name for name in nodes if nodes[name] == node) for node in stage_nodes}
    standbys = {}
    for lost in dict.fromkeys([*losses, *on_node.values()]):
        with contextlib.suppress(LayerlineError):
            remaining = [shard for shard in now.trusted if shard.name not in lost]
            standbys[lost] = now.as_plan(replace_lost(now.profile, plan, remaining))
    return tuple(standbys.values()), tuple(node for node, lost in on_node.items() if lost not in standbys)
