"""From one observation to the next decision. No I/O and no clock.

First the target: the user's change if there is one, else what makes up for a loss, and then a spread over
whatever capacity has come. Then the directive: the next step towards that target, and its standbys.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from layerline.control.decision import Decision, Rebalanced
from layerline.control.observed_state import ObservedState, runs_on
from layerline.errors import LayerlineError, Problem
from layerline.planner.candidate import Candidate, Limits, Objective
from layerline.planner.layout import Layout, plan_layout
from layerline.planner.replanning import ranges_in, replace_lost, splitter_for, spread, step_towards
from layerline.protocol.directive import Directive
from layerline.protocol.plan import Plan, pages_for, pod_of, shards_in

WAITING = "WaitingForShards"


@dataclass(frozen=True)
class _Aim:
    """The part of a `Decision` that says where to go."""

    intent: str
    limits: Limits
    target: Plan
    basis: str
    makeshift: bool = False
    refusal: Problem | None = None


def decide(
    now: ObservedState, last: Decision | None, running: Plan | None, *, serving: bool, rebalance: bool
) -> Decision:
    """`running` is the coordinator's last plan. Raises if there is nothing to be done but wait."""
    goal = now.goal
    if last is None:
        if not now.whole:
            raise LayerlineError(WAITING, f"waiting for {', '.join(now.absent) or 'the shards'}")
        aim = _as_intended(now, plan_layout(now.profile, now.without_spares(now.staying, None), goal.limits))
        return _decision(now, None, aim, Directive(plan=aim.target, replaces=()))
    if running is None or running.model.revision != goal.model.revision:
        running, serving = last.directive.plan, False

    aim = _Aim(last.intent, last.limits, last.target, last.basis, last.makeshift)
    if now.whole and last.intent != goal.intent:
        try:
            shards = now.without_spares(now.staying, running)
            aim = _as_intended(now, spread(now.profile, running, shards, goal.limits))
            return _decision(now, last, aim, _next_step(now.lenient, running, aim.target, serving=serving))
        except LayerlineError as refusal:
            aim = replace(aim, refusal=refusal.problem)  # the old intent is still looked after

    foreseen = (last.directive.replaces, tuple(last.directive.plan.stages))
    try:
        aim = _after_losses(
            now.lenient, aim, running, failed_over=serving and tuple(running.stages) not in foreseen
        )
    except LayerlineError as shortage:
        if last.directive.asleep and not now.whole:
            return scale_to_zero(now, last)  # the old addresses must not be given out again
        return _with_nowhere_to_go(now, last, aim, running, shortage.problem)

    outdated = aim.basis != now.basis(now.workers(aim.target)) or (aim.makeshift and now.whole)
    # In an outage, getting back comes first: a better split can be had later, with no pause.
    if rebalance or (outdated and (serving or not _fits(now.lenient, aim.target))):
        with suppress(LayerlineError):
            aim = replace(aim, target=respread(now, running, now.workers(aim.target), aim.limits))
        aim = replace(aim, basis=now.basis(now.workers(aim.target)), makeshift=not now.whole)
    return _decision(now, last, aim, _next_step(now.lenient, running, aim.target, serving=serving))


def scale_to_zero(now: ObservedState, last: Decision) -> Decision:
    plan = last.target.model_copy(update={"model": now.goal.model})
    directive = Directive(plan=plan, asleep=True, **now.goal.settings)
    return last.model_copy(
        update={"target": plan, "directive": directive, "standby_basis": "", "shortage": None}
    )


def respread(now: ObservedState, running: Plan, shards: Sequence[Candidate], limits: Limits) -> Plan:
    """Keeps the context. A pool of a given size is cut down where the shards cannot hold it."""
    limits = limits.model_copy(update={"context": limits.context or running.sizing.context})
    with suppress(LayerlineError):
        return now.as_plan(spread(now.profile, running, shards, limits))
    shards = [now.lenient.candidates[shard.names] for shard in shards]
    most_pages = pages_for(limits.cache_tokens) if limits.cache_tokens else None
    with suppress(LayerlineError):
        return now.as_plan(spread(now.profile, running, shards, limits))
    any_pool = limits.model_copy(update={"cache_tokens": None})
    return now.as_plan(spread(now.profile, running, shards, any_pool, most_pages))


def _as_intended(now: ObservedState, layout: Layout) -> _Aim:
    """Only here is a context chosen, so only the user's own change can lower it."""
    target = now.as_plan(layout)
    limits = now.goal.limits.model_copy(update={"context": layout.sizing.context})
    return _Aim(now.goal.intent, limits, target, now.basis(now.workers(target)))


def _after_losses(now: ObservedState, aim: _Aim, running: Plan, *, failed_over: bool) -> _Aim:
    """Stays as close to `running` as it can. Raises if the shards that are left cannot hold the model."""
    if runs_on(aim.target, now.trusted) and not failed_over:
        return aim
    objective = aim.limits.objective
    try:
        target = _confined_to(now, running, now.trusted, objective)
    except LayerlineError:
        # A shard that flaps is still better than no service.
        if runs_on(aim.target, now.staying) and not failed_over:
            return aim
        target = _last_resort(now, running, objective)
    stages = [now.candidates[stage.names] for stage in target.stages]
    like_for_like = _shape(target) == _shape(aim.target) and not any(m.oom_kills for m in now.goal.members)
    return replace(aim, target=target, basis=now.basis(stages), makeshift=aim.makeshift or not like_for_like)


