"""Makes the next decision from one observation, with no I/O and no clock.

It first chooses the target plan: the user's change if there is one, or else whatever makes up for a loss, and
then a spread over any capacity that has come. It then makes the directive, which has the next step towards
that target and its standby plans.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from layerline.control.decision import Decision, Rebalanced
from layerline.control.observed_state import ObservedState, runs_on
from layerline.errors import LayerlineError, Problem
from layerline.planner.candidate import Candidate, Limits
from layerline.planner.layout import Layout, fits, plan_layout
from layerline.planner.replanning import (
    limits_of,
    ranges_in,
    replace_lost,
    splitter_for,
    spread,
    step_towards,
)
from layerline.protocol.directive import Directive
from layerline.protocol.plan import DEFAULT_STEP_ROWS, Plan, pages_for, pod_of, shards_in

WAITING = "WaitingForShards"
_LIVE_LIMITS = {"sequences", "batch_size", "step_tokens"}


@dataclass(frozen=True)
class _TargetChoice:
    """The part of a `Decision` that says which plan to move towards, and what it was chosen under."""

    intent: str
    limits: Limits
    target: Plan
    basis: str
    makeshift: bool = False
    refusal: Problem | None = None


def decide(
    observed: ObservedState, last: Decision | None, running: Plan | None, *, serving: bool, rebalance: bool
) -> Decision:
    """Returns the decision that follows `last`. Raises if there is nothing to be done but wait.

    `running` is the last plan that the coordinator switched to, and `serving` says whether it still works.
    With `rebalance`, the split is chosen anew even if the shards have not changed.
    """
    desired = observed.desired
    if last is None:
        if not observed.all_present:
            raise LayerlineError(WAITING, f"waiting for {', '.join(observed.absent) or 'the shards'}")
        shards = observed.without_spares(observed.staying, None)
        choice = _for_new_intent(observed, plan_layout(observed.profile, shards, desired.limits))
        return _decision(observed, None, choice, Directive(plan=choice.target, replaces=()))
    if running is None or running.model.revision != desired.model.revision:
        running, serving = last.directive.plan, False

    limits = last.limits
    if last.intent == desired.intent:
        # The batch limits and a step of 256 tokens are no part of the intent, since they need no rollout.
        limits = limits.model_copy(update=desired.limits.model_dump(include=_LIVE_LIMITS))
    choice = _TargetChoice(last.intent, limits, last.target, last.basis, last.makeshift)
    if observed.all_present and (last.intent != desired.intent or _overfills_gpus(observed, last)):
        try:
            choice = _for_new_intent(observed, _layout_after_edit(observed, running))
            step = _next_step(observed.lenient, running, choice.target, serving=serving)
            return _decision(observed, last, choice, step)
        except LayerlineError as refusal:
            choice = replace(choice, refusal=refusal.problem)  # The old intent is still maintained.

    foreseen = (last.directive.replaces, tuple(last.directive.plan.stages))
    try:
        choice = _after_losses(
            observed.lenient, choice, running, failed_over=serving and tuple(running.stages) not in foreseen
        )
    except LayerlineError as shortage:
        if last.directive.asleep and not observed.all_present:
            return scale_to_zero(observed, last)  # The old addresses must not be given out again.
        too_new = (running.sizing.window_pages and not observed.profile.window) or not observed.can_run(
            running
        )
        if too_new and not serving:
            raise LayerlineError(WAITING, str(shortage)) from None  # No older pod may be given this plan.
        return _decide_in_shortage(observed, last, choice, running, shortage.problem)

    workers = observed.workers(choice.target)
    if _pools_are_outdated(observed, last, limits):
        choice = replace(choice, makeshift=True)
    outdated = choice.basis != observed.basis(workers) or (choice.makeshift and observed.all_present)
    if (choice.target.sizing.window_pages and not observed.profile.window) or not observed.can_run(
        choice.target
    ):
        choice = replace(choice, target=_for_earlier_release(observed, running, choice))
    # In an outage, serving again comes first, since a better split can be had later with no pause.
    elif rebalance or (outdated and (serving or not _fits(observed.lenient, choice.target))):
        with suppress(LayerlineError):
            choice = replace(choice, target=respread(observed, running, workers, choice.limits))
        choice = replace(
            choice, basis=observed.basis(observed.workers(choice.target)), makeshift=not observed.all_present
        )
    step = _next_step(observed.lenient, running, choice.target, serving=serving)
    return _decision(observed, last, choice, step)


def scale_to_zero(observed: ObservedState, last: Decision) -> Decision:
    """Returns the decision that lets the shards of an idle replica go, and keeps the target for later."""
    plan = last.target.model_copy(
        update={"model": observed.desired.model, "sizing": observed.allowed(last.target.sizing)}
    )
    if not observed.profile.window:
        plan = plan.model_copy(update={"sizing": plan.sizing.model_copy(update={"window_pages": 0})})
    directive = Directive(plan=plan, asleep=True, **observed.desired.settings)
    return last.model_copy(
        update={"target": plan, "directive": directive, "standby_basis": "", "shortage": None}
        | {"window_pool": last.window_pool and bool(observed.profile.window)}
        | {"mtp": last.mtp and bool(observed.profile.mtp)}
    )


def respread(observed: ObservedState, running: Plan, shards: Sequence[Candidate], limits: Limits) -> Plan:
    """Returns the best plan over `shards` that keeps the context. Raises if there is none.

    A pool whose size the user gave is cut down only where the shards cannot hold it.
    """
    limits = limits.model_copy(update={"context": limits.context or running.sizing.context})
    with suppress(LayerlineError):
        return observed.as_plan(spread(observed.profile, running, shards, limits))
    shards = [observed.lenient.candidates[shard.names] for shard in shards]
    most_pages = pages_for(limits.cache_tokens) if limits.cache_tokens else None
    with suppress(LayerlineError):
        return observed.as_plan(spread(observed.profile, running, shards, limits))
    any_pool = limits.model_copy(update={"cache_tokens": None})
    return observed.as_plan(spread(observed.profile, running, shards, any_pool, most_pages))


def _layout_after_edit(observed: ObservedState, running: Plan) -> Layout:
    """Returns the layout for the user's latest change. Raises if there is none.

    On GPUs the planner trades some of an open context for speed, which must not cut one that clients have.
    """
    limits, shards = observed.desired.limits, observed.without_spares(observed.staying, running)
    layout = spread(observed.profile, running, shards, limits)
    if observed.sizes_by_devices and not limits.context and layout.sizing.context < running.sizing.context:
        kept = limits.model_copy(update={"context": running.sizing.context})
        for view in (observed, observed.lenient):
            with suppress(LayerlineError):
                return spread(observed.profile, running, [view.candidates[s.names] for s in shards], kept)
    return layout


def _overfills_gpus(observed: ObservedState, last: Decision) -> bool:
    """Whether an earlier release chose a context that leaves a GPU too little room for this release's state.

    The context is then chosen once more. Otherwise no replacement for that GPU would ever be found to fit.
    """
    if last.counts_device_state or observed.desired.limits.context:
        return False
    if runs_on(last.target, observed.present):
        shards = [observed.candidates[stage.names] for stage in last.target.stages]
        has_room = _fits(observed.lenient, last.target)
    else:  # The pods have been replaced, as when an idle replica wakes.
        shards = observed.lenient.staying
        has_room = not shards or fits(observed.profile, shards, limits_of(last.target, last.limits))
    return not has_room and any(shard.backend == "triton" for shard in shards)


def _pools_are_outdated(observed: ObservedState, last: Decision, limits: Limits) -> bool:
    """Whether the pools or the steps would be sized otherwise than when `last` was made."""
    profile = observed.profile
    large = last.target.sizing.step_rows > DEFAULT_STEP_ROWS
    if observed.sizes_by_devices and not (
        last.device_plans and limits.step_tokens == last.limits.step_tokens
    ):
        return True
    if large and limits.batch_size != last.limits.batch_size:
        return True
    resized = limits.sequences != last.limits.sequences and bool(profile.window or profile.recurrent)
    return resized or bool(profile.window) != last.window_pool or bool(profile.mtp) != last.mtp


def _for_earlier_release(observed: ObservedState, running: Plan, choice: _TargetChoice) -> Plan:
    """Returns a target that pods of an earlier release can run, with a shorter context if it must be.

    Raises if even the shortest context does not fit.
    """
    workers = observed.workers(choice.target)
    with suppress(LayerlineError):
        return respread(observed, running, workers, choice.limits)
    shorter = choice.limits.model_copy(update={"context": None, "cache_tokens": None})
    return observed.as_plan(spread(observed.profile, running, workers, shorter))


def _for_new_intent(observed: ObservedState, layout: Layout) -> _TargetChoice:
    """Adopts a layout that was made for the user's latest change.

    A context is chosen only here, so nothing but the user's own change can lower it.
    """
    target = observed.as_plan(layout)
    limits = observed.desired.limits.model_copy(update={"context": layout.sizing.context})
    return _TargetChoice(observed.desired.intent, limits, target, observed.basis(observed.workers(target)))


def _after_losses(
    observed: ObservedState, choice: _TargetChoice, running: Plan, *, failed_over: bool
) -> _TargetChoice:
    """Returns a target that needs no lost shard, and is as close to `running` as it can be.

    `failed_over` says that the coordinator has switched to a standby plan by itself. Raises if the shards
    that are left cannot hold the model.
    """
    if runs_on(choice.target, observed.trusted) and not failed_over:
        return choice
    try:
        target = _confined_to(observed, running, observed.trusted, choice.limits)
    except LayerlineError:
        # A shard that flaps is still better than no service.
        if runs_on(choice.target, observed.staying) and not failed_over:
            return choice
        target = _last_resort(observed, running, choice.limits)
    stages = [observed.candidates[stage.names] for stage in target.stages]
    any_oom_kills = any(member.oom_kills for member in observed.desired.members)
    like_for_like = _shape(target) == _shape(choice.target) and not any_oom_kills
    return replace(
        choice, target=target, basis=observed.basis(stages), makeshift=choice.makeshift or not like_for_like
    )


def _last_resort(observed: ObservedState, running: Plan, limits: Limits) -> Plan:
    """Returns a plan that may use shards which keep failing or have run out of memory."""
    try:
        return _confined_to(observed, running, observed.staying, limits)
    except LayerlineError:
        if not observed.all_present:
            raise
    # No more shards will come, so one that ran out of memory before must try again with its full share.
    return _confined_to(observed, running, replace(observed, share_after_oom=1.0).staying, limits)


def _confined_to(observed: ObservedState, running: Plan, shards: Sequence[Candidate], limits: Limits) -> Plan:
    """Returns `running`, changed as little as it must be to use only these shards."""
    if runs_on(running, shards):
        return running
    with suppress(LayerlineError):
        return observed.as_plan(replace_lost(observed.profile, running, shards, limits))
    # Another order of the pipeline may have room where this one has none.
    return observed.as_plan(
        spread(observed.profile, running, shards, limits_of(running, limits), running.sizing.pages)
    )


def _decide_in_shortage(
    observed: ObservedState, last: Decision, choice: _TargetChoice, running: Plan, why: Problem
) -> Decision:
    """Returns the decision for when the remaining shards cannot hold the model.

    The plan stays as it is until a replacement comes, and stages that are leaving are told to drain and go.
    """
    leaving = {shard.names for shard in observed.present} - {shard.names for shard in observed.staying}
    plan = observed.refreshed(running)
    standbys = (
        standby
        for standby in last.directive.standbys
        if observed.can_run(standby) and (observed.profile.window or not standby.sizing.window_pages)
    )
    directive = Directive(
        plan=plan,
        replaces=(),
        # The standbys may yet help, if some of what is lost comes back while this loop is away.
        standbys=tuple(map(observed.refreshed, standbys)),
        vacate=tuple(name for stage in plan.stages if stage.names in leaving for name in stage.names),
        **observed.desired.settings,
    )
    return last.model_copy(
        update={
            "target": plan,
            "makeshift": choice.makeshift or _shape(plan) != _shape(choice.target),
            "directive": directive,
            "standby_basis": "",
            "refusal": choice.refusal,
            "shortage": why,
        }
    )


def _next_step(observed: ObservedState, running: Plan, target: Plan, *, serving: bool) -> Directive:
    """Returns the directive that moves as far towards `target` as it can while `running` serves.

    If the shards have no room for any overlap, it asks for the target with a pause.
    """
    target = observed.refreshed(target)
    if not serving:
        return Directive(plan=target, replaces=())
    step: Plan | None = None
    if _places(running) == _places(target):
        step = target
    elif runs_on(running, observed.present) and (
        layout := step_towards(observed.profile, running, target, observed.present)
    ):
        step = observed.as_plan(layout)
        step = target if _places(step) == _places(target) else step
    return Directive(plan=step or target, overlap=step is not None, replaces=tuple(running.stages))


def _decision(
    observed: ObservedState, last: Decision | None, choice: _TargetChoice, directive: Directive
) -> Decision:
    """Completes a directive with standby plans, which are reused unless the plan or the shards changed."""
    standby_basis = observed.basis(observed.trusted)
    window_pool, mtp = bool(observed.profile.window), bool(observed.profile.mtp)
    before = last and (last.directive.plan, last.standby_basis, last.limits, last.window_pool, last.mtp)
    unchanged = before == (directive.plan, standby_basis, choice.limits, window_pool, mtp)
    if last and unchanged and last.device_plans == observed.sizes_by_devices:
        standbys, unsurvivable = last.directive.standbys, last.unsurvivable
    else:
        standbys, unsurvivable = _standbys(observed.lenient, directive.plan, choice.limits)
    return Decision(
        intent=choice.intent,
        limits=choice.limits,
        basis=choice.basis,
        window_pool=window_pool,
        mtp=mtp,
        device_plans=observed.sizes_by_devices,
        counts_device_state=observed.all_present or (last is not None and last.counts_device_state),
        makeshift=choice.makeshift,
        refusal=choice.refusal,
        target=observed.refreshed(choice.target),
        directive=directive.model_copy(update={"standbys": standbys, **observed.desired.settings}),
        standby_basis=standby_basis,
        slowdowns={
            m.name: observed.slowdowns[m.name]
            for m in observed.desired.members
            if m.name in observed.slowdowns
        },
        unsurvivable=unsurvivable,
        rebalanced=last.rebalanced if last else Rebalanced(request=observed.desired.rebalancing.request),
    )


def _standbys(
    observed: ObservedState, plan: Plan, limits: Limits
) -> tuple[tuple[Plan, ...], tuple[str, ...]]:
    """Returns plans for the loss of each shard, pod and node, and the nodes whose loss has no plan."""
    nodes = {member.name: member.node or pod_of(member.name) for member in observed.desired.members}
    working = [shard.name for shard in shards_in(plan.stages)]
    stage_nodes = dict.fromkeys(nodes[name] for name in working)
    losses = [frozenset([name]) for name in working]
    losses += [frozenset(other for other in nodes if pod_of(other) == pod_of(name)) for name in working]
    on_node = {node: frozenset(name for name in nodes if nodes[name] == node) for node in stage_nodes}
    standbys = {}
    for lost in dict.fromkeys([*losses, *on_node.values()]):
        with suppress(LayerlineError):
            remaining = observed.after_losing(plan, lost)
            standbys[lost] = observed.as_plan(replace_lost(observed.profile, plan, remaining, limits))
    unsurvivable = tuple(node for node, lost in on_node.items() if lost not in standbys)
    return tuple(dict.fromkeys(standbys.values())), unsurvivable


def _fits(observed: ObservedState, plan: Plan) -> bool:
    shards = [observed.candidates[stage.names] for stage in plan.stages]
    return splitter_for(observed.profile, plan, shards).holds(ranges_in(plan, shards))


def _shape(plan: Plan) -> object:
    """Returns what is equal for two plans that differ only in which shards run their stages."""
    return plan.sizing, [(stage.layers, len(stage.host_experts)) for stage in plan.stages]


def _places(plan: Plan) -> object:
    """Returns what is equal for two plans between which no layer has to move."""
    return [(stage.names, stage.layers, stage.host_experts) for stage in plan.stages]