def _last_resort(now: ObservedState, running: Plan, objective: Objective) -> Plan:
    try:
        return _confined_to(now, running, now.staying, objective)
    except LayerlineError:
        if not now.whole:
            raise
    # No more shards will come, so one that ran out of memory before must try again with its full share.
    return _confined_to(now, running, replace(now, share_after_oom=1.0).staying, objective)


def _confined_to(
    now: ObservedState, running: Plan, shards: Sequence[Candidate], objective: Objective
) -> Plan:
    if runs_on(running, shards):
        return running
    with suppress(LayerlineError):
        return now.as_plan(replace_lost(now.profile, running, shards, objective))
    # Another order of the ring may have room where this one has none.
    sizing = running.sizing
    limits = Limits(context=sizing.context, step_tokens=sizing.step_tokens, objective=objective)
    return now.as_plan(spread(now.profile, running, shards, limits, sizing.pages))


def _with_nowhere_to_go(
    now: ObservedState, last: Decision, aim: _Aim, running: Plan, why: Problem
) -> Decision:
    leaving = {shard.names for shard in now.present} - {shard.names for shard in now.staying}
    plan = now.refreshed(running)
    directive = Directive(
        plan=plan,
        replaces=(),
        # They may yet help, if some of what is lost comes back while this loop is away.
        standbys=tuple(map(now.refreshed, last.directive.standbys)),
        vacate=tuple(name for stage in plan.stages if stage.names in leaving for name in stage.names),
        **now.goal.settings,
    )
    return last.model_copy(
        update={
            "target": plan,
            "makeshift": aim.makeshift or _shape(plan) != _shape(aim.target),
            "directive": directive,
            "standby_basis": "",
            "refusal": aim.refusal,
            "shortage": why,
        }
    )


def _next_step(now: ObservedState, running: Plan, target: Plan, *, serving: bool) -> Directive:
    target = now.refreshed(target)
    if not serving:
        return Directive(plan=target, replaces=())
    step: Plan | None = None
    if _places(running) == _places(target):
        step = target
    elif runs_on(running, now.present) and (
        layout := step_towards(now.profile, running, target, now.present)
    ):
        step = now.as_plan(layout)
        step = target if _places(step) == _places(target) else step
    return Directive(plan=step or target, overlap=step is not None, replaces=tuple(running.stages))


def _decision(now: ObservedState, last: Decision | None, aim: _Aim, directive: Directive) -> Decision:
    helpers = now.basis(now.trusted)
    before = last and (last.directive.plan, last.standby_basis, last.limits.objective)
    if last and before == (directive.plan, helpers, aim.limits.objective):
        standbys, unsurvivable = last.directive.standbys, last.unsurvivable
    else:
        standbys, unsurvivable = _standbys(now.lenient, directive.plan, aim.limits.objective)
    return Decision(
        intent=aim.intent,
        limits=aim.limits,
        basis=aim.basis,
        makeshift=aim.makeshift,
        refusal=aim.refusal,
        target=now.refreshed(aim.target),
        directive=directive.model_copy(update={"standbys": standbys, **now.goal.settings}),
        standby_basis=helpers,
        slowdowns={m.name: now.slowdowns[m.name] for m in now.goal.members if m.name in now.slowdowns},
        unsurvivable=unsurvivable,
        rebalanced=last.rebalanced if last else Rebalanced(request=now.goal.rebalancing.request),
    )


def _standbys(
    now: ObservedState, plan: Plan, objective: Objective
) -> tuple[tuple[Plan, ...], tuple[str, ...]]:
    nodes = {member.name: member.node or pod_of(member.name) for member in now.goal.members}
    working = [shard.name for shard in shards_in(plan.stages)]
    stage_nodes = dict.fromkeys(nodes[name] for name in working)
    losses = [frozenset([name]) for name in working]
    losses += [frozenset(other for other in nodes if pod_of(other) == pod_of(name)) for name in working]
    on_node = {node: frozenset(name for name in nodes if nodes[name] == node) for node in stage_nodes}
    standbys = {}
    for lost in dict.fromkeys([*losses, *on_node.values()]):
        with suppress(LayerlineError):
            remaining = now.after_losing(plan, lost)
            standbys[lost] = now.as_plan(replace_lost(now.profile, plan, remaining, objective))
    unsurvivable = tuple(node for node, lost in on_node.items() if lost not in standbys)
    return tuple(dict.fromkeys(standbys.values())), unsurvivable


def _fits(now: ObservedState, plan: Plan) -> bool:
    shards = [now.candidates[stage.names] for stage in plan.stages]
    return splitter_for(now.profile, plan, shards).holds(ranges_in(plan, shards))


def _shape(plan: Plan) -> object:
    return plan.sizing, [stage.layers for stage in plan.stages]


def _places(plan: Plan) -> object:
    return [(stage.names, stage.layers) for stage in plan.stages]
